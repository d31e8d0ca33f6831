"""Checks on other devices and in lower precision."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from contracts.adapters.modules import MODULE_KINDS, ModuleAdapter, sample_inputs
from contracts.assertions import compute_cosine_similarity, require_close, require_finite
from contracts.outcomes import CannotRun, define_check, require
from contracts.samples import Case

DEVICE_FIX = "Create tensors with device=x.device or x.new_*, and store constant ones with register_buffer."
BF16_TOLERANCE = 0.05
MIN_BF16_GRADIENT_COSINE = 0.9

# On the meta device, these operations accept operands on different devices, which CUDA would reject.
_UNCHECKED_OPERATIONS = {
    "matmul",
    "mm",
    "bmm",
    "einsum",
    "linear",
    "conv1d",
    "conv2d",
    "conv3d",
    "grid_sample",
    "gather",
}
# These read a tensor's values, which the meta device does not have.
_DATA_DEPENDENT_OPERATIONS = {
    *("item", "tolist", "numpy", "cpu", "nonzero", "masked_select", "unique"),
    *("__bool__", "__float__", "__int__"),
}


class _StrictDeviceMode(TorchFunctionMode):
    """Applies CUDA's rule that operands share a device to the meta device."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        operands = [item for arg in args for item in (arg if isinstance(arg, list | tuple) else [arg])]
        tensors = [item for item in operands if isinstance(item, Tensor)]
        devices = {tensor.device.type for tensor in tensors}
        require(
            name not in _UNCHECKED_OPERATIONS or len(devices) < 2,
            f"{name} got tensors on {' and '.join(sorted(devices))}",
        )
        is_mask_indexing = name == "__getitem__" and any(tensor.dtype == torch.bool for tensor in tensors[1:])
        if "meta" in devices and (is_mask_indexing or name in _DATA_DEPENDENT_OPERATIONS):
            raise CannotRun(f"there is no CUDA, and forward reads values ({name}), which the meta device lacks")
        return function(*args, **(kwargs or {}))


def _move_to_device(module: nn.Module, device: str) -> nn.Module:
    for prefix, submodule in module.to(device).named_modules():
        for name, value in vars(submodule).items():
            if isinstance(value, Tensor) and value.ndim:
                path = f"{prefix}.{name}".lstrip(".")
                require(
                    value.device.type == device, f"the tensor '{path}' is on {value.device} after .to('{device}')"
                )
    return module


@define_check("device_transfer", *MODULE_KINDS, fix=DEVICE_FIX)
def check_device_transfer(adapter: ModuleAdapter) -> None:
    """Parameters, buffers and outputs follow `.to(device)`: CUDA if it is available, or else the meta device."""
    device = "cuda" if torch.cuda.is_available() else "meta"
    module, inputs = _move_to_device(adapter.build_module(), device), sample_inputs(Case()).to(device)
    with _StrictDeviceMode():
        outputs = adapter.compute_outputs(module, inputs)
    for name, value in outputs.items():
        require(value.device.type == device, f"'{name}' is on {value.device} for inputs on {device}")


@define_check("cuda_matches_cpu", *MODULE_KINDS, fix=DEVICE_FIX)
def check_cuda_matches_cpu(adapter: ModuleAdapter) -> None:
    """On CUDA the outputs match the CPU's, and the gradients are finite."""
    if not torch.cuda.is_available():
        raise CannotRun("there is no CUDA device")
    module, inputs = adapter.build_trained_module().eval(), sample_inputs(Case())
    expected = adapter.compute_outputs(module, inputs)
    actual, gradients = adapter.compute_outputs_and_gradients(_move_to_device(module, "cuda"), inputs.to("cuda"))
    require_close(actual, expected, "on CUDA", tolerance=0.02)
    require_finite(gradients, "on CUDA, the gradient for")


@define_check(
    "bf16",
    *MODULE_KINDS,
    fix="Call .float() on network outputs, and wrap geometry and heads in core.full_precision.",
)
def check_bf16(adapter: ModuleAdapter) -> None:
    """Under bf16 autocast, outputs are float32, and they and their gradients are finite and close to float32's."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    module, inputs = adapter.build_trained_module().to(device), sample_inputs(Case()).to(device)
    expected, expected_gradients = adapter.compute_outputs_and_gradients(module, inputs)
    with torch.autocast(device, torch.bfloat16):
        actual, actual_gradients = adapter.compute_outputs_and_gradients(module, inputs)
    for name, value in actual.items():
        require(value.dtype != torch.bfloat16, f"'{name}' is bf16")
    require_finite(actual_gradients, "in bf16, the gradient for")
    require_close(actual, expected, "in bf16", BF16_TOLERANCE)
    flattened = (
        torch.cat([gradient.flatten() for gradient in gradients.values()])
        for gradients in (actual_gradients, expected_gradients)
    )
    cosine = compute_cosine_similarity(*flattened)
    require(cosine > MIN_BF16_GRADIENT_COSINE, f"the gradient's cosine with float32's is {cosine:.2f}")
