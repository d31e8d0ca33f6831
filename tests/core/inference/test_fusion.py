"""Fusion of exact depth maps, with known faults added."""

import attrs
import pytest
import torch

import core
from core import Views, fuse_depth_maps, render
from tests.helpers.files import compute_psnr
from tests.helpers.whole_captures import MAGENTA, compute_magenta_fraction, make_capture, make_depth_maps

PATCH = (0, 4, ..., slice(16, 32), slice(24, 40))


@pytest.fixture(scope="module")
def state():
    context, depth, _, _ = make_capture()
    return fuse_depth_maps(context, make_depth_maps(depth)).validate()


def test_a_held_out_view_has_its_true_color_and_depth(state):
    _, _, target, depth = make_capture()
    rendering = render(state, target.cameras)
    assert compute_psnr(rendering.rgb, target.images) > 24
    assert (rendering.depth / depth - 1).abs().median() < 0.005


def test_every_context_view_is_covered(state):
    assert (render(state, state.context_cameras, ["opacity"]).opacity > 0.5).float().mean() > 0.99


def test_a_surface_that_other_views_see_through_is_removed():
    context, depth, target, _ = make_capture()
    images, depth = context.images.clone(), depth.clone()
    images[PATCH], depth[PATCH] = MAGENTA, 0.7 * depth[PATCH]
    state = fuse_depth_maps(Views(images, context.cameras), make_depth_maps(depth))
    assert compute_magenta_fraction(render(state, target.cameras).rgb) == 0


def test_masked_pixels_never_enter_the_state():
    context, depth, _, _ = make_capture()
    images, valid_mask = context.images.clone(), torch.ones_like(depth, dtype=torch.bool)
    images[PATCH], valid_mask[PATCH] = MAGENTA, False
    state = fuse_depth_maps(Views(images, context.cameras), make_depth_maps(depth), valid_mask)
    assert compute_magenta_fraction(state.color[..., None]) == 0


def test_repeating_every_view_does_not_enlarge_the_state(state):
    context, depth, _, _ = make_capture()
    indices = 3 * list(range(context.cameras.count))
    repeated = fuse_depth_maps(context.select(indices), make_depth_maps(depth[:, indices]))
    assert repeated.radius.shape[1] < 1.1 * state.radius.shape[1]


def test_exposure_is_recovered_and_reapplied_at_each_camera(state):
    context, depth, _, _ = make_capture()
    shifts = 0.3 * torch.randn(1, context.cameras.count, 3, generator=torch.Generator().manual_seed(0))
    shifts -= shifts.mean(1, keepdim=True)
    images = (context.images.logit() + shifts[..., None, None]).sigmoid()
    exposed = fuse_depth_maps(Views(images, context.cameras), make_depth_maps(depth))
    torch.testing.assert_close(exposed.exposure - state.exposure, shifts, atol=0.03, rtol=0)
    expected_psnr = compute_psnr(render(state, context.cameras).rgb, context.images)
    assert compute_psnr(render(exposed, context.cameras).rgb, images) > expected_psnr - 0.5


def test_the_far_background_is_kept():
    context, depth, target, target_depth = make_capture("facade")
    rendering = render(fuse_depth_maps(context, make_depth_maps(depth)), target.cameras, ("depth", "opacity"))
    sky_mask = target_depth == 200
    assert sky_mask.float().mean() > 0.03
    assert rendering.opacity[sky_mask].median() == 1
    assert rendering.depth[sky_mask].median() > 150


def test_sparse_provenance_renders_as_its_dense_form(state):
    _, _, target, _ = make_capture()
    weights = state.evidence.get_view_provenance(range(state.context_cameras.count))
    dense = attrs.evolve(state, evidence=attrs.evolve(state.evidence, provenance=weights, provenance_indices=None))
    actual, expected = (render(item, target.cameras, ["provenance"]).provenance for item in (state, dense))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert set(actual[0, 0].mean((1, 2)).topk(2).indices.tolist()) == {4, 5}


def test_one_view_has_no_confidence():
    context, depth, _, _ = make_capture()
    state = fuse_depth_maps(context.select([0]), make_depth_maps(depth[:, :1])).validate()
    assert state.radius.shape[1] == depth[0, 0].numel()
    assert not state.evidence.confidence.any()


def test_the_file_is_compact_and_lossless(state, tmp_path):
    core.save_state(state, tmp_path / "state.safetensors")
    assert (tmp_path / "state.safetensors").stat().st_size < 46 * state.radius.shape[1]
    loaded = core.load_state(tmp_path / "state.safetensors")
    torch.testing.assert_close(dict(loaded.named_tensors()), dict(state.named_tensors()), rtol=0, atol=0)
    assert loaded.blending == state.blending


def test_the_kernel_renders_as_the_reference_does(state):
    cameras, names = make_capture()[2].cameras, ("rgb", "depth", "normal", "confidence", "uncertainty", "opacity")
    with core.reference_operations():
        expected = dict(render(state, cameras, names).named_tensors())
    torch.testing.assert_close(dict(render(state, cameras, names).named_tensors()), expected, atol=2e-3, rtol=2e-3)
