"""Poses, latent arithmetic and co-visibility, against reference values from published data."""

import json

import numpy as np
import pytest
import torch

import core
from core import LatentLayout, UserError
from core.geometry.projection import compute_relative_projections
from tests.helpers.latents import make_latent_cameras, make_unreal_rt
from tests.helpers.paths import SAMPLES, needs_samples

TRAJECTORY = SAMPLES / "video_memory/jsons/memcam_sample_scene.json"


def test_frame_and_token_arithmetic():
    layout = LatentLayout()
    assert list(layout.pose_frames(81)) == [4 * latent for latent in range(21)]
    assert (layout.latent_size(352, 640), layout.token_size(352, 640)) == ((44, 80), (22, 40))
    with pytest.raises(UserError, match="multiple of 4"):
        layout.pose_frames(80)
    with pytest.raises(UserError, match="multiple of 2"):
        layout.token_size(360, 640)


def test_latent_principal_point_is_the_image_center():
    intrinsics = make_latent_cameras([0]).intrinsics[0, 0]
    assert intrinsics[[0, 1, 0, 1], [0, 1, 2, 2]].tolist() == pytest.approx([80.81, 80.81, 40, 22], abs=0.005)


def test_relative_projection_maps_target_to_context_under_yaw():
    mapped_pixel = (
        compute_relative_projections(make_latent_cameras([10]), make_latent_cameras([0]))[0, 0, 0]
        @ torch.tensor([40.0, 22, 1, 1]).double()
    )
    # 53.749 and 21.5 where pixel centres are whole numbers.
    assert (mapped_pixel[:2] / mapped_pixel[2]).tolist() == pytest.approx([54.249, 22], abs=1e-3)


def test_unreal_axes_are_forward_right_and_up():
    cameras = make_latent_cameras([0, 0, 0, 0], [(0, 0, 0), (100, 0, 0), (0, 200, 0), (0, 0, 300)]).validate()
    relative_positions = (cameras.position[0, 1:] - cameras.position[0, 0]) @ cameras.rotation[0, 0]
    np.testing.assert_allclose(relative_positions, [(0, 0, 1), (2, 0, 0), (0, -3, 0)], atol=1e-12)


def test_rt_vectors_round_trip_and_missing_poses_are_refused():
    rt = make_unreal_rt([20, 50], [(1, 2, 3), (4, 5, 6)])
    torch.testing.assert_close(core.poses_to_rt(core.rt_to_poses(rt, axes="opencv", units_per_metre=1)), rt)
    with pytest.raises(UserError, match="missing pose"):
        core.rt_to_poses(torch.zeros(2, 12), axes="unreal", units_per_metre=100)


def test_unreal_json_requires_angle_order_only_with_pitch_or_roll(tmp_path):
    def write_and_read(rotation, frames=("1", "0"), **options):
        poses = {frame: {"position": [int(frame), 2, 3], "rotation": rotation} for frame in frames}
        (tmp_path / "poses.json").write_text(json.dumps({"CineCameraActor": poses}), encoding="utf-8-sig")
        return core.read_unreal_rt(tmp_path / "poses.json", **options)

    torch.testing.assert_close(write_and_read([0, 0, 390]), make_unreal_rt([30, 30], [(0, 2, 3), (1, 2, 3)]))
    torch.testing.assert_close(
        write_and_read([5, 7, 9], angles="roll_pitch_yaw"), write_and_read([7, 5, 9], angles="pitch_roll_yaw")
    )
    for message, arguments in {
        "pitch or roll": ([5, 0, 0],),
        "frame 1": ([0, 0, 0], "02"),
        "3 numbers": ([0, 0],),
    }.items():
        with pytest.raises(UserError, match=message):
            write_and_read(*arguments)


@pytest.mark.parametrize(("yaw", "fraction"), [(0, 1), (30, 0.41), (45, 0.15), (90, 0), (180, 0)])
def test_frustum_overlap_follows_the_viewing_direction(yaw, fraction):
    assert core.frustum_overlap(make_latent_cameras([yaw]), make_latent_cameras([0])).item() == pytest.approx(
        fraction, abs=0.015
    )


