import json
import math

import attrs
import numba
import numpy as np
import pytest
import torch

import core
from contracts.samples import Case, sample_views
from core import Cameras, CorrespondenceModel, GeometryRecord, ReprojectionConfig, reprojection_confidence
from core.retrieval.correspondence import build_correspondences
from core.retrieval.reprojection import find_retrievable_pixels, warp_best_context
from core.retrieval.warp import compute_bilinear_taps
from plugins.datasets.rooms.cameras import sample_intrinsics, sample_trajectory
from plugins.datasets.rooms.furnishing import generate_room
from plugins.datasets.rooms.rendering import render_room
from plugins.datasets.rooms.solids import intersect_solid
from tests.helpers.latents import make_latent_cameras, make_panned_record, make_record, make_wall_latents
from tests.helpers.paths import SAMPLES, needs_samples
from tests.helpers.reprojection import make_reprojection_inputs

DEFAULT_CONFIG = ReprojectionConfig()
HOLOLENS = SAMPLES.with_name("yardstick") / "hololens"


def make_constant_map(value, frames=1):
    return torch.full((1, frames, 44, 80), float(value))


def make_translated_record(baseline_cm=100, depth=2.0, **geometry):
    cameras, context_cameras = make_latent_cameras([0], [(0, baseline_cm, 0)]), make_latent_cameras([0])
    return make_record(
        make_wall_latents(cameras, depth),
        cameras,
        make_wall_latents(context_cameras, depth),
        context_cameras,
        geometry=GeometryRecord(**geometry),
    )


def test_a_pan_is_warped_exactly_by_the_homography():
    record = make_panned_record([10], [0])
    reprojection, retrieval_target = (
        reprojection_confidence(record),
        find_retrievable_pixels(record, DEFAULT_CONFIG),
    )
    assert reprojection.level.tolist() == [[CorrespondenceModel.HOMOGRAPHY]]
    # The context's edge is at 40 + 80.81 tan(26.335 - 10 degrees) = 63.7.
    assert reprojection.coverage[0, 0, 22].tolist() == [1] * 64 + [0] * 16
    assert (retrieval_target.expected - record.target).square().mean(2)[retrieval_target.covered].median() < 1e-4


@pytest.mark.parametrize("yaw", [91, 135, 180, 269])
def test_nothing_behind_a_camera_is_covered(yaw):
    permissive_config = ReprojectionConfig(max_mismatch=1e9)
    assert not reprojection_confidence(make_panned_record([yaw], [0]), permissive_config).coverage.any()
    holes = GeometryRecord(depth=make_constant_map(5) * (torch.arange(80) < 40))
    assert not reprojection_confidence(
        make_panned_record([yaw], [0], geometry=holes), permissive_config
    ).coverage.any()


def test_identical_distant_poses_keep_every_pixel():
    cameras = make_latent_cameras([33], [(12000, 300, -4500)]).map(torch.Tensor.float)
    latents = torch.randn(1, 1, 4, 44, 80)
    reprojection = reprojection_confidence(make_record(latents, cameras, latents, cameras))
    assert reprojection.coverage.sum() == 3520
    assert reprojection.confidence.min() > 0.9999


def test_each_frame_uses_its_strictest_supported_level():
    cameras, context_cameras = (
        make_latent_cameras([0] * 4, [(0, y, 0) for y in (100, 10, 10, 100)]),
        make_latent_cameras([0]),
    )
    depth = make_constant_map(2, 4)
    depth[0, 1::2] = math.nan
    geometry = GeometryRecord(depth=depth, trusted=torch.tensor([[True, True, False, True]]))
    record = make_record(
        make_wall_latents(cameras, 2.0),
        cameras,
        make_wall_latents(context_cameras, 2.0),
        context_cameras,
        geometry=geometry,
    )
    reprojection = reprojection_confidence(record)
    assert reprojection.level.tolist() == [
        [
            CorrespondenceModel.DEPTH,
            CorrespondenceModel.HOMOGRAPHY,
            CorrespondenceModel.HOMOGRAPHY,
            CorrespondenceModel.FRUSTUM,
        ]
    ]
    # A lateral translation of 1 m shifts a wall at 2 m by 40 pixels, and one at the assumed 5 m by 16.
    assert reprojection.coverage[0, [0, 3], 22].sum(-1).tolist() == [40, 64]
    assert reprojection.confidence[0, 0, :, :39].min() > 0.99
    for level in CorrespondenceModel:
        assert reprojection_confidence(record, ReprojectionConfig(level=level.name.lower())).level.max() == level


