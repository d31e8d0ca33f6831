import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import core
from core import DataConfig, UserError
from plugins.datasets.captures import Captures, CapturesConfig
from tests.helpers.captures import (
    ROOM_SIZE,
    edit_frames,
    edit_images,
    edit_matrices,
    make_textured_views,
    make_transform,
    rotate_frames,
    write_textured_capture,
)
from tests.helpers.files import edit_json
from tests.helpers.rooms import make_room_views


def open_dataset(path, config=None, **data):
    return Captures(DataConfig(path=str(path), **{"context_views": 3, "target_views": 1, **data}), config)


def write_small_capture(directory, index=0):
    return core.write_capture(directory, make_room_views(index, 12, (12, 16)))


def list_frames(dataset, split, role):
    selections = (dataset.choose(split, index) for index in range(dataset.sizes()[split]))
    return {(selection.scene, frame.number) for selection in selections for frame in getattr(selection, role)}


def list_numbers(dataset, split, *roles):
    return sorted({number for role in roles for _, number in list_frames(dataset, split, role)})


@pytest.fixture
def room(tmp_path):
    return write_textured_capture(tmp_path / "room")


@pytest.mark.parametrize("capture_count", [1, 3])
def test_no_validation_target_is_used_in_training(tmp_path, capture_count):
    for index in range(capture_count):
        write_small_capture(tmp_path / f"scene{index}", index)
    dataset = open_dataset(tmp_path)
    held_out = list_frames(dataset, "validation", "target")
    assert held_out
    assert held_out.isdisjoint(list_frames(dataset, "train", "context") | list_frames(dataset, "train", "target"))


def test_declared_lists_are_the_splits(tmp_path):
    lists = {"train": [0, 1, 3, 4, 6, 7, 9], "val": [2, 8], "test": [5, 10]}
    fields = {f"{key}_filenames": [f"images/{i:04d}.png" for i in indices] for key, indices in lists.items()}
    dataset = open_dataset(edit_json(write_small_capture(tmp_path) / "transforms.json", lambda d: d.update(fields)))
    assert list_numbers(dataset, "train", "context", "target") == lists["train"]
    for split, key in (("validation", "val"), ("test", "test"), ("all", "test")):
        assert list_numbers(dataset, split, "target") == lists[key]
        assert set(list_numbers(dataset, split, "context")) <= set(lists["train"])


def test_recorded_validation_split_survives_new_and_renamed_scenes(tmp_path):
    for index, name in enumerate("bcd"):
        write_small_capture(tmp_path / name, index)
    original = open_dataset(tmp_path)
    assert {scene for scene, _ in list_frames(original, "validation", "target")} == {"c"}
    recorded = original.describe_splits()
    write_small_capture(tmp_path / "a", 3)
    shutil.move(tmp_path / "c", tmp_path / "z")
    (dataset := open_dataset(tmp_path)).restore_validation_split(recorded)
    assert list_frames(dataset, "validation", "target") == {
        ("z", n) for n in list_numbers(original, "validation", "target")
    }


def test_recorded_held_out_frames_survive_a_deleted_frame(tmp_path):
    recorded = open_dataset(write_small_capture(tmp_path)).describe_splits()
    (tmp_path / "images/0000.png").unlink()
    dataset = open_dataset(tmp_path)
    assert list_numbers(dataset, "validation", "target") == [5]
    dataset.restore_validation_split(recorded)
    assert list_numbers(dataset, "validation", "target") == [4]


def test_wrong_frame_is_left_out_of_every_split(room):
    dataset = open_dataset(edit_matrices(room, lambda matrix: matrix @ make_transform((4, 0, 0)), [2]))
    assert list_numbers(dataset, "all", "context", "target") == [0, 1, 3, 4, 5]
    assert dataset.skipped("validation") == {"frames (pose contradicts the images)": 1}
    assert 2 in list_numbers(open_dataset(room, CapturesConfig(validate_frames=False)), "all", "target")


def test_wrong_depth_unit_is_refused(room):
    edit_json(room / "transforms.json", lambda document: document.update(integer_depth_scale=1))
    with pytest.raises(UserError, match=r"integer_depth_scale to 0\.001"):
        open_dataset(room)


def test_evaluation_windows_keep_a_portrait_aspect_ratio(room):
    dataset = open_dataset(rotate_frames(room, range(6)), image_size=(48, 64))
    assert dataset.window("train", 0).context.images.shape[-2:] == (48, 64)
    window = dataset.with_native_aspect().window("all", 0).validate()
    assert window.context.images.shape[-2:] == window.target.views.images.shape[-2:] == (64, 48)


def test_rotated_views_give_the_windows_of_the_unrotated_capture(room):
    options = {"image_size": ROOM_SIZE, "context_views": 4, "target_views": 2}
    expected = open_dataset(room, **options).window("all", 0)
    actual = open_dataset(rotate_frames(room, [2, 5]), **options).window("all", 0)
    torch.testing.assert_close(dict(actual.named_tensors()), dict(expected.named_tensors()))


def test_masked_pixels_stay_out_of_context_views_and_targets(room):
    valid_mask = np.ones(ROOM_SIZE, bool)
    valid_mask[40:80, 60:100] = False
    Image.fromarray(valid_mask).save(room / "mask.png")
    edit_images(room, lambda rgb: np.where(valid_mask[..., None], rgb, np.uint8((255, 0, 255))), [0, 2])
    edit_frames(room, lambda index, entry: index in (0, 2) and entry.update(mask_path="mask.png"))
    window = open_dataset(room, image_size=ROOM_SIZE).window("all", 0)
    assert (window.context.images - torch.tensor([1.0, 0, 1])[:, None, None]).abs().amax(2).min() > 0.1
    assert window.context_mask[0, 1:].all()
    np.testing.assert_array_equal(window.context_mask[0, 0], valid_mask)
    np.testing.assert_array_equal(window.target.mask[0, 0], valid_mask)


def test_altered_targets_leave_the_context_unchanged_under_a_convention_and_a_border(room):
    edit_matrices(edit_images(room, lambda rgb: rgb * (np.arange(192) >= 12)[:, None]), np.linalg.inv)
    dataset = open_dataset(room, pose_convention="opengl-w2c")
    original, altered = dataset.window("all", 0), dataset.window_with_altered_targets("all", 0)
    expected_poses = make_textured_views().views.cameras.camera_to_world[:, [0, 1, 3]]
    torch.testing.assert_close(original.context.cameras.camera_to_world.float(), expected_poses.float())
    assert not original.context_mask[..., :8].any()
    torch.testing.assert_close(
        dict(altered.context.named_tensors()), dict(original.context.named_tensors()), rtol=0, atol=0
    )
    assert not torch.equal(altered.target.views.images, original.target.views.images)
