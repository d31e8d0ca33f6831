"""The reader, against the official tables, real frames and the format's irregularities."""

import csv
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

import core
from core import DataConfig, UserError
from core.retrieval import frustum_overlap
from core.runs.logs import read_log
from plugins.datasets.hypersim import cache, frames, layout, metadata
from plugins.datasets.hypersim.boundary import declare_boundary
from plugins.datasets.hypersim.collection import SceneCollection
from plugins.datasets.hypersim.dataset import Hypersim, HypersimConfig
from plugins.datasets.hypersim.frames import read_hdf5_array
from plugins.datasets.hypersim.layout import get_frame_path, get_pose_path
from plugins.datasets.hypersim.metadata import CameraParameters
from plugins.datasets.hypersim.pinhole import factor_camera
from plugins.datasets.hypersim.writer import write_hdf5_array
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.paths import SAMPLES, needs_samples
from tests.helpers.rooms import make_room_views

SAMPLE_ROOT, SCENE, SIZE = SAMPLES / "hypersim", "ai_900_000", (24, 32)


def open_dataset(root, train_target_size=None, **options):
    return Hypersim(
        DataConfig(path=str(root), image_size=SIZE, train_target_size=train_target_size), HypersimConfig(**options)
    )


def get_frame_file(root, number, modality, scene=SCENE):
    return root / scene / get_frame_path("cam_00", number, modality)


def edit_array(path, shape, change):
    values = read_hdf5_array(path, shape)
    change(values)
    write_hdf5_array(path, values)


def edit_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def load_scene_views(root, size=SIZE):
    return core.load_labelled_views(core.open_capture(root / SCENE).frames, size)


@pytest.fixture(scope="module")
def real_collection():
    return SceneCollection(SAMPLE_ROOT)


@pytest.fixture(scope="module")
def real_tables(tmp_path_factory):
    root = tmp_path_factory.mktemp("tables")
    for name in (layout.SPLIT_TABLE, layout.CAMERA_TABLE):
        shutil.copyfile(SAMPLE_ROOT / name, root / name)
    return root


def compute_reference_ray(row, x, y):
    """Apply the data set's documented formula, in the stored camera's axes."""
    ray = np.reshape(row.uv_to_ray, (3, 3)) @ (2 * x / row.width - 1, 1 - 2 * y / row.height, 1)
    return ray / np.linalg.norm(ray)


