"""Decodes a frame's image, mask and depth files at a requested size."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image

from core.captures.lens import Lens
from core.captures.masks import MaskedImage
from core.errors import UserError

# For each EXIF orientation that swaps width and height: the transposition that applies it, and its inverse.
EXIF_TRANSPOSITIONS = {
    5: (Image.Transpose.TRANSPOSE, Image.Transpose.TRANSPOSE),
    6: (Image.Transpose.ROTATE_270, Image.Transpose.ROTATE_90),
    7: (Image.Transpose.TRANSVERSE, Image.Transpose.TRANSVERSE),
    8: (Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_270),
}
JPEG_FORMATS = ("JPEG", "MPO")
# JPEG's chroma subsampling moves color up to this many decoded pixels across the edge of a mask.
JPEG_MASK_MARGIN = 2
MIN_VALID_ALPHA = 128


@contextmanager
def open_image(path: Path | str, content: BinaryIO | None = None) -> Iterator[Image.Image]:
    """Open the file `path`, or its encoded `content`, and convert decoding errors in the block to `UserError`."""
    try:
        with Image.open(content or path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the image {path}: {error}.") from None


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the height and width of the image at `path` without decoding it."""
    with open_image(path) as image:
        return image.height, image.width


def to_rgb(image: Image.Image) -> Image.Image:
    """Convert `image` of any mode to 8-bit RGB, composited over white."""
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grayscale to white.
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def fit_lens_to_image(image: Image.Image, lens: Lens, path: Path) -> Image.Image:
    """Return `image` in the orientation that `lens` describes, or refuse it if their aspect ratios differ."""
    transpositions = _get_exif_transpositions(image, lens, path)
    return image.transpose(transpositions[0]) if transpositions else image


def _get_exif_transpositions(
    image: Image.Image, lens: Lens, path: Path
) -> tuple[Image.Transpose, Image.Transpose] | None:
    """A lens describes the stored pixels, unless only the EXIF-rotated image has its aspect ratio."""
    tolerance = max(lens.width + lens.height, image.width + image.height)
    if abs(image.width * lens.height - image.height * lens.width) <= tolerance:
        return None
    transpositions = EXIF_TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if transpositions and abs(image.height * lens.height - image.width * lens.width) <= tolerance:
        return transpositions
    raise UserError(
        f"{path} is {image.width}x{image.height} but its camera is for {lens.width}x{lens.height}, a different "
        "aspect ratio. If the image was cropped or rotated, correct the size, cx and cy."
    )


def read_mask(path: Path, lens: Lens) -> np.ndarray:
    """Return where the mask file at `path` is neither black nor transparent, at the file's own resolution."""
    with open_image(path) as stored:
        is_lossy, image = stored.format in JPEG_FORMATS, fit_lens_to_image(stored, lens, path)
        values = np.asarray(image if image.mode.startswith(("I", "F")) else image.convert("L"))
        # Compression noise and feathered edges are near black but not 0. Label images hold only small integers.
        maximum = 255 if is_lossy else values.max()
        nonzero_mask = values > (maximum // 2 if maximum >= 128 else 0)
        return np.asarray(
            nonzero_mask & ~_find_transparent_pixels(image) if image.has_transparency_data else nonzero_mask
        )


def _find_transparent_pixels(image: Image.Image) -> np.ndarray:
    return np.asarray(image.convert("RGBA").getchannel("A")) < MIN_VALID_ALPHA


def resize_invalid_mask(invalid_mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize `invalid_mask` to `size`, marking every pixel to which a marked pixel contributes."""
    image = Image.fromarray(invalid_mask.astype(np.uint8) * 255)
    return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR)) > 0


def read_stored_image(path: Path, lens: Lens, size: tuple[int, int], valid_mask: np.ndarray | None) -> MaskedImage:
    """Decode the image at `path` at `size` (height, width), without undistorting it.

    Pixels that are transparent, or false in `valid_mask` (of any resolution), are erased before resizing.
    """
    with open_image(path) as image:
        transpositions = _get_exif_transpositions(image, lens, path)
        stored_size = (size[1], size[0]) if transpositions else size
        # A JPEG is decoded at 1/2, 1/4 or 1/8 scale. `box` excludes the fraction of a pixel that rounding adds.
        _, box = image.draft(None, stored_size[::-1]) or (None, None)
        invalid_mask = _find_transparent_pixels(image) if image.has_transparency_data else None
        if valid_mask is not None:
            masked = (
                np.asarray(Image.fromarray(~valid_mask).transpose(transpositions[1]))
                if transpositions
                else ~valid_mask
            )
            masked = resize_invalid_mask(masked, (image.height, image.width))
            if image.format in JPEG_FORMATS:
                masked = cv2.dilate(masked.astype(np.uint8), None, iterations=JPEG_MASK_MARGIN) > 0
            invalid_mask = masked if invalid_mask is None else invalid_mask | masked
        rgb = to_rgb(image)
    if invalid_mask is None:
        mask = Image.new("1", stored_size[::-1])
    else:
        rgb.paste(0, mask=Image.fromarray(invalid_mask))
        mask = Image.fromarray(resize_invalid_mask(invalid_mask, stored_size))
    rgb = rgb.resize(stored_size[::-1], Image.Resampling.BILINEAR, box)
    if transpositions:
        rgb, mask = rgb.transpose(transpositions[0]), mask.transpose(transpositions[0])
    return MaskedImage(np.asarray(rgb, np.float32) / 255, ~np.asarray(mask))


def read_map(path: Path, lens: Lens, size: tuple[int, int]) -> np.ndarray:
    """Return the single channel of an image or .npy file, undistorted and resized by nearest neighbor."""
    if path.suffix.lower() == ".npy":
        try:
            image = Image.fromarray(np.load(path).squeeze().astype(np.float32))
        except (OSError, ValueError, TypeError, EOFError) as error:
            raise UserError(f"Cannot read the array {path}: {error}.") from None
        return _resample_map(image, lens, size, path)
    with open_image(path) as stored:
        return _resample_map(stored, lens, size, path)


def _resample_map(image: Image.Image, lens: Lens, size: tuple[int, int], path: Path) -> np.ndarray:
    resized = fit_lens_to_image(image, lens, path).convert("F").resize(size[::-1], Image.Resampling.NEAREST)
    return lens.undistort(np.array(resized), nearest=True)
