import numpy as np
import pytest
import torch

from core import LabelledViews, Views
from plugins.datasets.scenes.sensor import Sensor
from tests.helpers.geometry import make_camera


def make_radiance(image, depth=None):
    cameras = make_camera((0, 0, 0), size=image.shape)
    depth = torch.ones_like(image) if depth is None else depth
    return LabelledViews(Views(image.expand(1, 1, 3, -1, -1).contiguous(), cameras), depth[None, None])


@pytest.mark.parametrize("seed", range(6))
def test_blur_and_sharpening_do_not_shift_image_content(seed):
    image = torch.full((15, 15), 0.1)
    image[7, 7] = 0.6
    sensor = Sensor(blur_sigma=0.6, motion_blur_sigma=1, sharpening=0.5)
    exposed = sensor.expose(np.random.default_rng(seed), make_radiance(image)).images[0, 0, 0]
    assert exposed[7, 7] > exposed[0, 0]
    torch.testing.assert_close(exposed, exposed.flip(0, 1), atol=1.01 / 255, rtol=0)


def test_metering_ignores_scene_brightness_and_overexposes_sky():
    image, depth = torch.full((16, 16), 0.1), torch.ones(16, 16)
    image[:8], depth[:8] = 5, torch.inf
    radiances = [make_radiance(factor * image, depth) for factor in (1, 100)]
    dim, bright = (Sensor.from_radiance(item).expose(np.random.default_rng(0), item).images for item in radiances)
    torch.testing.assert_close(dim, bright, atol=1.01 / 255, rtol=0)
    assert (dim[..., :6, :] == 1).all()
    assert ((dim[..., 10:, :] - 0.5).abs() < 0.1).all()


def test_noise_has_requested_standard_deviation():
    sensor = Sensor(noise_std=0.05, blur_sigma=0.01)
    exposed = sensor.expose(np.random.default_rng(0), make_radiance(torch.full((64, 64), 0.2))).images
    assert exposed.std().item() == pytest.approx(0.05, rel=0.03)
