import cv2
import numpy as np
import pytest
from PIL import Image

import core
from core import UserError
from tests.helpers.captures import (
    LENS,
    ROOM_SIZE,
    edit_images,
    load_images,
    load_labelled,
    rotate_frames,
    write_single_frame,
    write_textured_capture,
)

MAGENTA = (255, 0, 255)


@pytest.mark.parametrize(
    "image",
    [
        Image.new("RGBA", (40, 30), (0, 0, 0, 204)),
        Image.new("L", (40, 30), 51),
        Image.new("I;16", (40, 30), 13107),
        Image.new("RGB", (40, 30), (51, 51, 51)).convert("P"),
    ],
    ids=lambda image: image.mode,
)
def test_image_modes(tmp_path, image):
    np.testing.assert_allclose(
        load_labelled(write_single_frame(tmp_path, image=image)).views.images, 0.2, atol=1e-6
    )


@pytest.mark.parametrize(
    ("stored_size", "orientation", "pixel"),
    [
        ((40, 30), 3, (2, 2)),
        ((30, 40), 5, (2, 2)),
        ((30, 40), 6, (2, -3)),
        ((30, 40), 7, (-3, -3)),
        ((30, 40), 8, (-3, 2)),
    ],
)
def test_exif_rotation_applies_only_if_the_lens_describes_the_rotated_image(
    tmp_path, stored_size, orientation, pixel
):
    image, exif, mask = Image.new("RGB", stored_size), Image.Exif(), np.ones((30, 40), bool)
    image.paste("white", (0, 0, 10, 10))
    exif[0x0112], mask[14:16, 28:30] = orientation, False
    Image.fromarray(mask).save(tmp_path / "mask.png")
    (loaded,) = load_images(
        write_single_frame(tmp_path, LENS, {"mask_path": "mask.png"}, image, "a.jpg", exif=exif)
    )
    assert loaded.rgb[pixel].min() > 230
    assert np.argwhere(~loaded.valid_mask).mean(0).tolist() == [14.5, 28.5]


def test_truncated_image_is_named(tmp_path):
    path = write_single_frame(tmp_path, image=Image.effect_noise((40, 30), 50), name="a.jpg")
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:-300])
    with pytest.raises(UserError, match=r"a\.jpg"):
        load_images(path)


def make_spot_image(size, center, sigma=2):
    y, x = np.indices(size) + 0.5
    return Image.fromarray(
        (255 * np.exp(-((x - center[0]) ** 2 + (y - center[1]) ** 2) / (2 * sigma**2))).astype(np.uint8)
    )


def locate_spot(image):
    y, x = np.indices(image.size) + 0.5
    return [np.average(axis, weights=image.rgb[..., 0].clip(4) - 4) for axis in (x, y)]


@pytest.mark.parametrize("model", ["opencv", "fisheye", "r8"])
def test_distortion_is_removed(tmp_path, model):
    matrix, ray = np.array([[300, 0, 200], [0, 300, 150], [0, 0, 1.0]]), np.array([0.5, -0.3, 1])
    coefficients = np.array([-0.2, 0.05, 0.01, -0.02])
    if model == "r8":
        lens, r2 = {"k1": -0.2, "k4": 3}, 0.5**2 + 0.3**2
        center = 300 * ray[:2] * (1 - 0.2 * r2 + 3 * r2**4) + (200, 150)
    else:
        module, keys = (cv2.fisheye, ("k3", "k4")) if model == "fisheye" else (cv2, ("p1", "p2"))
        lens = {"is_fisheye": model == "fisheye", **dict(zip(("k1", "k2", *keys), coefficients, strict=True))}
        center = module.projectPoints(ray[None, None], np.zeros(3), np.zeros(3), matrix, coefficients)[0].ravel()
    (image,) = load_images(
        write_single_frame(tmp_path, {"fl_x": 300, **lens}, image=make_spot_image((300, 400), center))
    )
    assert locate_spot(image) == pytest.approx([200 + 150, 150 - 90], abs=0.15)


@pytest.mark.parametrize("k1", [0.3, -1.5])
def test_undistortion_masks_pixels_outside_the_image_or_past_the_fold(tmp_path, k1):
    (image,) = load_images(write_single_frame(tmp_path, {"fl_x": 30, "k1": k1}))
    y, x = (np.indices((30, 40)) + 0.5 - np.reshape((15, 20), (2, 1, 1))) / 30
    factor, slope = 1 + k1 * (x**2 + y**2), 1 + 3 * k1 * (x**2 + y**2)
    expected = (np.abs(30 * x * factor) <= 20) & (np.abs(30 * y * factor) <= 15) & (slope > 0)
    assert not expected.all()
    assert (image.valid_mask != expected).mean() < 0.01


def test_reduced_jpeg_decoding_keeps_pixel_positions(tmp_path):
    spot = make_spot_image((1001, 1401), (1300, 900), 20)
    (image,) = load_images(
        write_single_frame(tmp_path, {"fl_x": 900}, image=spot, name="a.jpg", quality=95), 120 * 168
    )
    assert np.prod(image.size) <= 120 * 168
    assert locate_spot(image) == pytest.approx([1300 * image.size[1] / 1401, 900 * image.size[0] / 1001], abs=0.1)


def test_each_frame_keeps_its_own_size_and_is_never_enlarged(tmp_path):
    directory = rotate_frames(write_textured_capture(tmp_path), [1])
    edit_images(directory, lambda rgb: rgb[::4, ::4], [0])
    assert [image.size for image in load_images(directory)[:3]] == [(36, 48), (192, 144), (144, 192)]
    assert [image.size for image in load_images(directory, 72 * 96)[:3]] == [(36, 48), (96, 72), (72, 96)]