def test_occlusion_test_is_per_tap_and_two_sided():
    def compute_visibility(depth, context_depth):
        # Shifted by a quarter of a pixel at 4 m.
        record = make_translated_record(100 * 0.25 * 4 / 80.81, depth=4.0, context_depth=context_depth)
        record = attrs.evolve(record, geometry=attrs.evolve(record.geometry, depth=make_constant_map(depth)))
        return compute_bilinear_taps(build_correspondences(record, DEFAULT_CONFIG)[0], 0).visible.view(44, 80)

    edge = torch.where(torch.arange(80) < 40, make_constant_map(2), make_constant_map(10))
    assert not compute_visibility(4, edge).any()
    assert compute_visibility(10, edge)[0].tolist() == [False] * 40 + [True] * 40
    assert not compute_visibility(2, make_constant_map(10)).any()
    hole = make_constant_map(4)
    hole[0, 0, 20, 20] = 0
    assert (~compute_visibility(4, hole)).sum() == 1


def test_min_pooled_ground_does_not_self_occlude():
    depth = (1.5 * 646.48 / (torch.arange(352.0) - 175.5)).clamp_min(0)[:, None].expand(1, 1, 352, 640)
    pooled = core.pool_depth(depth, 8)
    assert pooled[0, 0, [0, 43], 0].tolist() == pytest.approx([0, 1.5 * 646.48 / 175.5])
    reprojection = reprojection_confidence(
        make_panned_record([0], [0], geometry=GeometryRecord(depth=pooled, context_depth=pooled))
    )
    assert reprojection.coverage[0, 0, :, 0].tolist() == [0] * 22 + [1] * 22


def test_uncovered_pixels_do_not_lower_pooled_confidence():
    record = make_panned_record([0], [0])
    record.mask[..., 1:], record.mask[..., 1, :] = False, False
    tokens = reprojection_confidence(record).pooled(2)
    assert tokens.confidence.shape == (1, 1, 22, 40)
    assert tokens.coverage[0, 0, :2, :2].tolist() == [[0.25, 0], [0.5, 0]]
    assert tokens.confidence[0, 0, :2, 0].tolist() == pytest.approx([1, 1], abs=1e-4)


def test_a_nan_prediction_gets_no_confidence():
    record = make_panned_record([0], [0])
    reprojection = reprojection_confidence(attrs.evolve(record, prediction=record.target * math.nan))
    assert not reprojection.confidence.any()
    assert not reprojection.coverage.any()


@pytest.mark.parametrize("frames", [1, 5, 20])
def test_copying_unrelated_context_gives_low_confidence(frames):
    record = make_panned_record([0], [0] * frames)
    unrelated, target = torch.randn(1, frames + 1, 16, 44, 80, generator=torch.Generator().manual_seed(0)).split(
        [frames, 1], 1
    )
    reprojection = reprojection_confidence(
        make_record(target, record.cameras, unrelated, record.context_cameras, unrelated[:, :1])
    )
    assert (reprojection.confidence * reprojection.coverage).mean() < 0.2
    context_with_match = torch.cat([unrelated, target], 1)
    copying_record = make_record(
        target, record.cameras, context_with_match, make_latent_cameras([0] * (frames + 1)), unrelated[:, :1]
    )
    assert reprojection_confidence(copying_record).confidence.mean().item() == pytest.approx(0.17, abs=0.01)


def test_dropped_dynamic_and_low_overlap_context_is_excluded():
    record, left = make_panned_record([0], [0, 20]), (torch.arange(80) < 40).expand(1, 1, 44, 80)

    def count_covered_columns(config=DEFAULT_CONFIG, **fields):
        return reprojection_confidence(attrs.evolve(record, **fields), config).coverage[0, 0, 22].sum()

    only_second = torch.tensor([False, True])[:, None, None].expand(1, 2, 44, 80)
    assert (count_covered_columns(), count_covered_columns(context_mask=only_second)) == (80, 49)
    assert count_covered_columns(geometry=GeometryRecord(context_dynamic=~only_second)) == 49
    assert count_covered_columns(geometry=GeometryRecord(dynamic=left)) == 40
    assert count_covered_columns(ReprojectionConfig(top_frames=1), context_mask=left.expand(1, 2, 44, 80)) == 40


