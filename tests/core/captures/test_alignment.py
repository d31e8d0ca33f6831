import attrs
import numpy as np
import pytest
import torch

import core
from core.captures import Alignment, stack_views
from tests.helpers.captures import (
    edit_frames,
    edit_images,
    edit_matrices,
    load_images,
    make_textured_views,
    make_transform,
    rotate_frames,
    write_textured_capture,
)


def assert_same_views(actual, expected):
    torch.testing.assert_close(actual.images, expected.images, atol=0.003, rtol=0)
    for name in ("camera_to_world", "intrinsics"):
        torch.testing.assert_close(getattr(actual.cameras, name).float(), getattr(expected.cameras, name).float())


def test_quarter_turned_views_are_turned_back(tmp_path):
    views, valid_mask = stack_views(load_images(rotate_frames(write_textured_capture(tmp_path), [1, 4])))
    assert valid_mask.all()
    assert_same_views(views.validate(), make_textured_views().views)


def test_upside_down_views_are_turned_back(tmp_path):
    directory = edit_images(write_textured_capture(tmp_path), lambda rgb: rgb[::-1, ::-1], [2])
    edit_matrices(directory, lambda matrix: matrix @ make_transform((0, 0, 180)), [2])
    edit_frames(directory, lambda i, entry: i == 2 and entry.update(cx=192 - entry["cx"], cy=144 - entry["cy"]))
    assert_same_views(stack_views(load_images(directory))[0], make_textured_views().views)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_upright_portrait_is_padded_or_cropped_and_never_stretched(tmp_path, order):
    directory = edit_images(write_textured_capture(tmp_path), lambda rgb: rgb[:, 48:144], [1])
    edit_frames(directory, lambda index, entry: index == 1 and entry.update(w=96, cx=entry["cx"] - 48))
    views, valid_mask = stack_views([load_images(directory)[index] for index in order])
    original = make_textured_views()
    # A surface point has the same color wherever the adjusted camera projects it.
    truth = original.views.select(order[1:])
    points = core.unproject(truth.cameras, original.depth[:, order[1:]]).movedim(2, -1).flatten(1, 3)
    uv, _, is_visible = core.project(views.cameras.select([1]), points.double())
    is_valid = is_visible & (core.sample_images(valid_mask[:, 1:, None].float(), uv.float())[:, :, 0] > 0.999)
    errors = (core.sample_images(views.images[:, 1:], uv.float()) - truth.images.flatten(3)).abs().amax(2)
    assert is_valid.float().mean() == pytest.approx(0.5, abs=0.02)
    assert errors[is_valid].max() < 0.01
    np.testing.assert_allclose(views.cameras.intrinsics[0, :, 0, 0], truth.cameras.intrinsics[0, 0, 0, 0].item())


def test_without_cropping_the_canvas_holds_every_pixel(tmp_path):
    directory = edit_images(write_textured_capture(tmp_path), lambda rgb: rgb[:, 48:144], [0])
    edit_frames(directory, lambda index, entry: index == 0 and entry.update(w=96, cx=entry["cx"] - 48))
    views, valid_mask = stack_views(load_images(directory), crop=False)
    assert valid_mask[0].sum((1, 2)).tolist() == [144 * 96] + [144 * 192] * 5
    assert_same_views(views.select(range(1, 6)), make_textured_views().views.select(range(1, 6)))


def test_orbit_that_looks_down_is_not_turned(tmp_path):
    frame = core.open_capture(write_textured_capture(tmp_path)).frames[0]
    azimuths = np.random.default_rng(0).permutation(np.arange(0, 360, 15))
    poses = [make_transform((0, 0, azimuth)) @ make_transform((20, 0, 0), (0, 1, 0)) for azimuth in azimuths]
    frames = [attrs.evolve(frame, camera_to_world=pose) for pose in poses]
    assert set(Alignment.for_source_views(frames)) == {Alignment()}
