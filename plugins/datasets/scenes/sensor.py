"""A camera pipeline from linear radiance to 8-bit images."""

import math
from typing import Self

import attrs
import cv2
import numpy as np
import torch

from core.records import LabelledViews, Views

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def _meter_views(radiance: LabelledViews) -> np.ndarray:
    """Return each view's typical green radiance. Surfaces dominate it, so a bright sky is overexposed."""
    assert radiance.depth is not None
    amplitudes = np.sqrt(radiance.views.images[0, :, 1, ::4, ::4].numpy()) + 1e-3
    return np.average(amplitudes, (1, 2), np.isfinite(radiance.depth[0, :, ::4, ::4].numpy()) + 0.01) ** 2


@attrs.frozen(kw_only=True)
class Sensor:
    """The settings that all images of one camera share. The defaults add no noise and no variation."""

    reference_radiance: float = 0.2  # what the scene meters as
    exposure_target: float = 0.25  # what `reference_radiance` is exposed to
    auto_exposure: float = 0  # the exponent with which each view's exposure follows its own metering
    exposure_std: float = 0  # of each view's log exposure
    white_balance_std: float = 0  # of each view's log channel gains
    vignetting: float = 0  # the fraction of light lost in the corners
    contrast: float = 0.5  # the weight of an S-curve
    black_level: float = 0  # negative values crush shadows
    saturation: float = 1
    blur_sigma: float = 0.35  # in pixels
    motion_blur_sigma: float = 0  # in pixels, the scale of a random direction and length in each view
    sharpening: float = 0  # the weight of an unsharp mask
    noise_std: float = 0

    @classmethod
    def from_radiance(cls, radiance: LabelledViews) -> Self:
        """Return a sensor without variation that is metered for the linear `radiance` of batch size 1."""
        return cls(reference_radiance=float(_meter_views(radiance).mean()))

    def randomize(self, random: np.random.Generator) -> Self:
        """Return a sensor with the same metering and random other settings."""
        is_manual = random.random() < 0.4
        return attrs.evolve(
            self,
            exposure_target=0.22 * np.exp(random.normal(0, 0.3)),
            auto_exposure=0 if is_manual else random.random(),
            exposure_std=0.003 if is_manual else 0.2 * random.random() ** 2,
            white_balance_std=0 if is_manual else 0.04 * random.random() ** 2,
            vignetting=0.4 * random.random() ** 2,
            contrast=random.uniform(0.2, 0.9),
            black_level=random.normal(-0.025, 0.035),
            saturation=0 if random.random() < 0.04 else random.uniform(0.6, 1.15),
            blur_sigma=0.3 + 0.7 * random.random() ** 4,
            motion_blur_sigma=random.uniform(0, 0.8) * (random.random() < 0.2),
            sharpening=random.uniform(0, 0.7) * (random.random() < 0.5),
            noise_std=0.001 + 0.018 * random.random() ** 4,
        )

    def expose(self, random: np.random.Generator, radiance: LabelledViews) -> Views:
        """Convert linear `radiance` of batch size 1 to gamma-encoded images in [0, 1], quantized to 8 bits."""
        linear = radiance.views.images[0].numpy()
        count, _, height, width = linear.shape
        log_gains = random.normal(0, self.exposure_std, (count, 1)) + random.normal(
            0, self.white_balance_std, (count, 3)
        )
        log_gains += self.auto_exposure * np.log(self.reference_radiance / _meter_views(radiance))[:, None]
        gains = (np.exp(log_gains) * self.exposure_target / self.reference_radiance).astype(np.float32)
        y, x = (np.arange(size, dtype=np.float32) - (size - 1) / 2 for size in (height, width))
        falloff = 1 - np.float32(4 * self.vignetting / (height**2 + width**2)) * (y[:, None] ** 2 + x**2)
        color_matrix = (self.saturation * np.eye(3) + (1 - self.saturation) * LUMA_WEIGHTS).astype(np.float32)
        images = np.empty_like(linear)
        for view in range(count):
            encoded = self._apply_tone_curve(linear[view] * falloff * gains[view, :, None, None]).reshape(3, -1)
            # Uniform noise is several times cheaper to sample than Gaussian noise, and the filter rounds it off.
            noise = np.frombuffer(random.bytes(encoded.size), np.int8).reshape(3, -1)
            encoded += np.float32(self.noise_std * math.sqrt(12) / 256) * noise
            kernel = self._sample_kernel(random)
            for channel, plane in enumerate((color_matrix @ encoded).reshape(3, height, width)):
                cv2.filter2D(plane, -1, kernel, images[view, channel])
        return Views(
            torch.from_numpy(images)[None].clamp_(0, 1).mul_(255).round_().div_(255), radiance.views.cameras
        )

    def _apply_tone_curve(self, exposed: np.ndarray) -> np.ndarray:
        """Compress highlights, encode with a gamma of 2, and apply the S-curve and the black level."""
        encoded = np.minimum(np.sqrt(np.float32(1.5) * exposed / (np.float32(1.2) + exposed)), 1)
        encoded += np.float32(self.contrast) * encoded * (1 - encoded) * (2 * encoded - 1)
        return encoded + np.float32(self.black_level) * (1 - encoded)

    def _sample_kernel(self, random: np.random.Generator) -> np.ndarray:
        """Return one view's 5 x 5 filter. It is point-symmetric, so it shifts no image content."""
        offsets = np.indices((5, 5)).reshape(2, -1) - 2
        motion = random.normal(0, self.motion_blur_sigma, (2, 1))
        precision = np.linalg.inv(self.blur_sigma**2 * np.eye(2) + motion @ motion.T)
        blur = np.exp(-0.5 * (offsets * (precision @ offsets)).sum(0))
        surround = np.exp(-0.5 * (offsets**2).sum(0))
        kernel = (1 + self.sharpening) * blur / blur.sum() - self.sharpening * surround / surround.sum()
        return kernel.reshape(5, 5).astype(np.float32)
