import attrs
import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import core
from core import Convention, UserError
from core.captures import load_frame_images
from core.captures.conventions import CONVENTIONS
from core.cli.conventions import CONVENTION_NAMES
from core.data_validation import convention_check, frame_validation, validate_depth_labels, validate_frames
from core.data_validation.features import extract_features
from core.data_validation.pairs import select_view_pairs
from core.registry import open_cameras
from tests.helpers.captures import (
    ROOM_SIZE,
    edit_frames,
    edit_images,
    edit_matrices,
    load_images,
    make_textured_views,
    make_transform,
    rotate_frames,
    validate_directory,
    write_textured_capture,
)
from tests.helpers.files import edit_json
from tests.helpers.paths import SAMPLES, needs_samples

OPENGL = Convention("OpenGL")
WRONG_CONVENTIONS = [convention for convention in CONVENTIONS if convention != OPENGL]
UTM_ORIGIN = make_transform(translation=(4.5e5, 5.4e6, 100))


@pytest.fixture
def room(tmp_path):
    return write_textured_capture(tmp_path / "room")


def get_excluded_numbers(directory):
    return [frame.number for frame in validate_directory(directory).excluded]


def store_as(directory, convention):
    return edit_matrices(directory, lambda matrix: convention.write(OPENGL.read(matrix)))


def scale_positions(directory, factor):
    return edit_matrices(directory, lambda m: np.column_stack([m[:, :3], [*(factor * m[:3, 3]), 1]]))


def remove_matches(monkeypatch):
    monkeypatch.setattr(frame_validation, "match_view_pair", lambda *_: None)


def test_clean_capture_is_kept_and_triangulated(room):
    validation, truth = validate_directory(room, metric=True), make_textured_views()
    assert (len(validation.images), validation.excluded, validation.has_parallax) == (6, (), True)
    points = validation.points
    x, y = (points.pixels * ROOM_SIZE[::-1]).astype(int).T
    assert np.median(np.abs(points.depths / truth.depth[0, points.image_indices, y, x].numpy() - 1)) < 0.03
    true_points = core.unproject(truth.views.cameras, truth.depth)[0, points.image_indices, :, y, x].numpy()
    assert np.median(np.linalg.norm(points.positions - true_points, axis=1) / points.depths) < 0.03
    first, second, first_uv, second_uv = validation.matches[0]
    x, y = (first_uv * ROOM_SIZE[::-1]).astype(int).T
    lifted = core.unproject(truth.views.cameras, truth.depth)[:, first, :, y, x].mT
    uv, _, _ = core.project(truth.views.cameras.select([second]), lifted)
    assert np.median(np.linalg.norm((uv[0, 0].numpy() - second_uv) * ROOM_SIZE[::-1], axis=1)) < 0.7


@pytest.mark.parametrize("index", [0, 3])
@pytest.mark.parametrize(
    "error",
    [
        ((3, 0, 0), (0, 0, 0)),
        ((0, 3, 0), (0, 0, 0)),
        ((0, 0, 5), (0, 0, 0)),
        ((0, 0, 0), (37, 0, 0)),
        ((0, 0, 0), (0, 1, 0)),
    ],
    ids=["pitch", "yaw", "roll", "far", "displaced"],
)
def test_one_wrong_pose_is_excluded_and_logged(room, caplog, index, error):
    edit_matrices(room, lambda matrix: matrix @ make_transform(*error), [index])
    assert get_excluded_numbers(room) == [index]
    assert f"images/{index:04d}.png" in caplog.text


def test_small_pose_noise_and_rotated_images_exclude_nothing(room):
    random = np.random.default_rng(0)
    edit_matrices(rotate_frames(room, [2]), lambda matrix: matrix @ make_transform(random.normal(0, 0.15, 3)))
    assert get_excluded_numbers(room) == []