def assert_same_rays(row):
    lens, rotation = factor_camera(row)
    np.testing.assert_allclose(rotation.T @ rotation, np.eye(3), atol=1e-12)
    assert np.linalg.det(rotation) > 0
    for x, y in ((0.5, 0.5), (1023.5, 0.5), (0.5, 767.5), (1023.5, 767.5), (300, 500)):
        projected = lens.intrinsics @ rotation.T @ compute_reference_ray(row, x, y)
        assert projected[2] > 0
        assert projected[:2] / projected[2] == pytest.approx((x, y), abs=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_factoring_preserves_rays_of_random_tilted_sensors(seed):
    rays = np.diag([0.58, 0.43, -1]) + 0.08 * np.random.default_rng(seed).normal(size=(3, 3))
    assert_same_rays(CameraParameters(768, 1024, 1, tuple(rays.flat)))


@needs_samples
def test_factoring_preserves_rays_of_real_cameras(real_collection):
    rows = metadata.read_camera_parameters(SAMPLE_ROOT)
    for scene in real_collection.listings:
        assert_same_rays(rows[scene])
    rotations = {
        scene: real_collection.get_pinhole_camera(scene).pinhole_to_stored @ np.diag([1, -1, -1])
        for scene in real_collection.listings
    }
    degrees = {
        scene: np.degrees(Rotation.from_matrix(rotation).magnitude()) for scene, rotation in rotations.items()
    }
    assert (len(degrees), sum(angle > 1e-9 for angle in degrees.values())) == (457, 261)
    assert degrees["ai_044_004"] == pytest.approx(11.168, abs=1e-3)
    expected = [[868.607, 14.487, 426.356], [0, 868.728, 530.951], [0, 0, 1]]
    np.testing.assert_allclose(
        real_collection.get_pinhole_camera("ai_044_004").lens.intrinsics, expected, atol=1e-3
    )


@needs_samples
def test_real_tilt_shift_depth_map_gives_the_known_points(real_tables):
    scene = shutil.copytree(SAMPLE_ROOT / "ai_037_002", real_tables / "ai_037_002", copy_function=shutil.copyfile)
    for directory in (scene, scene / "images"):
        directory.chmod(0o755)
    (image_path := get_frame_file(real_tables, 0, "tonemap", scene.name)).parent.mkdir()
    Image.new("RGB", (1024, 768)).save(image_path)
    capture = SceneCollection(real_tables).read_capture(scene.name, "cam_00", None, Counter())
    views = core.load_labelled_views(capture.frames, (768, 1024))

    pose = [[1, 0, 0, 0.02913], [0, 0, 1, -4.43654], [0, -1, 0, 0.97612]]
    np.testing.assert_allclose(views.views.cameras.camera_to_world[0, 0, :3], pose, atol=1e-4)
    pixels = ([0, 384, 767], [0, 512, 1023])
    assert views.depth[(0, 0, *pixels)].tolist() == pytest.approx([4.85222, 7.83785, 2.79584], abs=1e-5)
    points = [[-3.10317, 0.41568, 3.47535], [-0.50903, 3.40131, 1.62204], [1.44687, -1.64070, 0.00004]]
    np.testing.assert_allclose(
        core.unproject(views.views.cameras, views.depth)[0, 0][:, *pixels].T, points, atol=2e-5
    )


@needs_samples
@pytest.mark.parametrize("number", [0, 1])
def test_real_position_maps_reproject_onto_their_pixels(real_collection, number):
    capture = real_collection.read_capture("ai_001_001", "cam_00", None, Counter())
    stored = read_hdf5_array(
        capture.path / f"images/scene_cam_00_geometry_hdf5/frame.000{number}.position.hdf5", (768, 1024, 3)
    )
    points = torch.from_numpy(stored[::4, ::4].astype(float) * 0.0254).view(1, -1, 3)
    projected = core.project(core.frame_cameras([capture.frames[number]], (768, 1024)), points).place[0, 0].numpy()
    centres = np.stack(np.meshgrid(np.arange(0, 1024, 4), np.arange(0, 768, 4)), -1).reshape(-1, 2) + 0.5
    error = projected * (1024, 768) - centres
    # The maps are float16, so single pixels are coarser than their mean.
    assert np.nanmean(np.linalg.norm(error, axis=1)) < 0.2
    assert np.abs(np.nanmean(error, 0)).max() < 0.02


@needs_samples
@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({}, (16_924, 2_138, 2_194)),
        ({"trajectories": "all"}, (28_510, 3_533, 3_684)),
        ({"trajectories": "all", "spacing": 2, "stride": 1}, (53_408, 6_616, 6_910)),
    ],
)
def test_official_split_gives_the_known_window_counts(real_collection, real_tables, options, counts):
    test = [scene for scene, listing in real_collection.listings.items() if listing.partition == "test"]
    declare_boundary(real_tables, test[::2][:20])
    dataset, splits = open_dataset(real_tables, **options), ("train", "validation", "diagnostic", "holdout")
    train, validation, diagnostic, holdout = map(dataset.count_official_windows, splits)
    assert (train, validation, diagnostic + holdout) == counts
    assert [len(dataset.list_scenes(split)) for split in splits] == [365, 46, 20, 26]


