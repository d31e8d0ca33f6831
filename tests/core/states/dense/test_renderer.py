"""The dense renderer against closed forms, and its kernel against its reference."""

import math
from contextlib import nullcontext

import attrs
import numpy as np
import pytest
import torch

import core
from contracts.samples import Case, sample_state, sample_views
from core import DenseState, UserError, render
from core.geometry.rays import cast_rays
from core.states.dense import renderer as dense
from core.states.dense.march_fused import march_fused
from core.states.dense.march_reference import march_reference
from tests.helpers.geometry import make_camera, make_random_state, make_rotation, make_volume

MEASUREMENTS = tuple(name for name in core.records.MEASUREMENTS if name not in ("uncertainty", "support"))
COLOR = torch.tensor([0.2, 0.5, 0.9])


@pytest.fixture(params=[nullcontext, core.reference_operations], ids=["fused", "reference"])
def backend(request):
    with request.param():
        yield


def make_state(logits, volume):
    return DenseState(volume, logits.float(), COLOR[None, :, None, None, None].expand(1, 3, *volume.shape))


def compute_world_centers(volume):
    return volume.to_world(volume.voxel_centres()).unflatten(1, volume.shape)


def test_uniform_density_follows_beer_lambert(backend):
    volume = make_volume()
    rendering = render(
        make_state(torch.full((1, *volume.shape), -0.4), volume),
        make_camera((1.5, 1.25, -2), size=(1, 1)),
        MEASUREMENTS[:5],
    )
    density, length = (math.log1p(math.exp(-2.4)) - math.log1p(math.exp(-7))) / 0.25, 3.5
    opacity = 1 - math.exp(-density * length)
    assert rendering.opacity.item() == pytest.approx(opacity, abs=1e-5)
    assert rendering.depth.item() == pytest.approx(2 + opacity / density, abs=1e-3)
    torch.testing.assert_close(rendering.rgb.flatten(), COLOR)


def test_a_slanted_plane_has_its_depth_normal_and_points(backend):
    volume, cameras = make_volume((24, 20, 28), 0.125), make_camera((1.4, 1.2, -1), (0.05, 0.08, 0.4), skew=2)
    normal = torch.nn.functional.normalize(torch.tensor([0.3, -0.2, -1.0]).double(), dim=0)
    offset = normal @ normal.new_tensor([1.5, 1.25, 1.8])
    rendering = render(
        make_state(40 * (offset - compute_world_centers(volume) @ normal), volume), cameras, MEASUREMENTS[:5]
    )

    rows, columns = np.mgrid[:9, :13] + 0.5
    rays = (
        np.stack([columns, rows, np.ones_like(rows)], -1)
        @ (cameras.rotation @ cameras.intrinsics.inverse())[0, 0].T.numpy()
    )
    depth = (offset - cameras.position[0, 0] @ normal).item() / (rays @ normal.numpy())
    np.testing.assert_allclose(rendering.depth[0, 0], depth, atol=0.125 / 2)
    np.testing.assert_allclose(rendering.opacity, 1, atol=1e-4)
    np.testing.assert_allclose(rendering.normal[0, 0].permute(1, 2, 0), normal.expand(9, 13, 3), atol=1e-4)
    np.testing.assert_allclose(rendering.point[0, 0].permute(1, 2, 0) @ normal, offset, atol=0.125 / 2)


def test_a_sphere_occludes_the_wall(backend):
    volume = make_volume((30, 30, 30), 0.1)
    centers = compute_world_centers(volume)
    sphere, wall = 0.5 - (centers - centers.new_tensor([1.5, 1.5, 1])).norm(dim=-1), centers[..., 2] - 2.5
    color = (sphere > wall).float()[:, None].expand(1, 3, -1, -1, -1)
    rendering = render(
        DenseState(volume, 50 * torch.maximum(sphere, wall).float(), color), make_camera((1.5, 1.5, -1), focal=20)
    )
    assert rendering.depth[0, 0, 4, [6, 0]].tolist() == pytest.approx([1.5, 3.5], abs=0.05)
    assert rendering.rgb[0, 0, 0, 4, [6, 0]].tolist() == pytest.approx([1, 0], abs=1e-3)


def test_empty_space_ends_on_the_boundary_and_a_miss_has_no_depth(backend):
    state = make_state(torch.full((1, 12, 10, 14), -3.0), make_volume())
    empty = render(state, make_camera((1.5, 1.25, -1), size=(1, 1)), MEASUREMENTS[:5])
    assert (empty.opacity.item(), empty.depth.item()) == (0, pytest.approx(4.5))
    missed = render(state, make_camera((1.5, 1.25, -1), (0, math.pi, 0)), MEASUREMENTS[:5]).validate()
    assert not missed.opacity.any()
    assert not missed.depth.any()


def test_confidence_and_provenance_are_weighted_by_opacity(backend):
    state = make_random_state(batch=1)
    evidence = attrs.evolve(state.evidence, confidence=torch.full_like(state.density_logits, 0.25))
    rendering = render(attrs.evolve(state, evidence=evidence), make_camera((0.8, 0.6, -1)), MEASUREMENTS)
    torch.testing.assert_close(rendering.confidence, 0.25 * rendering.opacity)
    torch.testing.assert_close(rendering.provenance.sum(2), rendering.opacity)


