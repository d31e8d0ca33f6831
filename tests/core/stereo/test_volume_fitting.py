"""The fitted volume against the exact depth of procedural rooms."""

import numpy as np
import pytest
import torch

from core import VolumeConfig, fit_volume, unproject
from core.geometry.resizing import resize_images
from tests.helpers.rooms import make_room_window


@pytest.mark.parametrize("metric", [True, False])
def test_the_volume_contains_the_surfaces_tightly(metric):
    inside_fractions, median_depths = [], []
    for window in map(make_room_window, range(16)):
        volume = fit_volume(window.context, torch.tensor([metric]), VolumeConfig()).validate()
        depth = resize_images(window.target.depth[:, :, None], 24, 32)[:, :, 0]
        points = volume.to_grid(
            unproject(window.target.views.cameras.resized(24, 32), depth).movedim(2, -1).flatten(1, 3)
        )
        inside_fractions.append(((points > 0) & (points < torch.tensor(volume.shape))).all(-1).float().mean())
        median_depths.append(depth.median() / volume.voxel_size[0])
        assert not metric or volume.voxel_size == 0.25
    assert np.mean(inside_fractions) > 0.93
    assert metric or np.median(median_depths) > 12
