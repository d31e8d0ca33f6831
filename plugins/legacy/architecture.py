"""Learned features are lifted to voxels, pooled over views, refined in 3D and decoded."""

from typing import Any, ClassVar

import torch

from core.extension import Architecture
from core.geometry import project, resize_images, resize_to_area
from core.networks import (
    VIEWPOINT_CHANNELS,
    FeaturePyramid,
    NetworkConfig,
    Refiner,
    compute_viewpoint_features,
    lift_features,
)
from core.plugin import hookimpl
from core.records import Views, Volume
from core.states import DenseState

# A low uniform density, so that every voxel gets a gradient in the first step.
INITIAL_DENSITY_LOGIT = -0.5


class Legacy(Architecture):
    """The baseline: a fully learned state, with no evidence."""

    name = "legacy"
    Config = NetworkConfig
    capturable = True
    presets: ClassVar[dict[str, Any]] = {
        "smoke": {"options": {"image_channels": 4, "state_channels": 8, "blocks": 2, "image_pixels": 768}},
        # Without a sweep its steps are cheaper, so more of them and wider features fit in the same time.
        "quick": {"steps": 2400, "options": {"image_channels": 16}},
        "main": {"options": {"image_channels": 48, "state_channels": 48, "image_pixels": 128 * 160}},
    }

    def __init__(self, config: NetworkConfig | None = None) -> None:
        super().__init__(config)
        self.pyramid = FeaturePyramid(self.config.image_channels)
        inputs = 2 * (3 + self.config.image_channels) + VIEWPOINT_CHANNELS + 2
        self.refiner = Refiner(inputs, self.config.state_channels, self.config.blocks)

    def forward(self, context: Views, volume: Volume) -> DenseState:
        """Decode density directly, and color as a correction to the mean over views."""
        views = resize_to_area(Views(context.images, volume.localize(context.cameras)), self.config.image_pixels)
        projection = project(views.cameras, volume.voxel_centres())
        features = self.pyramid(views.images).float()
        # For unit-length features, the norm of the mean over views measures their consistency.
        features = features * (features.square().mean(2, keepdim=True) + 1e-4).rsqrt()
        colors = resize_images(views.images, *features.shape[-2:])
        lifted = lift_features(torch.cat([4 * colors - 2, features], 2), projection)
        visible_fraction = projection.visible.float().mean(1, keepdim=True)
        consistency = lifted[:, 3 : 3 + features.shape[2]].square().mean(1, keepdim=True)

        inputs = torch.cat(
            [lifted, compute_viewpoint_features(views, volume, projection), visible_fraction, 4 * consistency - 2],
            1,
        )
        density, color = self.refiner(inputs, volume.shape)
        mean_color = ((lifted[:, :3] + 2) / 4).unflatten(-1, volume.shape)
        return DenseState(volume, density + INITIAL_DENSITY_LOGIT, (mean_color.logit(0.01) + color).sigmoid())


@hookimpl
def scene_state_architectures() -> list[type[Architecture]]:
    """Register the baseline."""
    return [Legacy]