def write_masked_frame(directory, kind, hidden_color, lens):
    """Write a noise image whose central block has `hidden_color` and is masked in the way that `kind` names."""
    rgb, mask = (
        np.random.default_rng(0).integers(0, 200, (120, 160, 3), np.uint8),
        np.full((120, 160), 255, np.uint8),
    )
    rgb[40:70, 50:90], mask[40:70, 50:90] = hidden_color, 0
    name, stored = {
        "file": ("masks/a.png", mask),
        "binary": ("masks/a.png", mask // 255),
        "jpeg": ("masks/a.jpg", mask),
        "downscaled": ("masks_2/a.png", mask[::2, ::2]),
        "transparent": ("masks/a.png", np.dstack([np.full_like(rgb, 255), mask])),
        "dynamic": ("dynamic_mask_a.png", ~mask),
        "alpha": ("unused.png", mask),
    }[kind]
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(stored).save(directory / name)
    frame = {"mask_path": name.replace("_2", "")} if name.startswith("masks") else {}
    return write_single_frame(
        directory, lens, frame, Image.fromarray(np.dstack([rgb, mask]) if kind == "alpha" else rgb)
    )


@pytest.mark.parametrize("kind", ["file", "binary", "jpeg", "downscaled", "transparent", "dynamic", "alpha"])
@pytest.mark.parametrize(("max_pixels", "k1"), [(120 * 160, 0), (1500, 0), (5000, -0.1)])
def test_masked_pixels_do_not_affect_the_image(tmp_path, kind, max_pixels, k1):
    paths = [
        write_masked_frame(tmp_path / str(color), kind, color, {"fl_x": 150, "k1": k1}) for color in (MAGENTA, 0)
    ]
    (first,), (second,) = (load_images(path, max_pixels) for path in paths)
    np.testing.assert_array_equal(first.rgb, second.rgb)
    assert 30 * 40 <= (~first.valid_mask).mean() * 120 * 160 < 2 * 30 * 40
    enlarged = (core.load_views(core.open_capture(path).frames, (200, 200)).images for path in paths)
    np.testing.assert_array_equal(*enlarged)


@pytest.mark.parametrize("max_pixels", [600 * 800, 100 * 130, 1000])
def test_no_masked_color_leaks_from_a_jpeg(tmp_path, max_pixels):
    rgb = np.full((600, 800, 3), 128, np.uint8)
    rgb[203:405, 301:507] = MAGENTA
    Image.fromarray(rgb[..., 1] > 0).save(tmp_path / "mask.png")
    path = write_single_frame(
        tmp_path, {"fl_x": 700}, {"mask_path": "mask.png"}, Image.fromarray(rgb), "a.jpg", quality=95
    )
    assert np.abs(load_images(path, max_pixels)[0].rgb - 128.0).max() < 10


def make_border_mask(kind):
    y, x = np.indices(ROOM_SIZE) + 0.5 - np.reshape(ROOM_SIZE, (2, 1, 1)) / 2
    return {
        "letterbox": np.abs(y) > 55,
        "one bar": x > 80,
        "thin frame": (np.abs(y) > 70) | (np.abs(x) > 94),
        "fisheye": np.hypot(x, y) > 85,
        "pincushion": np.maximum(np.abs(y) / 72, np.abs(x) / 96) * (1.25 - 0.25 * (x**2 + y**2) / 120**2) > 1,
    }[kind]


@pytest.mark.parametrize("color", [0, (0, 255, 0)])
@pytest.mark.parametrize("kind", ["letterbox", "one bar", "thin frame", "fisheye", "pincushion"])
def test_shared_border_is_masked(tmp_path, kind, color):
    border_mask = make_border_mask(kind)
    directory = edit_images(
        write_textured_capture(tmp_path), lambda rgb: np.where(border_mask[..., None], np.uint8(color), rgb)
    )
    margin_mask = cv2.dilate(border_mask.astype(np.uint8), None, iterations=4) > 0
    for image in load_images(directory):
        assert not image.valid_mask[border_mask].any()
        assert image.valid_mask[~margin_mask].all()
        assert not (image.rgb[border_mask] == color).all(-1).any()
        assert not image.frame.read_masked_image((72, 96)).valid_mask[border_mask[::2, ::2]].any()


@pytest.mark.parametrize("kind", ["room", "sky", "horizon", "black background", "identical frames"])
def test_constant_scenery_is_not_a_border(tmp_path, kind):
    y, x = np.indices(ROOM_SIZE)
    random, directory = np.random.default_rng(0), write_textured_capture(tmp_path)
    first_rgb = np.array(Image.open(directory / "images/0000.png"))

    def change(rgb):
        shift = random.uniform(-8, 8)
        if kind == "sky":
            rgb[y < 40 + 10 * np.sin((x + shift) / 15)] = 255
        elif kind == "horizon":
            rgb[:40] = 255
        elif kind == "black background":
            rgb[np.hypot(x - 96 - shift, y - 72) > 62 + shift / 2] = 0
        return first_rgb if kind == "identical frames" else rgb

    assert all(image.valid_mask.all() for image in load_images(edit_images(directory, change)))


@pytest.mark.parametrize("kind", ["letterbox", "fisheye"])
def test_shared_border_is_masked_in_reduced_jpegs(tmp_path, kind):
    border_mask, directory = make_border_mask(kind), write_textured_capture(tmp_path)
    for path in directory.glob("images/*.png"):
        image = Image.fromarray(np.array(Image.open(path)) * ~border_mask[..., None])
        image.resize((384, 288), Image.Resampling.BICUBIC).save(path, "JPEG", quality=80)
    for image in load_images(directory, 144 * 192):
        assert not image.valid_mask[border_mask].any()
        assert image.valid_mask[~border_mask].mean() > 0.9