@pytest.mark.parametrize("is_blank", [False, True])
def test_frames_without_a_position_fix_are_excluded(room, is_blank):
    edit_matrices(room, lambda matrix: UTM_ORIGIN @ matrix, [0, 1, 3, 4])
    edit_matrices(room, lambda matrix: matrix * (1, 1, 1, 0) + np.diag([0, 0, 0, 1]), [2, 5])
    assert get_excluded_numbers(edit_images(room, np.zeros_like) if is_blank else room) == [2, 5]


def test_group_in_another_coordinate_frame_is_excluded(tmp_path):
    directory = write_textured_capture(tmp_path, count=12)
    edit_matrices(directory, lambda matrix: make_transform((15, 10, 5), (0.3, 0.3, 0)) @ matrix, range(8, 12))
    assert get_excluded_numbers(directory) == [8, 9, 10, 11]


def test_fully_masked_frame_is_excluded(room):
    Image.new("1", ROOM_SIZE[::-1]).save(room / "mask.png")
    edit_frames(room, lambda index, entry: index == 4 and entry.update(mask_path="mask.png"))
    assert [(frame.number, frame.cause) for frame in validate_directory(room).excluded] == [(4, "fully masked")]
    with pytest.raises(UserError, match="Every pixel"):
        validate_directory(edit_frames(room, lambda _, entry: entry.update(mask_path="mask.png")))


@pytest.mark.parametrize("convention", WRONG_CONVENTIONS, ids=lambda convention: convention.name)
@pytest.mark.parametrize("evidence", ["epipolar error", "photo-consistent"])
def test_wrong_convention_is_refused_with_the_flag_that_reads_it(room, monkeypatch, convention, evidence):
    if evidence == "photo-consistent":
        remove_matches(monkeypatch)
        monkeypatch.setattr(convention_check, "select_sweep_pairs", lambda _: [(0, 1), (3, 4)])
    with pytest.raises(UserError, match=f"{evidence}.*--pose-convention {convention.name}"):
        validate_directory(store_as(room, convention))
    frames = core.open_capture(room, pose_convention=convention.name).frames
    expected = make_textured_views().views.cameras.camera_to_world
    torch.testing.assert_close(core.frame_cameras(frames, ROOM_SIZE).camera_to_world.float(), expected.float())


def test_the_flag_offers_every_convention():
    assert sorted(CONVENTION_NAMES) == sorted(convention.name for convention in CONVENTIONS)


def test_poses_that_fit_no_convention_are_refused(room):
    with pytest.raises(UserError, match="no other convention fits"):
        validate_directory(edit_matrices(room, lambda matrix: matrix[:, [1, 2, 0, 3]]))


def test_render_cameras_in_the_convention_of_the_state_need_the_flag(room):
    cameras = make_textured_views().views.cameras
    state = {"state_convention": "opencv-w2c", "state_cameras": cameras}
    expected = open_cameras(room, **state)[2].camera_to_world
    store_as(room, Convention(world_to_camera=True))
    with pytest.raises(UserError, match="Add --pose-convention opencv-w2c"):
        open_cameras(room, **state)
    np.testing.assert_allclose(
        open_cameras(room, pose_convention="opencv-w2c", **state)[2].camera_to_world, expected, atol=1e-9
    )


def write_tripod_pan(directory, jitter, rotation_noise):
    """Write crops of one image of a room, as a camera that rotates about its center sees them."""
    source, random = make_textured_views().views.select([0]), np.random.default_rng(1)
    source_intrinsics, rgb = (
        source.cameras.intrinsics[0, 0].double().numpy(),
        source.images[0, 0].movedim(0, -1).numpy(),
    )
    intrinsics, shift = (
        source_intrinsics - [[0, 0, 24], [0, 0, 16], [0, 0, 0]],
        np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]]),
    )
    images, poses = [], []
    for yaw in (-4, -1, 2, 4):
        rotation = make_transform((yaw % 2, yaw, 0))
        homography = np.linalg.inv(shift) @ source_intrinsics @ rotation[:3, :3] @ np.linalg.inv(intrinsics) @ shift
        images.append(
            cv2.warpPerspective(rgb, homography, (144, 112), flags=cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR)
        )
        poses.append(rotation @ make_transform(random.normal(0, rotation_noise, 3), random.normal(0, jitter, 3)))
    cameras = core.Cameras(torch.tensor(np.array([poses])), torch.tensor(np.array([[intrinsics] * 4])), 112, 144)
    return core.write_capture(
        directory, core.LabelledViews(core.Views(torch.tensor(np.array([images])).movedim(-1, 2), cameras))
    )


