"""The conversion of a dense state's logits to extinction and opacity."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

# Scales logits, so that a bounded residual spans empty to opaque even at the minimum gate.
DENSITY_SHARPNESS = 6.0
# Below this sharpened logit space is exactly empty, so the renderer may skip it.
EMPTY_LOGIT_THRESHOLD = -7.0


def compute_extinction(logits: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Convert interpolated density `logits` to optical depth per voxel length."""
    sharpened = (DENSITY_SHARPNESS * logits).clamp_min(EMPTY_LOGIT_THRESHOLD)
    return functional.softplus(sharpened) - functional.softplus(logits.new_full((), EMPTY_LOGIT_THRESHOLD))


def compute_voxel_opacity(logits: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Return the opacity of one voxel length at density `logits`."""
    return -torch.expm1(-compute_extinction(logits))
