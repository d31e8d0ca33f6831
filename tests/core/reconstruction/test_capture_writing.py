"""The written capture, and its held-out frames."""

import attrs
import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import Base

import core
from core.captures import Frame, Lens, build_lens, read_capture
from core.reconstruction.capture_writing import select_held_out_indices, write_undistorted_capture


def make_frames(count, image=None):
    lens = build_lens((60, 60, 32, 24), 48, 64)
    return [Frame(index, str(image), np.eye(4), lens, image) for index in range(count)]


@pytest.mark.parametrize(
    ("frame_count", "expected"), [(11, []), (12, [6]), (36, [6, 18, 30]), (80, [10, 30, 50, 70])]
)
def test_default_held_out_frames(frame_count, expected):
    assert select_held_out_indices(make_frames(frame_count), None) == expected


def test_declared_split_is_kept_unless_a_count_is_given():
    splits = ("test", "train", "train", "validation")
    frames = [attrs.evolve(f, splits=frozenset([split])) for f, split in zip(make_frames(4), splits, strict=True)]
    assert select_held_out_indices(frames, None) == [0, 3]
    assert select_held_out_indices(frames, 0) == []
    with pytest.raises(core.UserError, match="at most half of the 4"):
        select_held_out_indices(frames, 3)


def test_capture_has_its_split_and_no_metadata_or_absolute_path(tmp_path):
    exif, path = Image.Exif(), tmp_path / "IMG 1.jpg"
    exif[Base.Artist] = "PrivateName"
    Image.effect_noise((64, 48), 60).save(path, exif=exif, comment="PrivateName")
    write_undistorted_capture(tmp_path / "out", make_frames(3, path), [1], 24 * 32)

    capture = read_capture(tmp_path / "out/transforms.json")
    assert [frame.name for frame in capture.training_frames] == ["images/0000_IMG_1.jpg", "images/0002_IMG_1.jpg"]
    np.testing.assert_allclose(capture.frames[1].lens.intrinsics, [[30, 0, 16], [0, 30, 12], [0, 0, 1]])
    content = b"".join(file.read_bytes() for file in (tmp_path / "out").rglob("*.*"))
    assert b"PrivateName" not in content
    assert tmp_path.name.encode() not in content


def test_skew_is_removed_from_the_image(tmp_path):
    # The ray (0.1, 0.25, 1) projects to (41.5, 39.5) with a skew of 12, and to (38.5, 39.5) without.
    pixels = np.zeros((48, 64), np.uint8)
    pixels[39, 41] = 255
    Image.fromarray(pixels).save(tmp_path / "point.png")
    lens = Lens(np.array([[60, 12, 32.5], [0, 60, 24.5], [0, 0, 1]]), 48, 64)
    write_undistorted_capture(tmp_path / "out", [Frame(0, "a", np.eye(4), lens, tmp_path / "point.png")], [], 10**6)
    rgb, valid_mask = read_capture(tmp_path / "out/transforms.json").frames[0].read_masked_image((48, 64))
    assert rgb[39, 38, 0] > 0.9
    assert not valid_mask[39, 63]