def test_the_overlap_kernel_matches_its_reference_and_dense_sampling():
    random = np.random.default_rng(0)
    cameras, other_cameras = (
        make_latent_cameras(random.normal(0, 30, n), random.normal(1e7, 150, (n, 3))) for n in (4, 7)
    )
    with core.reference_operations():
        reference = core.frustum_overlap(cameras, other_cameras)
    torch.testing.assert_close(core.frustum_overlap(cameras, other_cameras), reference, atol=1 / 256, rtol=0)
    depth = 5 * 2.5 ** torch.from_numpy(random.uniform(-1, 1, (1, 4, 44, 80)))
    dense = core.project(other_cameras, core.unproject(cameras, depth).movedim(2, -1).flatten(1, 3)).visible
    torch.testing.assert_close(reference, dense.unflatten(2, (4, -1)).float().mean(-1).mT, atol=0.04, rtol=0)


def test_top_context_skips_frames_without_overlap():
    assert core.select_top_context(torch.tensor([[[0.2, 0.9, 0.5], [0, 0, 0.1]]]), 2).int().tolist() == [
        [[0, 1, 1], [0, 0, 1]]
    ]


def test_overlap_labels_list_only_earlier_frames_by_default(tmp_path):
    cameras = make_latent_cameras([0, 90, 5, 10])
    overlap = core.frustum_overlap(cameras, cameras)[0]
    core.write_overlap_labels(tmp_path / "past", overlap)
    core.write_overlap_labels(tmp_path / "all", overlap, future=True)
    assert json.loads((tmp_path / "past/2.json").read_text()) == {"frame_index": "2", "overlapping_frames": ["0"]}
    assert [core.read_overlap_labels(tmp_path / "all", 2, future=future) for future in (False, True)] == [
        [0],
        [0, 3],
    ]
    assert core.read_overlap_labels(tmp_path / "all", 99) == []
    core.write_overlap_labels(tmp_path / "all", overlap[:3, :3])
    assert sorted(path.name for path in (tmp_path / "all").glob("*.json")) == ["0.json", "1.json", "2.json"]


def test_foreign_overlap_labels_are_not_replaced(tmp_path):
    (tmp_path / "7.json").write_text("{}")
    with pytest.raises(UserError, match="not written by scene-state"):
        core.write_overlap_labels(tmp_path, torch.ones(2, 2))
    assert [path.name for path in tmp_path.iterdir()] == ["7.json"]


@needs_samples
def test_real_trajectory_matches_reference_values():
    rt = core.read_unreal_rt(TRAJECTORY)
    assert len(rt) == 7601
    assert core.relative_rt(rt[80], rt[0])[[0, 1, 2, 3, 6]].tolist() == pytest.approx(
        [420.761, 291.344, 0, 0.548935, 0.835865], abs=1e-3
    )
    poses = core.rt_to_poses(rt, axes="unreal", units_per_metre=100)
    cameras = LatentLayout().cameras(poses[None], 352, 640, horizontal_degrees=52.67).validate()
    assert cameras.position[0].diff(dim=0).norm(dim=-1).median().item() == pytest.approx(0.059, abs=0.001)

    # Only three segments revisit their first frame in their second half.
    starts = range(0, 7601 - 80, 40)
    revisits = [core.find_revisits(cameras.select(range(start, start + 81)), cameras)[0] for start in starts]
    assert (
        sum(bool(revisit_mask[41:, start].any()) for start, revisit_mask in zip(starts, revisits, strict=True)) == 3
    )
    stored = json.loads(TRAJECTORY.read_text())["CineCameraActor"]
    positions, angles = (
        np.array([stored[str(frame)][key] for frame in range(7601)]) for key in ("position", "rotation")
    )
    for start, revisit_mask in list(zip(starts, revisits, strict=True))[::10]:
        is_near = np.linalg.norm(positions[start : start + 81, None] - positions, axis=-1) <= 50
        is_aligned = np.abs((angles[start : start + 81, None, 2] - angles[:, 2] + 180) % 360 - 180) <= 10
        assert np.array_equal(revisit_mask, is_near & is_aligned)

    subset = cameras.select(range(0, 7601, 50))
    overlap, cosines = (
        core.frustum_overlap(subset, subset)[0],
        subset.rotation[0, :, :, 2] @ subset.rotation[0, :, :, 2].T,
    )
    assert (overlap.diagonal() == 1).all()
    assert overlap[cosines > 0.95].mean() > 3 * overlap[cosines < 0].mean()
