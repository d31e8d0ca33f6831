"""Pads tensors so that a kernel can read and write whole vectors."""

from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from core.kernels.simd.arithmetic import SIMD_WIDTH


def copy_with_simd_padding(values: Float[Tensor, "*batch channel"]) -> Float[Tensor, "*batch lane"]:
    """Return a contiguous copy of `values` whose last axis is zero-padded to a multiple of `SIMD_WIDTH`."""
    channel_count = values.shape[-1]
    padded = values.new_empty(*values.shape[:-1], channel_count + -channel_count % SIMD_WIDTH)
    padded[..., :channel_count] = values
    padded[..., channel_count:].zero_()
    return padded


def pad_to_simd_width(values: Float[Tensor, "*batch column"]) -> Float[Tensor, "*batch lane"]:
    """Zero-pad the last axis to a multiple of `SIMD_WIDTH`. `values` itself is returned if it needs no padding."""
    padding = -values.shape[-1] % SIMD_WIDTH
    return functional.pad(values, (0, padding)) if padding else values
