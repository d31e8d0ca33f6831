"""The gate and bound of the states that are built from whole captures, and the precision of their evidence."""

import torch
from jaxtyping import Float
from torch import Tensor

GATE_FLOOR, RESIDUAL_BOUND = 0.25, 8.0


def round_to_half(values: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Return the nearest finite values that half precision holds, so that a state file stores them in two bytes."""
    limit = torch.finfo(torch.float16).max
    return values.clamp(-limit, limit).half().float()


def quantize_fraction(values: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Round to multiples of 1/256 in [0, 1], whose complements and gates half precision also holds."""
    return (256 * values.clamp(0, 1)).round() / 256