def test_ray_lengths_of_a_plane_convert_to_constant_depth(hypersim):
    with (hypersim / layout.CAMERA_TABLE).open("w", newline="") as file:
        csv.writer(file).writerows(
            [metadata.CAMERA_COLUMNS, (SCENE, *SIZE, 0.01, *np.diag([3**-0.5, 0.75 * 3**-0.5, -1]).flat)]
        )
    u, v = np.meshgrid((np.arange(32) + 0.5) / 16 - 1, (np.arange(24) + 0.5) / 12 - 1)
    length = 2 * np.sqrt(1 + u**2 / 3 + (0.75 * v) ** 2 / 3)
    assert length[0, 0] == pytest.approx(2.44, abs=0.01)
    write_hdf5_array(get_frame_file(hypersim, 0, "depth_meters"), length.astype(np.float16))
    for size in (SIZE, (9, 13)):
        np.testing.assert_allclose(load_scene_views(hypersim, size).depth[0, 0], 2, atol=1e-3)


def test_poses_depth_and_normals_are_read_in_meters_and_world_axes(hypersim):
    actual, expected = load_scene_views(hypersim), make_room_views(0)
    torch.testing.assert_close(actual.views.cameras.camera_to_world, expected.views.cameras.camera_to_world)
    torch.testing.assert_close(actual.depth, expected.depth, rtol=1e-3, atol=0)
    torch.testing.assert_close(actual.normal, expected.normal, rtol=0, atol=2e-3)


def test_normals_are_normalized_and_face_the_camera_and_zero_is_unlabelled(hypersim):
    expected = load_scene_views(hypersim).normal[0, 0].clone()
    factors = np.resize([1, -1, 0, 0.5], 32)[:, None]
    edit_array(
        get_frame_file(hypersim, 0, "normal_cam"), (*SIZE, 3), lambda normal: np.multiply(normal, factors, normal)
    )
    expected[..., 2::4] = 0
    torch.testing.assert_close(load_scene_views(hypersim).normal[0, 0], expected, rtol=0, atol=1e-3)


def test_nan_absent_labels_and_black_frames_train_with_finite_losses(hypersim, tmp_path):
    edit_array(get_frame_file(hypersim, 1, "depth_meters"), SIZE, lambda depth: depth[:1, :1].fill(np.nan))
    edit_array(get_frame_file(hypersim, 3, "depth_meters"), SIZE, lambda depth: depth.fill(np.nan))
    edit_array(get_frame_file(hypersim, 3, "normal_cam"), (*SIZE, 3), lambda normal: normal.fill(np.nan))
    for modality in layout.LABEL_MAPS:
        get_frame_file(hypersim, 4, modality).unlink()
    for number in range(8):
        Image.new("RGB", (32, 24)).save(get_frame_file(hypersim, number, "tonemap", "ai_900_001"))
    assert (load_scene_views(hypersim).depth[0] == 0).sum((1, 2)).tolist() == [0, 1, 0, 768, 768, 0, 0, 0]
    assert_cli_succeeds(
        "train", "--plugin", "evidence_residual", "--preset", "smoke", "--data", hypersim, "--out", tmp_path / "run"
    )
    assert np.isfinite([row["optimizer/gradient_norm"] for row in read_log(tmp_path / "run")]).all()


def test_skipped_frames_do_not_shift_other_poses(hypersim):
    edit_text(hypersim / layout.SPLIT_TABLE, f"{SCENE},cam_00,2,True,train", f"{SCENE},cam_00,2,False,")
    get_frame_file(hypersim, 5, "tonemap").unlink()
    orientations = hypersim / SCENE / get_pose_path("cam_00", "orientations")
    edit_array(orientations, (8, 3, 3), lambda matrices: np.multiply(matrices[0], (2, 1, 1), matrices[0]))
    capture = core.open_capture(hypersim / SCENE)
    assert [frame.number for frame in capture.frames] == [1, 3, 4, 6, 7]
    assert capture.skipped == {"frames without a preview image": 1, "frames whose pose is not a rotation": 1}
    poses = core.frame_cameras(capture.frames, SIZE).camera_to_world
    torch.testing.assert_close(poses, make_room_views(0).views.cameras.camera_to_world[:, [1, 3, 4, 6, 7]])


