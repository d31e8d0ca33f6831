"""Tiled rendering equals untiled rendering."""

import attrs
import pytest
import torch

import core
from core.rendering import list_measurements, render_tiles, renderer
from core.rendering.tiles import split_into_tiles
from tests.helpers.geometry import make_random_state
from tests.helpers.support import make_cameras, make_exact_state, render_panel_scene

CAMERAS = make_cameras(((1, 0.6, -2), (0, -0.1, 0.2)), ((0.5, 0.4, -1), (0.1, 0, 0)), size=(11, 17), focal=15.0)


def make_surfel_state():
    state = make_exact_state(render_panel_scene(make_cameras(((-0.2, 0, 0), (0, 0, 0)), ((0.2, 0, 0), (0, 0, 0)))))
    # A large uncertainty stretches the surfels up to a limit that depends on the image width.
    return attrs.evolve(state, uncertainty=torch.full_like(state.radius, 0.4))


def make_dense_state():
    return attrs.evolve(make_random_state(batch=1, sources=2), context_cameras=CAMERAS)


@pytest.mark.parametrize("max_pixels", [0, 1, 16, 17, 40, 187, 373, 374, 1000])
def test_tiles_cover_each_pixel_once_within_the_limit(max_pixels):
    counts = torch.zeros(2, 11, 17)
    for tile in split_into_tiles(CAMERAS, max_pixels):
        counts[tile] += 1
        assert counts[tile].numel() <= max(max_pixels, 1)
    assert (counts == 1).all()


@pytest.mark.parametrize("make_state", [make_dense_state, make_surfel_state])
@pytest.mark.parametrize("max_pixels", [12, 70, 200])
def test_tiled_rendering_equals_untiled(make_state, max_pixels, monkeypatch):
    state = make_state()
    measurements = list_measurements(state)
    expected = core.render(state, CAMERAS, measurements)
    monkeypatch.setattr(renderer, "MAX_TILE_VALUES", max_pixels * (renderer.FIXED_CHANNEL_COUNT + 2))
    assert len(list(render_tiles(state, CAMERAS, ["provenance"]))) > 1
    actual = core.render(state, CAMERAS, measurements)
    torch.testing.assert_close(dict(actual.named_tensors()), dict(expected.named_tensors()), atol=1e-4, rtol=1e-4)
