"""Refinement: its gradients and optimizer against torch's, and its result against the true scene."""

import time

import pytest
import torch
from skimage.metrics import structural_similarity

import core
from core import RefinementConfig, Views, fuse_depth_maps, refine_state, render
from core.inference.evidence_values import RESIDUAL_BOUND
from core.inference.refinement import adam, loss, ssim
from core.inference.refinement.targets import build_target_views
from core.states.gaussian.layout import from_blocks
from tests.helpers.files import compute_psnr
from tests.helpers.whole_captures import MAGENTA, make_capture, make_depth_maps

CONFIG = RefinementConfig(steps=200)


@pytest.fixture(scope="module")
def fused():
    context, depth, _, _ = make_capture()
    return fuse_depth_maps(context, make_depth_maps(depth))


@pytest.fixture(scope="module")
def refined(fused):
    return refine_state(fused, make_capture()[0], config=CONFIG).validate()


@pytest.mark.parametrize("size", [(5, 16), (21, 37)])
def test_the_ssim_kernel_matches_autograd(size):
    image, target = torch.rand(2, 3, *size, generator=torch.Generator().manual_seed(0))
    with core.reference_operations():
        expected = ssim.compute_ssim_gradient(image, target)
    torch.testing.assert_close(ssim.compute_ssim_gradient(image, target), expected, atol=1e-3, rtol=1e-3)


def test_ssim_is_close_to_scikit_image():
    images = make_capture()[0].images[0]
    expected = structural_similarity(
        *images[:2].numpy(), channel_axis=0, data_range=1, gaussian_weights=True, use_sample_covariance=False
    )
    # The windows are cut off at 3 and at 5 pixels.
    assert ssim.compute_ssim_map(*images[:2])[:, 5:-5, 5:-5].mean().item() == pytest.approx(expected, abs=0.015)


def test_the_loss_gradient_matches_autograd(fused):
    context, generator = make_capture()[0], torch.Generator().manual_seed(0)
    view = build_target_views(fused, context, torch.rand(11, 48, 64, generator=generator) < 0.9)[3]
    noise = torch.rand(5, 48, 64, generator=generator)
    composite = torch.cat([view.image, 1 / view.depth[None], torch.ones(1, 48, 64)]) * (0.7 + 0.3 * noise)
    (expected,) = torch.autograd.grad(loss.compute_loss(composite.requires_grad_(), view), composite)
    torch.testing.assert_close(loss.compute_loss_gradient(composite.detach(), view), expected, atol=2e-3, rtol=1e-3)


def test_each_gaussian_takes_the_steps_of_its_own_torch_adam():
    generator = torch.Generator().manual_seed(0)
    parameters, rates = torch.randn(2, 14, 16, generator=generator), torch.full((14,), 0.1)
    expected = [column.clone() for column in from_blocks(parameters).T]
    optimizer, reference = adam.SparseAdam.for_parameters(parameters), torch.optim.Adam(expected, 0.1, adam.BETAS)
    for _ in range(6):
        gradient, mask = torch.randn(2, 14, 16, generator=generator), torch.rand(32, generator=generator) < 0.5
        optimizer.step(parameters, gradient, mask.float(), rates, torch.ones(32))
        for column, column_gradient, is_active in zip(expected, from_blocks(gradient).T, mask, strict=True):
            column.grad = column_gradient.clone() if is_active else None
        reference.step()
    torch.testing.assert_close(from_blocks(parameters).T, torch.stack(expected), atol=1e-4, rtol=0)


def test_optimization_improves_a_held_out_view_and_keeps_its_depth(fused, refined):
    _, _, target, depth = make_capture()
    base, rendering = (render(state, target.cameras) for state in (refined.without_completion(), refined))
    assert compute_psnr(rendering.rgb, target.images) > compute_psnr(base.rgb, target.images) + 3
    assert compute_psnr(rendering.rgb, target.images) > compute_psnr(
        render(fused, target.cameras).rgb, target.images
    )
    assert (rendering.depth / depth - 1).abs().median() < 0.01


def test_residuals_are_bounded_and_confident_gaussians_move_least(refined):
    evidence = refined.evidence
    assert max(values.abs().max() for values in evidence.get_residuals().values()) <= RESIDUAL_BOUND
    torch.testing.assert_close(evidence.gate, 0.25 + 0.75 * (1 - evidence.confidence))
    limit = RESIDUAL_BOUND * evidence.gate * evidence.position_unit
    assert ((refined.position - evidence.base_position).abs().amax(1) <= 1.001 * limit).all()
    assert not refined.without_completion().harmonics.any()


def test_provenance_names_the_views_that_frame_a_gaussian(refined):
    cameras = refined.volume.localize(refined.context_cameras)
    weights = refined.evidence.get_view_provenance(range(cameras.count))
    visible_mask = core.project(cameras, refined.get_site_positions()).visible
    assert not weights[~visible_mask].any()
    assert not refined.evidence.confidence[(weights > 0).sum(1) < 2].any()
    assert (weights.sum(1) == 1)[visible_mask.any(1) & ~refined.get_background_mask()].all()


def test_a_view_away_from_the_scene_shows_the_backdrop(refined):
    cameras = refined.context_cameras.select([0])
    pose = cameras.camera_to_world.clone()
    pose[..., :3, :3] = torch.eye(3)
    rendering = render(refined, core.Cameras(pose, cameras.intrinsics, 48, 64), ("rgb", "opacity", "confidence"))
    assert rendering.opacity.median() == 0 == rendering.confidence.median()
    assert rendering.rgb.amax(2).min() > 0.05


def test_masked_pixels_have_no_effect(fused):
    context, depth, _, _ = make_capture()
    valid_mask, states = torch.ones_like(depth, dtype=torch.bool), []
    valid_mask[0, :, 16:32, 24:40] = False
    for color in (MAGENTA, 0.5):
        views = Views(context.images.where(valid_mask[:, :, None], color), context.cameras)
        states.append(refine_state(fused, views, valid_mask, RefinementConfig(steps=30)))
    torch.testing.assert_close(*(dict(state.named_tensors()) for state in states), rtol=0, atol=0)


def test_a_time_budget_ends_the_schedule(fused, monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr(time, "perf_counter", lambda: next(clock))
    refine_state(fused, make_capture()[0], config=RefinementConfig(seconds=20))
    assert 20 <= next(clock) < 30


def test_the_file_is_compact_and_lossless(refined, tmp_path):
    core.save_state(refined, tmp_path / "state.safetensors")
    loaded = core.load_state(tmp_path / "state.safetensors")
    torch.testing.assert_close(dict(loaded.named_tensors()), dict(refined.named_tensors()), rtol=0, atol=0)
    assert (tmp_path / "state.safetensors").stat().st_size < 220 * refined.position.shape[-1]
