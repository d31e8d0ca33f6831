import numpy as np
import pytest
import torch
from PIL import Image

import core
from core import UserError
from plugins.datasets.llff import LlffReader
from tests.helpers.captures import POSE


def write_llff(directory, count=3, image_directory="images"):
    """Write cameras at POSE, one unit apart. LLFF's axes are (down, right, back), and POSE's (right, up, back)."""
    right, up, back, position = np.array(POSE)[:3].T
    (directory / image_directory).mkdir(parents=True)
    rows = []
    for index in range(count):
        Image.new("RGB", (40, 30), (index, 0, 0)).save(directory / image_directory / f"IMG_{index}.PNG")
        rows.append([*np.column_stack([-up, right, back, position + index * right, (120, 160, 200)]).ravel(), 1, 9])
    np.save(directory / "poses_bounds.npy", rows)
    return directory


@pytest.mark.parametrize("image_directory", ["images", "images_4"])
def test_point_projects_to_its_pixel(tmp_path, image_directory):
    views = core.load_views(LlffReader().read(write_llff(tmp_path, 3, image_directory)).frames, (30, 40)).validate()
    point = np.array(POSE) @ (0.4, 0.2, -2, 1)
    uv, depth, _ = core.project(views.cameras, torch.from_numpy(point[None, None, :3]))
    np.testing.assert_allclose(uv[0, :2, 0].numpy() * (40, 30), [[30, 10], [5, 10]])
    np.testing.assert_allclose(depth, 2)
    assert (255 * views.images[0, :, 0, 0, 0]).round().tolist() == [0, 1, 2]


def test_colmap_model_takes_precedence_unless_the_file_is_named(tmp_path):
    assert LlffReader.recognises(write_llff(tmp_path))
    (tmp_path / "sparse/0").mkdir(parents=True)
    for name in ("cameras.bin", "images.bin"):
        (tmp_path / "sparse/0" / name).touch()
    assert not LlffReader.recognises(tmp_path)
    assert LlffReader.recognises(tmp_path / "poses_bounds.npy")


def test_lost_pose_is_excluded_and_unequal_counts_are_refused(tmp_path):
    rows = np.load(file := write_llff(tmp_path) / "poses_bounds.npy")
    rows[1, 3] = np.nan
    np.save(file, rows)
    assert [frame.name for frame in LlffReader().read(tmp_path).excluded] == ["IMG_1.PNG"]
    for content, message in (
        (rows[:2], "2 poses.*3 images"),
        (rows[:, :15], "shape"),
        (np.array([{}]), "Cannot read"),
    ):
        np.save(file, content)
        with pytest.raises(UserError, match=message):
            LlffReader().read(tmp_path)


def test_altered_copy_changes_only_the_given_frames(tmp_path):
    capture = LlffReader().read(write_llff(tmp_path / "original"))
    (tmp_path / "copy").mkdir()
    copy = LlffReader().read(LlffReader().write_altered(capture, capture.frames[1:2], tmp_path / "copy"))
    original, altered = (core.load_views(each.frames, (30, 40)) for each in (capture, copy))
    assert (original.images == altered.images).flatten(2).all(2).tolist() == [[True, False, True]]
    assert (original.cameras.position == altered.cameras.position).all(2).tolist() == [[True, False, True]]