def test_scene_without_cam_00_is_read_and_missing_scenes_are_counted(hypersim):
    expected = open_dataset(hypersim).window("train", 0)
    for directory in list((hypersim / SCENE).glob("*/*cam_00*")):
        directory.rename(directory.with_name(directory.name.replace("cam_00", "cam_01")))
    edit_text(hypersim / layout.SPLIT_TABLE, f"{SCENE},cam_00", f"{SCENE},cam_01")
    shutil.rmtree(hypersim / "ai_900_001")
    shutil.rmtree(hypersim / "ai_900_002/_detail")
    dataset = open_dataset(hypersim)
    assert torch.equal(dataset.window("train", 0).target.depth, expected.target.depth)
    assert (dataset.size("train"), dataset.skipped("train")) == (2, {"trajectories not downloaded": 1})
    assert "frames without pose files: 8" in assert_cli_fails("train", "--data", hypersim)


def test_known_faults_are_skipped_only_in_training(hypersim):
    for old, new in ((SCENE, "ai_015_006"), ("ai_900_002", "ai_053_005")):
        (hypersim / old).rename(hypersim / new)
        for table in hypersim.glob("*.csv"):
            edit_text(table, old, new)
    dataset = open_dataset(hypersim)
    assert (dataset.size("train"), dataset.size("validation"), dataset.count_official_windows("train")) == (2, 2, 4)
    assert dataset.skipped("train") == {"trajectories known for missing textures": 1}
    assert open_dataset(hypersim, skip_known_faults=False).size("train") == 4


def test_scene_whose_two_scales_disagree_is_skipped(hypersim):
    (hypersim / SCENE / layout.SCENE_TABLE).write_text(
        "parameter_name,parameter_value\nmeters_per_asset_unit,0.001\n"
    )
    dataset = open_dataset(hypersim)
    assert dataset.size("train") == 2
    assert dataset.skipped("train") == {f"frames of {SCENE}, whose unit is 0.001 m or 0.0254 m": 8}


@pytest.mark.parametrize(("encoding", "expected"), [("tonemap", 0.2), ("gamma", 0.2), ("color", 0.2 ** (1 / 2.2))])
def test_each_preview_gives_gamma_encoded_color_without_mixing_encodings(hypersim, encoding, expected):
    for number in range(1, 8):
        get_frame_file(hypersim, number, "tonemap").unlink()
    for number in range(8):
        Image.new("RGB", (32, 24), (51, 51, 51)).save(get_frame_file(hypersim, number, encoding))
    np.testing.assert_allclose(load_scene_views(hypersim).views.images, expected, atol=0.5 / 255)


def test_windows_are_four_and_two_views_at_stride_two(hypersim):
    windows = [open_dataset(hypersim).choose("train", index) for index in (0, 1)]
    numbers = [[[frame.number for frame in views] for views in (c.context, c.target)] for c in windows]
    assert numbers == [[[0, 2, 3, 5], [1, 4]], [[2, 4, 5, 7], [3, 6]]]


def test_context_by_overlap_contains_best_frame_of_each_target(hypersim):
    window = open_dataset(hypersim, context="overlap").choose("train", 0)
    candidates = [frame for frame in window.sequence if frame not in window.target]
    overlap = frustum_overlap(*(core.frame_cameras(views, SIZE) for views in (window.target, candidates)), 4.8)[0]
    assert len(set(window.context) - set(window.target)) == 4
    assert {candidates[best] for best in overlap.argmax(1)} <= set(window.context)


def test_cached_windows_are_identical_and_read_no_source_file(hypersim, monkeypatch):
    expected = dict(open_dataset(hypersim, (9, 13)).window("train", 1).named_tensors())
    dataset = open_dataset(hypersim, (9, 13))
    dataset.prepare()
    assert {path.name[:10] for path in hypersim.glob("cache/*/*")} == {SCENE, "ai_900_001", "ai_900_002"}
    monkeypatch.setattr(frames, "read_hdf5_array", None)
    monkeypatch.setattr(frames, "open_image", None)
    torch.testing.assert_close(dict(dataset.window("train", 1).named_tensors()), expected, rtol=0, atol=0)


