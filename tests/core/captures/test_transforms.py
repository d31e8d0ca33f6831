import json
import math

import numpy as np
import pytest
import torch
from PIL import Image

import core
from core import UserError
from core.captures import find_frames
from tests.helpers.captures import (
    COS,
    LENS,
    POSE,
    SIN,
    edit_frames,
    edit_matrices,
    load_labelled,
    write_single_frame,
)
from tests.helpers.files import edit_json
from tests.helpers.paths import SAMPLES, needs_samples
from tests.helpers.rooms import make_room_views

# Two units ahead of the camera at POSE, and 0.2 above its axis.
POINT = torch.tensor([[[1 - 2 * SIN, 2.2, 3 - 2 * COS]]])


def get_lens_parameters(cameras):
    return cameras.intrinsics[0, 0, [0, 1, 0, 1], [0, 1, 2, 2]].tolist()


def project_to_pixel(cameras, point):
    uv, depth, _ = core.project(cameras, point)
    return [*(uv.flatten() * torch.tensor([cameras.width, cameras.height])).tolist(), depth.item()]


@pytest.fixture
def room(tmp_path):
    return core.write_capture(tmp_path / "room", make_room_views(count=5))


def test_point_projects_to_its_pixel(tmp_path):
    cameras = load_labelled(write_single_frame(tmp_path)).views.cameras
    assert project_to_pixel(cameras, POINT) == pytest.approx([22, 14 - 6, 2], abs=1e-4)


@pytest.mark.parametrize(
    ("lens", "frame", "expected"),
    [
        ({"camera_angle_x": math.pi / 2}, {"file_path": "./a"}, (20, 20, 20, 15)),
        ({"x_fov": 90, "fl_x": 7, "fl_y": 25}, {}, (20, 25, 20, 15)),
        ({}, LENS, (50, 60, 22, 14)),
        (LENS, {"fl_x": 99, "fl_y": 98, "cx": 21}, (99, 98, 21, 14)),
        (LENS, {"camera_angle_x": math.pi / 2}, (20, 20, 22, 14)),
        ({"x_fov": 90}, {"fl_x": 99}, (99, 99, 20, 15)),
        ({"fl_x": 50}, {"fl_y": 60}, (50, 60, 20, 15)),
        (
            {**LENS, "w": 40.0, "fl_x": "50"},
            {"file_path": ".\\a.png", "transform_matrix": POSE[:3]},
            (50, 60, 22, 14),
        ),
        ({key: 4 * value for key, value in LENS.items()}, {}, (50, 60, 22, 14)),
        ({**LENS, "latlong": False}, {}, (50, 60, 22, 14)),
    ],
)
def test_lens_fields(tmp_path, lens, frame, expected):
    cameras = load_labelled(write_single_frame(tmp_path, lens, frame)).views.cameras
    assert get_lens_parameters(cameras) == pytest.approx(expected)


