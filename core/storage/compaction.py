"""Lossless compaction of a record's tensors: constants, duplicates and half-precision values take less space."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# Smaller tensors are stored as they are.
MIN_ELEMENT_COUNT = 4096


def compact_tensors(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, dict[str, Any]]]:
    """Return the tensors to store, and the encodings with which `expand_tensors` restores the others exactly."""
    stored: dict[str, Tensor] = {}
    encodings: dict[str, dict[str, Any]] = {}
    first_names: dict[int, str] = {}
    for name, tensor in tensors.items():
        if tensor.dtype != torch.float32 or tensor.numel() < MIN_ELEMENT_COUNT:
            stored[name] = tensor
        elif (first_name := first_names.setdefault(id(tensor), name)) != name:
            encodings[name] = {"same_as": first_name}
        elif tensor.min() == tensor.max():
            stored[name], encodings[name] = tensor.max(), {"shape": list(tensor.shape)}
        elif torch.equal((half := tensor.half()).float(), tensor):
            stored[name], encodings[name] = half, {"dtype": "float32"}
        else:
            stored[name] = tensor
    return stored, encodings


def expand_tensors(stored: Mapping[str, Tensor], encodings: Mapping[str, Mapping[str, Any]]) -> dict[str, Tensor]:
    """Invert `compact_tensors`. A constant is restored as a broadcast view, which takes no memory."""
    tensors = dict(stored)
    for name, encoding in encodings.items():
        if "same_as" in encoding:
            tensors[name] = tensors[encoding["same_as"]]
        elif "shape" in encoding:
            tensors[name] = stored[name].expand(encoding["shape"])
        else:
            tensors[name] = stored[name].float()
    return tensors