def test_cache_rebuilds_only_missing_corrupt_or_stale_files(hypersim):
    open_dataset(hypersim).prepare()
    next(hypersim.glob("cache/*/ai_900_001.cam_00.rgb*")).unlink()
    (corrupt_path := next(hypersim.glob("cache/*/ai_900_002.cam_00.maps*"))).write_bytes(
        corrupt_path.read_bytes()[:-9]
    )
    Image.new("RGB", (32, 24), "white").save(get_frame_file(hypersim, 0, "tonemap"))
    modified_times = {path: path.stat().st_mtime_ns for path in hypersim.glob("cache/*/*")}
    (dataset := open_dataset(hypersim)).prepare()
    built = [path for path in hypersim.glob("cache/*/*") if path.stat().st_mtime_ns != modified_times.get(path)]
    assert sorted(path.name[7:21] for path in built) == ["000.cam_00.rgb", "001.cam_00.rgb", "002.cam_00.map"]
    assert dataset.window("train", 0).context.images[0, 0].min() == 1


@pytest.mark.slow
def test_worker_processes_build_the_same_cache(hypersim, tmp_path, monkeypatch):
    open_dataset(hypersim, cache=str(tmp_path / "serial")).prepare()
    monkeypatch.setattr(cache, "FRAMES_PER_WORKER", 1)
    monkeypatch.setattr(cache.loky, "cpu_count", lambda: 2)
    open_dataset(hypersim, cache=str(tmp_path / "parallel")).prepare()
    serial, parallel = ({p.name: p.read_bytes() for p in tmp_path.glob(f"{d}/*/*")} for d in ("serial", "parallel"))
    assert len(serial) == 6
    assert parallel == serial

    get_frame_file(hypersim, 0, "depth_meters").write_bytes(b"corrupt")
    with pytest.raises(UserError, match="depth_meters"):
        open_dataset(hypersim).prepare()


def test_tables_saved_by_a_spreadsheet_are_read(hypersim):
    expected = dict(open_dataset(hypersim).window("train", 0).named_tensors())
    for table in hypersim.glob("*.csv"):
        text = table.read_text().replace("True", "TRUE").replace("\n", "\r\n,,,\r\n")
        table.write_bytes(text.encode("utf-8-sig"))
    torch.testing.assert_close(dict(open_dataset(hypersim).window("train", 0).named_tensors()), expected)
    edit_text(hypersim / layout.SPLIT_TABLE, ",", ";")
    with pytest.raises(UserError, match="line 1: the comma-separated header has no column"):
        open_dataset(hypersim)


@pytest.mark.parametrize("modality", ["tonemap", "depth_meters", "normal_cam"])
def test_truncated_file_error_names_its_path(hypersim, modality):
    (path := get_frame_file(hypersim, 1, modality)).write_bytes(path.read_bytes()[:-200])
    with pytest.raises(UserError, match=path.name):
        open_dataset(hypersim).window("train", 0)


def test_zero_scale_is_rejected(hypersim):
    edit_text(hypersim / layout.CAMERA_TABLE, ",0.0254,", ",0,")
    with pytest.raises(UserError, match=r"line 2: .* positive"):
        open_dataset(hypersim)


def test_missing_table_error_gives_download_command(hypersim):
    (hypersim / layout.CAMERA_TABLE).unlink()
    assert "--tables-only" in assert_cli_fails("train", "--data", hypersim)


def test_audit_can_alter_targets_at_their_source(smoke_run, hypersim, tmp_path):
    assert (
        core.audit(smoke_run, hypersim, tmp_path / "audit", windows=1).findings["target_bypass"].verdict == "holds"
    )
