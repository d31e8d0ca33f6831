"""A learned image pyramid, lifted to voxels and pooled over views."""

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from core.geometry.projection import Projection
from core.geometry.reductions import average_over_views
from core.geometry.sampling import sample_images
from core.records import Views, Volume

PYRAMID_LEVELS = 3
VIEWPOINT_CHANNELS = 5


class FeaturePyramid(nn.Module):
    """Features at half resolution, with those of two coarser levels added."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            nn.Conv2d(channels if level else 3, channels, 4, stride=2, padding=1) for level in range(PYRAMID_LEVELS)
        )
        self.merge = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(
        self, images: Float[Tensor, "batch view 3 height width"]
    ) -> Float[Tensor, "batch view channel half_height half_width"]:
        """Compute the features of each of `images`, which are RGB in [0, 1], independently."""
        features = (4 * images.flatten(0, 1) - 2).contiguous(memory_format=torch.channels_last)
        levels = []
        for convolution in self.levels:
            features = functional.silu(convolution(features))
            levels.append(features)
        for finer in reversed(levels[:-1]):
            features = finer + functional.interpolate(features, finer.shape[-2:], mode="bilinear")
        merged: Tensor = self.merge(features)
        return merged.unflatten(0, images.shape[:2])


def lift_features(
    features: Float[Tensor, "batch view channel height width"], projection: Projection
) -> Float[Tensor, "batch 2*channel voxel"]:
    """Return the mean and standard deviation, over visible views, of `features` at each voxel's `projection`."""
    sampled = sample_images(features.float(), projection.place)
    mean = average_over_views(sampled, projection.visible)
    variance = average_over_views(sampled.square(), projection.visible) - mean.square()
    return torch.cat([mean, (variance + 1e-3).sqrt()], 1)


def compute_viewpoint_features(
    views: Views, volume: Volume, projection: Projection
) -> Float[Tensor, "batch 5 voxel"]:
    """Return each voxel's direction and log distance from the cameras' centroid, and whether any view sees it.

    The cameras of `views` are in the grid coordinates of `volume`, and `projection` is of its voxel centers.
    """
    offset = volume.voxel_centres().mT - views.cameras.position.mean(1)[..., None]
    distance = (offset.square().sum(1, keepdim=True) + 1).sqrt()
    return torch.cat([offset / distance, (distance / 12).log(), projection.visible.any(1, keepdim=True)], 1)