def test_frame_distortion_overrides_shared_distortion(tmp_path):
    path = write_single_frame(tmp_path, {**LENS, "distortion_params": [0.1, 0.2, 0, 0, 0, 0]}, {"k1": 0})
    assert core.open_capture(path).frames[0].lens.distortion == (0, 0.2, 0, 0, 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_comments_and_trailing_commas(tmp_path, encoding):
    path = write_single_frame(tmp_path, name="größe.png")
    text = "// my room\n" + json.dumps(json.loads(path.read_text()), ensure_ascii=False, indent=1)[:-2] + ",\n}"
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert load_labelled(path).views.images[0, 0, :, 0, 0].tolist() == pytest.approx([1, 0.2, 0])


@pytest.mark.parametrize(
    ("lens", "frame", "stored_name", "expected"),
    [
        ({}, {"depth_file_path": "d.png"}, "d.png", 2.5),
        ({"integer_depth_scale": 0.0002}, {"depth_path": "d.png"}, "d.png", 0.5),
        ({}, {"depth_file_path": "depths/d.png"}, "depths_2/d.png", 2.5),
        ({}, {"depth_file_path": "depth/d.png"}, "depths_4/d.png", 2.5),
    ],
)
def test_depth_keys_units_and_downscaled_copies(tmp_path, lens, frame, stored_name, expected):
    (tmp_path / stored_name).parent.mkdir(exist_ok=True)
    Image.fromarray(np.full((15, 20), 2500, np.uint16)).save(tmp_path / stored_name)
    depth = load_labelled(write_single_frame(tmp_path, LENS | lens, frame)).depth
    assert depth.unique().tolist() == pytest.approx([expected])


@pytest.mark.parametrize("sky_row_count", [3, 29])
@pytest.mark.parametrize("marker", [1e10, 1e13, 1e6, 65535, 65504, math.inf, math.nan, -1])
def test_sky_markers_are_not_labels(tmp_path, marker, sky_row_count):
    stored = np.linspace(500, 40_000, 1200, dtype=np.float32).reshape(30, 40)
    expected = stored / 1000
    stored[:sky_row_count], expected[:sky_row_count] = marker, 0
    np.save(tmp_path / "d.npy", stored)
    depth = load_labelled(write_single_frame(tmp_path, frame={"depth_file_path": "d.npy"})).depth
    np.testing.assert_allclose(depth[0, 0], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("lens", "frame", "message"),
    [
        ({**LENS, "fl_x": 0.89, "fl_y": 1.2}, {}, "normalized"),
        ({**LENS, "cx": 0.5, "cy": 0.5}, {}, "normalized"),
        ({**LENS, "fl_x": -50}, {}, "negative.*negate the x column"),
        ({"camera_angle_x": 60}, {}, "radians"),
        ({}, {}, "focal length is missing"),
        ({**LENS, "cx": "middle"}, {}, "cx must be a finite number"),
        ({**LENS, "fl_x": None}, {}, "fl_x is null"),
        ({**LENS, "w": 10**9}, {}, "16,384"),
        ({**LENS, "w": 30, "h": 40}, {}, "a.png is 40x30"),
        ({**LENS, "camera_model": "EQUIRECTANGULAR"}, {}, "EQUIRECTANGULAR"),
        ({"latlong": True}, {}, "latlong projection"),
        ({**LENS, "equirectangular": True}, {}, "equirectangular projection"),
        (LENS, {"orthographic": True}, "orthographic projection"),
        ({**LENS, "ftheta_p0": 0.0}, {}, "f-theta projection"),
        ({**LENS, "val_filenames": ["b.png"]}, {}, "val_filenames.*b.png"),
        (LENS, {"transform_matrix": np.transpose(POSE).tolist()}, "transposed"),
        (LENS, {"transform_matrix": np.diag([2, 2, 2, 1]).tolist()}, "not a rotation"),
        (LENS, {"transform_matrix": np.full((4, 4), math.nan).tolist()}, "finite"),
        (LENS, {"transform_matrix": None}, "transform_matrix"),
        (LENS, {"file_path": "gone.png"}, "gone.png"),
        (LENS, {"depth_file_path": "gone.png"}, "gone.png"),
        (LENS, {"mask_path": "gone.png"}, "gone.png"),
    ],
)
def test_errors_name_the_cause_and_the_file(tmp_path, lens, frame, message):
    with pytest.raises(UserError, match=message) as error:
        load_labelled(write_single_frame(tmp_path, lens, frame))
    assert str(tmp_path) in str(error.value)


def test_advice_for_a_negative_focal_length_preserves_projections(tmp_path):
    with pytest.raises(UserError, match="negate the y column, then the y row"):
        core.open_capture(write_single_frame(tmp_path, {**LENS, "fl_y": -60}))
    mirror = np.diag([1, -1, 1, 1])
    path = write_single_frame(tmp_path, LENS, {"transform_matrix": (mirror @ POSE @ mirror).tolist()})
    # With fy = -60, POINT was 6 pixels below the principal point. Its mirror image is there now.
    pixel = project_to_pixel(load_labelled(path).views.cameras, POINT * torch.tensor([1, -1, 1]))
    assert pixel == pytest.approx([22, 14 + 6, 2], abs=1e-4)


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [
        (np.full((4, 4), -math.inf).tolist(), "lost pose"),
        ([[None] * 4] * 4, "lost pose"),
        (np.zeros((4, 4)).tolist(), "lost pose"),
        (None, "lost pose"),
        (np.diag([2, 1, 1, 1]).tolist(), "invalid pose"),
    ],
)
def test_one_unusable_matrix_excludes_only_its_frame(room, matrix, cause):
    edit_frames(room, lambda index, entry: index == 2 and entry.update(transform_matrix=matrix))
    capture = core.open_capture(room)
    assert [frame.number for frame in capture.frames] == [0, 1, 3, 4]
    assert [(frame.name, frame.cause) for frame in capture.excluded] == [("images/0002.png", cause)]
    with pytest.raises(UserError, match=cause):
        find_frames(capture, [1, 2])


