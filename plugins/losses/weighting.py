"""Weight maps for the main term."""

import attrs
import torch
from attrs.validators import ge, gt, le
from jaxtyping import Bool, Float
from torch import Tensor

from core.extension import LossConfig


@attrs.frozen(kw_only=True)
class ReweightConfig(LossConfig):
    """`weight` multiplies the log error before it is exponentiated, so 0 gives the plain loss."""

    lowest: float = attrs.field(default=0.1, validator=[gt(0), le(1)])
    highest: float = attrs.field(default=10.0, validator=ge(1))
    normalise: bool = True


def compute_sample_mean(
    values: Float[Tensor, "batch view height width"], mask: Bool[Tensor, "batch view height width"]
) -> Float[Tensor, "batch 1 1 1"]:
    """Return the mean of `values` over the `mask` of each sample, or 1 if that mask is empty."""
    count = mask.sum((1, 2, 3), keepdim=True)
    return torch.where(count > 0, values.where(mask, 0).sum((1, 2, 3), keepdim=True) / count, 1)


def compute_exponential_weights(
    exponent: Float[Tensor, "batch view height width"],
    mask: Bool[Tensor, "batch view height width"],
    config: ReweightConfig,
) -> Float[Tensor, "batch view height width"]:
    """Return the detached and clamped exp(`exponent`), with mean 1 over each sample's `mask` if normalized."""
    exponent = config.weight * exponent.detach().float()
    if not config.normalise:
        return exponent.exp().clamp(config.lowest, config.highest)
    # Without centering, uniformly small errors would all be clamped to the same bound.
    weights = (exponent - compute_sample_mean(exponent, mask)).exp().clamp(config.lowest, config.highest)
    return weights / compute_sample_mean(weights, mask)
