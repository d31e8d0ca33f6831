"""Fills the holes of an image by pull-push interpolation."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional


def fill_holes(
    image: Float[Tensor, "channel height width"],
    weight: Float[Tensor, "height width"],
    default: Float[Tensor, " channel"],
) -> Float[Tensor, "channel height width"]:
    """Keep `image` where `weight` is 1, and interpolate it where it is 0. An empty image gives `default`."""
    if weight.numel() == 1:
        return torch.lerp(default[:, None, None], image, weight)
    pooled = functional.avg_pool2d(torch.cat([image * weight, weight[None]]), 2, ceil_mode=True)
    coarse = fill_holes(pooled[:-1] / pooled[-1].clamp_min(1e-12), (4 * pooled[-1]).clamp(max=1), default)
    return torch.lerp(functional.interpolate(coarse[None], weight.shape, mode="bilinear")[0], image, weight)
