"""EXIF orientation and focal length, HEIC, color profiles and unreadable files."""

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms
from PIL.ExifTags import IFD, Base

from core.reconstruction.photographs import compute_relative_focal_length, list_photographs, prepare_photographs

# The stored pixels that display as `upright` under each EXIF orientation.
STORED_BY_ORIENTATION = {
    1: lambda upright: upright,
    2: np.fliplr,
    3: lambda upright: np.rot90(upright, 2),
    4: np.flipud,
    5: lambda upright: upright.swapaxes(0, 1),
    6: np.rot90,
    7: lambda upright: np.rot90(upright, 2).swapaxes(0, 1),
    8: lambda upright: np.rot90(upright, -1),
}


def make_quadrants():
    colors = np.array([[[220, 30, 30], [30, 220, 30]], [[30, 30, 220], [220, 220, 220]]], np.uint8)
    return colors.repeat(48, 0).repeat(64, 1)


def prepare_one(path, max_pixels=10**6):
    (image,), excluded = prepare_photographs([path], path.parent, max_pixels)
    assert not excluded
    return image


@pytest.mark.parametrize(
    ("suffix", "orientation"), [*((".jpg", value) for value in STORED_BY_ORIENTATION), (".png", 6), (".HEIC", 6)]
)
def test_orientation_and_focal_length_are_applied_and_metadata_is_dropped(tmp_path, suffix, orientation):
    pillow_heif.register_heif_opener()
    upright, exif, path = make_quadrants(), Image.Exif(), tmp_path / f"photograph{suffix}"
    exif[Base.Orientation], exif[Base.Make] = orientation, "PrivateMake"
    exif.get_ifd(IFD.Exif)[Base.FocalLengthIn35mmFilm] = 26
    exif.get_ifd(IFD.GPSInfo)[2] = (51.0, 30.0, 0.0)
    Image.fromarray(STORED_BY_ORIENTATION[orientation](upright)).save(path, exif=exif.tobytes(), quality=95)

    image = prepare_one(path, 48 * 64)

    assert image.size == (48, 64)
    assert image.focal_length == pytest.approx(26 * 80 / 43.267, rel=1e-4)
    with Image.open(image.path) as decoded:
        assert np.abs(np.asarray(decoded, float) - upright[::2, ::2]).mean() < 6
        assert not decoded.getexif()
    assert b"PrivateMake" not in image.path.read_bytes()


def test_focal_length_follows_from_the_focal_plane_resolution():
    # A 50 mm lens on a 36x24 mm sensor.
    tags = {Base.FocalLength: 50, Base.FocalPlaneXResolution: 6000 / 3.6, Base.FocalPlaneResolutionUnit: 3}
    tags |= {Base.ExifImageWidth: 6000, Base.ExifImageHeight: 4000}
    assert compute_relative_focal_length(tags) == pytest.approx(50 / 43.267, rel=1e-4)


@pytest.mark.parametrize("value", [0, 1, 65535, float("nan"), "wide", (1, 2)])
def test_implausible_focal_length_is_ignored(value):
    assert compute_relative_focal_length({Base.FocalLengthIn35mmFilm: value, Base.FocalLength: 4.2}) is None


def test_color_profile_is_converted_to_srgb(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    Image.new("RGB", (8, 8), (200, 0, 0)).save(tmp_path / "swapped.png", icc_profile=swapped)
    with Image.open(prepare_one(tmp_path / "swapped.png").path) as decoded:
        assert decoded.getpixel((0, 0)) == pytest.approx((0, 0, 200), abs=2)


def test_unreadable_files_are_named(tmp_path):
    pillow_heif.register_heif_opener()
    for name in ("a.jpg", "b.jpg", "c.heic"):
        Image.fromarray(make_quadrants()).save(tmp_path / name)
    for path in (tmp_path / "b.jpg", tmp_path / "c.heic"):
        path.write_bytes(path.read_bytes()[:-100])
    images, excluded = prepare_photographs(list_photographs(tmp_path), tmp_path, 10**6)
    assert [image.name for image in images] == ["a.jpg"]
    assert list(map(str, excluded)) == ["b.jpg (unreadable)", "c.heic (unreadable)"]


def test_listing_is_in_natural_order_without_hidden_files(tmp_path):
    (tmp_path / "images").mkdir()
    for name in ("IMG_10.JPG", "IMG_9.heic", "._IMG_9.heic", "IMG_9.MOV"):
        (tmp_path / "images" / name).touch()
    assert [path.name for path in list_photographs(tmp_path)] == ["IMG_9.heic", "IMG_10.JPG"]