def test_mostly_invalid_matrices_refuse_the_capture(room):
    with pytest.raises(UserError, match=r"Most poses.*transposed"):
        core.open_capture(edit_matrices(room, np.transpose, [1, 2, 3]))


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({"train": [0, 1], "val": [1, 2], "test": [2, 3]}, ["train", "train", "test validation", "test", ""]),
        ({"test": [4]}, ["train"] * 4 + ["test"]),
    ],
)
def test_declared_splits(room, lists, expected):
    fields = {f"{key}_filenames": [f"./images/{i:04d}.png" for i in indices] for key, indices in lists.items()}
    capture = core.open_capture(edit_json(room / "transforms.json", lambda document: document.update(fields)))
    assert [" ".join(sorted(frame.splits)) for frame in capture.frames] == expected
    assert [frame.number for frame in capture.training_frames] == list(range(expected.count("train")))


@pytest.mark.parametrize("stated_size", [{"w": 160, "h": 120}, {}])
def test_downscaled_copy_replaces_an_absent_image(tmp_path, stated_size):
    lens = {"fl_x": 200, "fl_y": 240, "cx": 88, "cy": 56, **stated_size}
    path = write_single_frame(tmp_path, lens, {"file_path": "./images/a.png"}, name="images_4/a.png")
    assert get_lens_parameters(load_labelled(path).views.cameras) == pytest.approx([50, 60, 22, 14])


def test_read_cameras_takes_a_blender_size_from_the_image(tmp_path):
    path = write_single_frame(tmp_path, {"camera_angle_x": math.pi / 2}, {"file_path": "./a"})
    (frame,) = core.read_cameras(path)
    assert (frame.lens.width, frame.lens.height, frame.lens.intrinsics[0, 0]) == pytest.approx((40, 30, 20))
    (tmp_path / "a.png").unlink()
    with pytest.raises(UserError, match="Give w and h"):
        core.read_cameras(path)


def test_read_cameras_takes_a_nerfstudio_camera_path(tmp_path):
    camera = {"camera_to_world": np.ravel(POSE).tolist(), "fov": 90, "aspect": 1}
    path = tmp_path / "path.json"
    path.write_text(json.dumps({"render_width": 40, "render_height": 30, "camera_path": [camera]}))
    cameras = core.frame_cameras(core.read_cameras(path), (30, 40))
    assert project_to_pixel(cameras, POINT) == pytest.approx([20, 15 - 1.5, 2], abs=1e-4)
    with pytest.raises(UserError, match="equirectangular"):
        core.read_cameras(edit_json(path, lambda document: document.update(camera_type="equirectangular")))


def test_write_capture_keeps_masks_and_never_replaces_a_foreign_file(tmp_path):
    views = make_room_views(count=2)
    written = core.LabelledViews(views.views, views.depth, mask=views.depth > views.depth.median())
    assert torch.equal(load_labelled(core.write_capture(tmp_path / "a", written), (24, 32)).mask, written.mask)
    content = write_single_frame(tmp_path / "b").read_bytes()
    with pytest.raises(UserError, match=r"transforms\.json"):
        core.write_capture(tmp_path / "b", written)
    assert (tmp_path / "b/transforms.json").read_bytes() == content


@needs_samples
def test_real_instant_ngp_capture():
    capture = core.open_capture(SAMPLES / "instant_ngp_fox")
    assert (len(capture.frames), len(capture.absent)) == (13, 54)
    assert capture.frames[0].lens.distortion[:2] == (0.0578421, -0.0805099)


@needs_samples
def test_real_blender_capture_looks_at_the_origin():
    cameras = load_labelled(SAMPLES / "blender_lego", (80, 80)).views.cameras
    assert project_to_pixel(cameras, torch.zeros(1, 1, 3))[:2] == pytest.approx([40, 40], abs=1e-2)