@pytest.mark.parametrize(
    ("jitter", "rotation_noise", "has_matches"),
    [(0, 0, True), (1e-6, 0, True), (1e-3, 0.2, True), (1e-6, 0, False)],
)
def test_pure_rotation_has_no_parallax_and_one_position(tmp_path, monkeypatch, jitter, rotation_noise, has_matches):
    if not has_matches:
        remove_matches(monkeypatch)
    validation = validate_directory(write_tripod_pan(tmp_path, jitter, rotation_noise))
    assert (validation.has_parallax, validation.median_depth, validation.excluded) == (False, None, ())
    assert len({tuple(image.camera_to_world[:3, 3]) for image in validation.images}) == 1


@pytest.mark.parametrize("factor", [1e-6, 0.01, 100])
def test_other_units_are_refused_only_if_declared_metric(room, factor):
    validation = validate_directory(scale_positions(room, factor))
    assert validation.has_parallax
    assert validation.median_depth == pytest.approx(factor * make_textured_views().depth.median().item(), rel=0.3)
    with pytest.raises(UserError, match="--metric do not match"):
        validate_directory(room, metric=True)


@pytest.mark.parametrize("has_matches", [True, False])
@pytest.mark.parametrize(("factor", "advice"), [(0.001, "1"), (5, "0.0002")])
def test_depth_labels_in_another_unit_are_refused_with_the_right_scale(
    room, monkeypatch, factor, advice, has_matches
):
    if not has_matches:
        remove_matches(monkeypatch)
    for path in room.glob("images/*.npy"):
        np.save(path, factor * np.load(path))
    validation = validate_directory(room)
    with pytest.raises(UserError, match=f"Set integer_depth_scale to {advice};"):
        validate_depth_labels(validation.frames, validation.points)
    edit_json(room / "transforms.json", lambda document: document.update(integer_depth_scale=float(advice)))
    assert validate_depth_labels(core.open_capture(room).frames, validation.points) == pytest.approx(1, abs=0.05)


def test_one_depth_file_in_another_unit_is_named(room):
    np.save(path := room / "images/0003_depth.npy", np.load(path) / 1000)
    validation = validate_directory(room)
    with pytest.raises(UserError, match=r"0003_depth\.npy"):
        validate_depth_labels(validation.frames, validation.points)


def test_pair_count_is_linear_in_the_frame_count(room):
    view = extract_features(load_images(room, 32 * 32)[0])
    frames = (
        attrs.evolve(view.frame, name=str(i), camera_to_world=make_transform(translation=(i, 0, 0)))
        for i in range(600)
    )
    assert len(select_view_pairs([attrs.evolve(view, frame=frame) for frame in frames])) < 7 * 600


@needs_samples
@pytest.mark.parametrize(
    "name",
    [
        "instant_ngp_fox",
        "colmap_lund_door",
        "colmap_astrovision",
        "hypersim/ai_001_001",
        "re10k/test/0bf152ef84195293.txt",
    ],
)
def test_real_poses_pass_and_their_inverse_is_named(name):
    capture = core.open_capture(SAMPLES / name)
    images = load_frame_images(capture.frames[:5], 256 * 192)
    assert len(validate_frames(capture, images).frames) == len(images)
    inverse = attrs.evolve(capture.convention, world_to_camera=not capture.convention.world_to_camera)
    misread = capture.reinterpret_poses(inverse)
    with pytest.raises(UserError, match=f"--pose-convention {capture.convention.name}"):
        validate_frames(misread, [attrs.evolve(i, frame=f) for i, f in zip(images, misread.frames, strict=False)])
