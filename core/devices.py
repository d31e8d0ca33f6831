"""Device selection, and host-to-device transfers that do not synchronize."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from core.errors import UserError


def get_cached_constant(values: tuple[Any, ...], like: Tensor) -> Tensor:
    """Return `values` as a tensor with the dtype and device of `like`.

    The tensor is uploaded once and kept for good, since a CUDA graph may hold its address. Do not modify it, and
    do not pass values that depend on the data.
    """
    return _create_constant(values, like.dtype, like.device)


@cache
@torch.inference_mode(False)
def _create_constant(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


def copy_to_device_async(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`, through pinned memory where that makes the copy asynchronous."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def resolve_device(name: str) -> torch.device:
    """Return the device called `name`, where "auto" prefers CUDA. Raise `UserError` if it is not available."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    available = [
        "cpu",
        *(["cuda"] * torch.cuda.is_available()),
        *(f"cuda:{index}" for index in range(torch.cuda.device_count())),
    ]
    if name not in available:
        raise UserError(f"The device '{name}' is not available. This machine has: auto, {', '.join(available)}.")
    return torch.device(name)
