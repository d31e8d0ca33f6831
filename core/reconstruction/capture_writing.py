"""Writes posed frames as a self-contained transforms.json capture, with a list of held-out frames."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from core.captures import Frame, FrameImage, iterate_frame_images
from core.captures.files import to_posix_path
from core.captures.transforms import CONVENTION, SPLIT_KEYS
from core.errors import UserError

# By default one frame in `FRAMES_PER_HELD_OUT` is held out, up to `MAX_DEFAULT_HELD_OUT`.
FRAMES_PER_HELD_OUT, MAX_DEFAULT_HELD_OUT = 12, 4
MAX_STEM_LENGTH = 64


def select_held_out_indices(frames: Sequence[Frame], count: int | None) -> list[int]:
    """Return the indices of `count` evenly spaced `frames`. The default is their declared split, or a few."""
    if count is None and any(frame.splits is not None for frame in frames):
        return [index for index, frame in enumerate(frames) if "train" not in (frame.splits or ())]
    if count is None:
        count = min(len(frames) // FRAMES_PER_HELD_OUT, MAX_DEFAULT_HELD_OUT)
    if count > len(frames) // 2:
        raise UserError(f"--held-out must be at most half of the {len(frames)} posed frames, got {count}.")
    return [(2 * index + 1) * len(frames) // (2 * count) for index in range(count)]


def write_undistorted_capture(
    directory: Path, frames: Sequence[Frame], held_out_indices: Sequence[int], max_pixels: int
) -> None:
    """Write `frames` into the new `directory` as pinhole images of at most `max_pixels`, encoded from pixels."""
    (directory / "images").mkdir(parents=True)
    images = iterate_frame_images(frames, max_pixels)
    entries = [_write_frame(directory, index, image) for index, image in enumerate(images)]
    document: dict[str, Any] = {"camera_model": "PINHOLE", "frames": entries}
    if held_out_names := [entries[index]["file_path"] for index in held_out_indices]:
        names = (entry["file_path"] for entry in entries)
        document[SPLIT_KEYS["train"]] = [name for name in names if name not in held_out_names]
        document[SPLIT_KEYS["test"]] = held_out_names
    (directory / "transforms.json").write_text(json.dumps(document, indent=1))


def _write_frame(directory: Path, index: int, image: FrameImage) -> dict[str, Any]:
    rgb, valid_mask, (height, width) = image.rgb, image.valid_mask, image.size
    (fx, skew, cx), (_, fy, cy), _ = image.intrinsics.tolist()
    if skew:
        # transforms.json has no skew, so the image is sheared. OpenCV puts pixel centers at integer coordinates.
        shear = np.array([[1, -skew / fy, skew / fy * (cy - 0.5)], [0, 1, 0]])
        rgb = cv2.warpAffine(rgb, shear, (width, height), borderMode=cv2.BORDER_REPLICATE)
        valid_mask = cv2.warpAffine(valid_mask.astype(np.uint8) * 255, shear, (width, height)) == 255
    original_stem = re.sub(r"[^A-Za-z0-9_-]", "_", to_posix_path(image.frame.name).stem)[:MAX_STEM_LENGTH]
    stem = f"images/{index:04d}_{original_stem}"
    entry = {"file_path": f"{stem}.jpg", "w": width, "h": height, "fl_x": fx, "fl_y": fy, "cx": cx, "cy": cy}
    entry["transform_matrix"] = CONVENTION.write(image.camera_to_world).tolist()
    Image.fromarray(rgb).save(directory / entry["file_path"], quality=97, subsampling=0)
    if not valid_mask.all():
        entry["mask_path"] = f"{stem}.mask.png"
        Image.fromarray(valid_mask).save(directory / entry["mask_path"])
    return entry
