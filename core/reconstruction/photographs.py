"""Decodes photographs into upright sRGB images without metadata, and reads their focal lengths."""

import math
from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import attrs
import pillow_heif
from PIL import Image, ImageCms, ImageOps
from PIL.ExifTags import IFD, Base

from core.captures import ExcludedFrame, find_image_directory, get_natural_sort_key, open_image, to_rgb
from core.captures.files import IMAGE_SUFFIXES
from core.captures.loading import create_thread_pool, limit_image_size
from core.errors import UserError
from core.progress import progress_bar

PHOTOGRAPH_SUFFIXES = (*IMAGE_SUFFIXES, ".heic", ".heif")
UNREADABLE = "unreadable"
# The diagonal of a 36x24 mm frame, to which a 35 mm equivalent focal length refers.
FULL_FRAME_DIAGONAL = math.hypot(36, 24)
MILLIMETERS_BY_RESOLUTION_UNIT = {2: 25.4, 3: 10.0, 4: 1.0}
# A focal length outside this range, in image diagonals, is a placeholder or an error.
MIN_RELATIVE_FOCAL_LENGTH, MAX_RELATIVE_FOCAL_LENGTH = 0.15, 30
CAMERA_TAGS = (Base.Make, Base.Model, Base.LensModel, Base.FocalLength, Base.DigitalZoomRatio)


@attrs.frozen
class UnposedImage:
    """An upright PNG file at `path`, made from the input called `name`. `size` is (height, width) in pixels.

    `focal_length` is a prior in pixels. Images with equal `camera_key`, `size` and `focal_length` share intrinsics.
    """

    name: str
    path: Path
    size: tuple[int, int]
    focal_length: float | None = None
    camera_key: str = ""


def list_photographs(directory: Path) -> list[Path]:
    """Return the visible image files in `directory`, or else in its `images` subdirectory, in natural order."""
    for parent in filter(None, (directory, find_image_directory(directory))):
        paths = [path for path in parent.iterdir() if path.suffix.lower() in PHOTOGRAPH_SUFFIXES]
        if paths := [path for path in paths if path.is_file() and not path.name.startswith(".")]:
            return sorted(paths, key=lambda path: (get_natural_sort_key(path.name), path.name))
    return []


def prepare_photographs(
    paths: Sequence[Path], output_directory: Path, max_pixels: int
) -> tuple[list[UnposedImage], list[ExcludedFrame]]:
    """Write `paths` into `output_directory` with at most `max_pixels` each. Also return the unreadable files."""
    pillow_heif.register_heif_opener()

    def prepare(index: int) -> UnposedImage | ExcludedFrame:
        name, output_path = paths[index].name, output_directory / f"{index:06d}.png"
        try:
            image, tags = _decode_photograph(paths[index], max_pixels)
        # libheif reports a damaged bitstream as EOFError or RuntimeError.
        except (UserError, EOFError, RuntimeError):
            return ExcludedFrame(name, UNREADABLE)
        image.save(output_path, compress_level=1)
        relative_focal_length = compute_relative_focal_length(tags)
        focal_length = relative_focal_length and relative_focal_length * math.hypot(*image.size)
        camera_key = repr([tags.get(tag) for tag in CAMERA_TAGS])
        return UnposedImage(name, output_path, (image.height, image.width), focal_length, camera_key)

    results = []
    with create_thread_pool() as pool, progress_bar("Decoding photographs", len(paths)) as bar:
        for result in pool.map(prepare, range(len(paths))):
            results.append(result)
            bar.advance()
    images = [result for result in results if isinstance(result, UnposedImage)]
    return images, [result for result in results if isinstance(result, ExcludedFrame)]


def compute_relative_focal_length(tags: dict[int, Any]) -> float | None:
    """Return the focal length in image diagonals from the EXIF `tags`, or None if they do not determine it."""
    try:
        if tags.get(Base.FocalLengthIn35mmFilm):
            ratio = float(tags[Base.FocalLengthIn35mmFilm]) / FULL_FRAME_DIAGONAL
        else:
            unit = MILLIMETERS_BY_RESOLUTION_UNIT[tags.get(Base.FocalPlaneResolutionUnit, 2)]
            pixels = float(tags[Base.FocalLength]) * float(tags[Base.FocalPlaneXResolution]) / unit
            ratio = pixels / math.hypot(tags[Base.ExifImageWidth], tags[Base.ExifImageHeight])
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return None
    return ratio if MIN_RELATIVE_FOCAL_LENGTH <= ratio <= MAX_RELATIVE_FOCAL_LENGTH else None


def _decode_photograph(path: Path, max_pixels: int) -> tuple[Image.Image, dict[int, Any]]:
    """Return the upright, reduced image at `path` as RGB or RGBA without metadata, and its EXIF tags."""
    with open_image(path) as stored:
        exif, profile = stored.getexif(), stored.info.get("icc_profile")
        tags = {**exif, **exif.get_ifd(IFD.Exif)}
        upright = ImageOps.exif_transpose(stored)
    image = upright.convert("RGBA") if upright.has_transparency_data else to_rgb(upright)
    image = image.resize(limit_image_size(image.height, image.width, max_pixels)[::-1], Image.Resampling.BICUBIC)
    if profile:
        # A damaged profile, or one for another color model, leaves the values as they are.
        with suppress(ImageCms.PyCMSError):
            ImageCms.profileToProfile(image, BytesIO(profile), ImageCms.createProfile("sRGB"), inPlace=True)
    image.info.clear()
    return image, tags
