"""The sensor model that turns a room's radiance into images, and noise in estimated poses."""

from typing import Self

import attrs
import numpy as np
import torch

from core.geometry import apply_gaussian_blur, compute_pixel_centers
from core.records import Views


@attrs.frozen
class Sensor:
    """The settings that all images of one camera share."""

    gain: float
    exposure_std: float  # of each view's log exposure
    vignetting: float  # the fraction of light lost in the corners
    blur_sigma: float  # in pixels
    noise_std: float
    gamma: float = 1
    # The weight, in [0, 1], with which each view's exposure follows its mean radiance from `reference_radiance`.
    auto_exposure: float = 0
    reference_radiance: float = 1

    @classmethod
    def sample(cls, random: np.random.Generator, mean_radiance: float, *, is_lifelike: bool = False) -> Self:
        """Sample a sensor whose gain roughly compensates for a scene's `mean_radiance`."""
        gain = (random.uniform(0.3, 0.65) / max(mean_radiance, 0.05)) ** 0.7
        exposure, vignetting, blur, noise = random.random(4)
        if not is_lifelike:
            return cls(gain, 0.1 * exposure**2, 0.3 * vignetting**2, 0.45 + 0.5 * blur**2, 0.015 * noise**2)
        return cls(
            gain=gain * random.uniform(0.8, 1.4),
            exposure_std=0.05 * exposure**3,
            vignetting=0.25 * vignetting**2,
            blur_sigma=0.3 + 0.6 * blur**3,
            noise_std=0.012 * noise**2,
            gamma=random.uniform(0.7, 1.5),
            auto_exposure=random.random() ** 2,
            reference_radiance=mean_radiance,
        )

    def expose(self, random: np.random.Generator, radiance: Views) -> Views:
        """Convert `radiance` of batch size 1 to images in [0, 1]."""
        _, count, _, height, width = radiance.images.shape
        deviations = random.normal(size=(count, 1, 1, 1)) + 0.2 * random.normal(size=(count, 3, 1, 1))
        exposure = torch.from_numpy(self.gain * np.exp(self.exposure_std * deviations)).float()
        mean_radiance = radiance.images[0].mean((1, 2, 3), keepdim=True)
        exposure *= (self.reference_radiance / mean_radiance) ** (0.7 * self.auto_exposure)
        uv = compute_pixel_centers(height, width, exposure)[:2] / exposure.new_tensor([[width], [height]])
        falloff = 1 - 2 * self.vignetting * (uv - 0.5).square().sum(0).view(height, width)
        encoded = (radiance.images * exposure * falloff).clamp(0, 1.2) ** self.gamma
        images = apply_gaussian_blur(encoded, self.blur_sigma)
        noise = torch.from_numpy(random.standard_normal(images.shape, np.float32))
        return Views((images + self.noise_std * noise).clamp(0, 1), radiance.cameras)


def add_pose_noise(
    random: np.random.Generator, views: Views, max_angle_std: float = 0.006, exponent: float = 2
) -> Views:
    """Rotate each camera about each axis by a normal angle.

    The angles' shared standard deviation, in radians, is `max_angle_std` * u ** `exponent` for a uniform u.
    """
    angle_std = max_angle_std * random.random() ** exponent
    angles = torch.from_numpy(random.normal(0, angle_std, (views.cameras.count, 3, 3))).triu(1)
    poses = views.cameras.camera_to_world.clone()
    poses[..., :3, :3] = views.cameras.rotation @ torch.matrix_exp(angles - angles.mT)
    return Views(views.images, attrs.evolve(views.cameras, camera_to_world=poses))