def test_the_kernel_is_the_default_and_computes_only_requested_channels(monkeypatch):
    channel_counts = []
    monkeypatch.setattr(dense, "march_fused", lambda *a: channel_counts.append(a[1].shape[1]) or march_fused(*a))
    state, cameras = make_random_state(batch=1), make_camera((0.8, 0.6, -1))
    complete = render(state, cameras, MEASUREMENTS)
    for name in MEASUREMENTS:
        torch.testing.assert_close(
            dict(render(state, cameras, [name]).named_tensors()), {name: getattr(complete, name)}
        )
    assert channel_counts == [10, 3, 0, 3, 0, 0, 1, 3]


def test_an_unavailable_measurement_is_rejected():
    state = attrs.evolve(make_random_state(batch=1), evidence=None)
    with pytest.raises(UserError, match="needs a state with evidence"):
        render(state, make_camera((0, 0, 0)), ["confidence"])
    with pytest.raises(UserError, match="nearest is 'normal'"):
        render(state, make_camera((0, 0, 0)), ["normals"])


def test_the_reference_passes_gradcheck():
    generator = torch.Generator().manual_seed(0)
    logits = (0.2 * torch.randn(1, 3, 2, 4, generator=generator).double()).requires_grad_()
    fields = torch.rand(1, 2, 3, 2, 4, generator=generator).double().requires_grad_()
    segments = cast_rays(make_camera((1.3, 0.9, -2), (0.1, 0, 0.2), size=(2, 3), focal=5), (3, 2, 4)).segments
    assert torch.autograd.gradcheck(lambda a, b: march_reference(a, b, segments, 1), (logits, fields))


@pytest.mark.parametrize("seed", range(8))
def test_the_kernel_matches_the_reference_in_values_and_gradients(seed):
    generator = torch.Generator().manual_seed(seed)
    batch, shape = 1 + seed % 3, (9 + seed, 7, 22 - seed)
    volume = attrs.evolve(
        make_volume(shape, 0.2, batch), corner=torch.tensor([[-1, -0.7, seed - 4.0]]).double().repeat(batch, 1) / 2
    )
    # Blobs in empty space exercise skipping and early termination.
    blobs = torch.nn.functional.interpolate(
        torch.randn(batch, 4, 3, 3, 4, generator=generator), shape, mode="trilinear"
    )
    residual = (3 * blobs - seed % 4).requires_grad_()
    cameras = sample_views(Case(batch=batch, seed=seed), 2).views.cameras
    measurements = ("rgb", "depth", "opacity", "confidence", "provenance")

    results = []
    for backend in (nullcontext, core.reference_operations):
        with backend():
            outputs = dict(render(sample_state(volume, 2, residual), cameras, measurements).named_tensors())
        generator.manual_seed(seed)
        total = sum((value * torch.randn(value.shape, generator=generator)).sum() for value in outputs.values())
        results.append((outputs, *torch.autograd.grad(total, residual)))
    (fused, fused_gradient), (reference, reference_gradient) = results
    torch.testing.assert_close(fused, reference, atol=2e-4, rtol=1e-4)
    assert (fused_gradient - reference_gradient).norm() < 1e-3 * reference_gradient.norm()


def test_the_kernel_saves_nothing_per_sample():
    def count_saved_elements(shape):
        state, sizes = make_random_state(batch=1, shape=shape), []
        state.density_logits.requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            render(state, make_camera((0.2, 0.2, -1), size=(100, 100), focal=5000))
        return sum(sizes)

    assert count_saved_elements((2, 2, 200)) < 1.05 * count_saved_elements((2, 2, 4))


def test_gradients_reach_cameras_that_require_them():
    cameras = make_camera((1.5, 1.25, -2), size=(1, 1))
    cameras.camera_to_world.requires_grad_()
    render(make_state(torch.full((1, 12, 10, 14), 1.0), make_volume()), cameras).depth.sum().backward()
    assert cameras.camera_to_world.grad[0, 0, 2, 3].item() == pytest.approx(-1, abs=1e-3)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e30, 0.0])
@pytest.mark.parametrize("element", [(0, 0), (2, 2), (1, 3)])
def test_a_degenerate_pose_does_not_affect_other_views(value, element):
    state, valid = make_random_state(batch=1), make_camera((0.8, 0.6, -1))
    state.density_logits.requires_grad_()
    cameras = valid.select([0, 0])
    cameras.camera_to_world[(0, 1, *element)] = value
    rendering = render(state, cameras)
    rendering.rgb.sum().backward()
    assert torch.equal(rendering.rgb[:, :1], render(state, valid).rgb)


def test_results_are_in_the_world_frame_and_units():
    state, cameras = make_random_state(batch=1), make_camera((0.8, 0.6, -1))
    rotation, shift, scale = make_rotation(3), torch.tensor([4e6, -5e6, 6e6]).double(), 100
    poses = cameras.camera_to_world.clone()
    poses[..., :3, :3], poses[..., :3, 3] = (
        rotation @ cameras.rotation,
        scale * cameras.position @ rotation.T + shift,
    )
    volume = core.Volume(rotation[None], shift[None], scale * state.volume.voxel_size, state.volume.shape)
    actual = render(attrs.evolve(state, volume=volume), attrs.evolve(cameras, camera_to_world=poses), MEASUREMENTS)
    expected = render(state, cameras, MEASUREMENTS)
    torch.testing.assert_close(actual.depth / scale, expected.depth)
    torch.testing.assert_close(
        actual.normal.movedim(2, -1) @ rotation.float(), expected.normal.movedim(2, -1), atol=1e-3, rtol=0
    )
    torch.testing.assert_close(
        (actual.point.movedim(2, -1) - shift) @ rotation / scale, expected.point.movedim(2, -1), atol=1e-5, rtol=0
    )