def test_bf16_latents_under_autocast_give_the_float32_geometry():
    record = make_panned_record([10], [0])
    bf16_record = attrs.evolve(
        record, **{name: getattr(record, name).bfloat16() for name in ("prediction", "target", "context")}
    )
    with torch.autocast("cpu", torch.bfloat16):
        reprojection = reprojection_confidence(bf16_record)
    torch.testing.assert_close(
        reprojection.confidence, reprojection_confidence(record).confidence, atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("seed", range(6))
def test_the_kernel_matches_its_reference(seed):
    views, generator = sample_views(Case(seed=seed), 7), torch.Generator().manual_seed(seed)
    depth = views.depth * (1 + 0.04 * torch.randn(views.depth.shape, generator=generator))
    depth[:, seed], depth[..., 3] = 0, math.nan
    record = make_reprojection_inputs(attrs.evolve(views, depth=depth), [0, 1, 2], [3, 4, 5])
    target, context = (torch.randn(2, 3, 1 + 7 * seed, 15, 21, generator=generator) for _ in range(2))
    geometry, _ = build_correspondences(attrs.evolve(record, context_mask=context[:, :, 0] > -1), DEFAULT_CONFIG)
    with core.reference_operations():
        expected = warp_best_context(target, context, geometry)
    assert 0.3 < (expected.source >= 0).float().mean() < 1
    torch.testing.assert_close(
        tuple(warp_best_context(target, context, geometry)), tuple(expected), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_a_non_finite_camera_covers_nothing(value):
    record = make_panned_record([0], [0, 0])
    record.context_cameras.camera_to_world[0, 1, :3, 3] = value
    geometry, _ = build_correspondences(
        attrs.evolve(record, geometry=GeometryRecord(depth=make_constant_map(5))), DEFAULT_CONFIG
    )
    assert (warp_best_context(record.target, record.context, geometry).source == 0).all()


@numba.njit
def cast_visibility_rays(solids, origin, points):
    is_visible = np.empty(len(points), np.bool_)
    for index, point in enumerate(points):
        offset = point - origin
        distance = np.sqrt((offset**2).sum())
        start, direction = (
            (origin[0], origin[1], origin[2]),
            (offset[0] / distance, offset[1] / distance, offset[2] / distance),
        )
        is_visible[index] = min([intersect_solid(solid, start, direction) for solid in solids]) > distance - 1e-3
    return is_visible


def compute_room_visibility(height, width, config=DEFAULT_CONFIG):
    """Return the predicted and the true visibility of the points inside the context frustum."""
    outcomes = []
    for seed in range(12):
        random, size = np.random.default_rng(seed), np.array([5.0, 4, 2.8])
        poses = sample_trajectory(random, size, 2)
        room = generate_room(random, size, poses[:, :3, 3])
        intrinsics = torch.from_numpy(sample_intrinsics(random, height, width)).expand(1, 2, 3, 3)
        record = make_reprojection_inputs(
            render_room(room, Cameras(torch.from_numpy(poses)[None], intrinsics, height, width)), [0], [1]
        )
        predicted = compute_bilinear_taps(build_correspondences(record, config)[0], 0).visible.flatten().numpy()
        points = core.unproject(record.cameras, record.geometry.depth).flatten(3)[:, 0].mT
        in_frustum_mask = core.project(record.context_cameras, points).visible.flatten().numpy()
        outcomes.append(
            (
                predicted[in_frustum_mask],
                cast_visibility_rays(room.solids, poses[1, :3, 3], points[0].numpy()[in_frustum_mask]),
            )
        )
    return np.hstack(outcomes)


def test_occlusion_matches_exact_ray_casting():
    predicted, truth = compute_room_visibility(44, 80)
    assert truth.mean() < 0.97
    assert min(truth[predicted].mean(), predicted[truth].mean()) >= 0.98


def test_occluded_pixels_match_ray_casting_at_full_resolution():
    predicted, truth = ~compute_room_visibility(352, 640, ReprojectionConfig(occlusion_tolerance=0.01))
    assert min(truth[predicted].mean(), predicted[truth].mean()) >= 0.98


@pytest.mark.parametrize("scale", [0.02, 1, 37])
def test_the_scale_of_monocular_depth_is_recovered(scale):
    views = sample_views(Case(height=30, width=40), 5)
    fitted = core.fit_depth_scale(views.views.images.transpose(1, 2), views.depth / scale, views.views.cameras)
    assert fitted.tolist() == pytest.approx([scale] * 2, rel=0.03)


@needs_samples
def test_warping_with_sensor_depth_lowers_the_error_of_real_images():
    frames, errors = core.open_capture(HOLOLENS).frames, []
    for window in json.loads((HOLOLENS / "windows.json").read_text())[::3]:
        views = core.load_labelled_views(
            [frames[n] for n in (window["target"][0], window["context"][1])], (128, 192)
        )
        record = make_reprojection_inputs(views, [0], [1])
        warp = warp_best_context(record.target, record.context, build_correspondences(record, DEFAULT_CONFIG)[0])
        visible = warp.source >= 0
        errors.append(
            (
                visible.float().mean(),
                warp.mismatch[visible].mean(),
                (record.target - record.context).square().mean(2)[visible].mean(),
            )
        )
    covered, warped, unwarped = np.mean(errors, 0)
    assert covered > 0.3
    assert warped < unwarped / 8


@pytest.mark.slow
def test_the_warp_agrees_with_kornia():
    from benchmarks.reprojection_peers import kornia_warp

    record = make_reprojection_inputs(sample_views(Case(batch=1, height=30, width=40), 2), [0], [1])
    warp = warp_best_context(record.target, record.context, build_correspondences(record, DEFAULT_CONFIG)[0])
    geometry = (record.geometry.depth[0], record.cameras, record.context_cameras)
    expected = kornia_warp(record.context[0], *geometry)
    # kornia pads with zeros, so the outermost half pixel is left out.
    interior_mask = (warp.source[0] >= 0) & (kornia_warp(torch.ones(1, 1, 30, 40), *geometry)[:, 0] > 0.9999)
    assert interior_mask.float().mean() > 0.4
    assert (warp.warped[0] - expected).abs().amax(1)[interior_mask].max() < 1e-4
