"""Parses transforms.json in its nerfstudio, instant-ngp and Blender forms, and nerfstudio camera paths."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import attrs
import numpy as np
import pyjson5

from core.captures.capture import (
    INVALID_POSE,
    LOST_POSE,
    Capture,
    ExcludedFrame,
    require_mostly_valid_poses,
    validate_frame_count,
)
from core.captures.conventions import Convention, are_poses, to_homogeneous
from core.captures.files import find_file, to_posix_path
from core.captures.frame import Frame
from core.captures.images import read_image_size
from core.captures.transforms_lens import parse_lens, parse_number
from core.errors import UserError

MAX_FILE_BYTES = 256 * 2**20
CONVENTION = Convention("OpenGL")
# Blender's `file_path` has no suffix.
IMPLIED_SUFFIXES = ("", ".png", ".jpg", ".jpeg")
SPLIT_KEYS = {"train": "train_filenames", "validation": "val_filenames", "test": "test_filenames"}
DEPTH_KEYS = ("depth_file_path", "depth_path")
DEFAULT_DEPTH_SCALE = 0.001


class InvalidPoseError(ValueError):
    """A matrix is not a rigid transform. `cause` is that of `ExcludedFrame`."""

    def __init__(self, message: str, cause: str = INVALID_POSE) -> None:
        super().__init__(message)
        self.cause = cause


def read_capture(path: Path) -> Capture:
    """Read the frames of the transforms.json at `path` that have an image and a valid pose, in file order."""
    shared, entries = read_document(path)
    splits = _parse_splits(path, shared, entries)
    frames, absent, excluded = [], [], []
    for number, entry in enumerate(entries):
        if not isinstance(name := entry.get("file_path"), str):
            raise UserError(f"Frame {number} of {path} has no file_path.")
        if (image := _find_image(path, name)) is None:
            absent.append(name)
            continue
        with _name_frame_in_errors(path, number):
            try:
                frame = _parse_camera(path, number, shared, entry)
            except InvalidPoseError as error:
                excluded.append(ExcludedFrame(name, error.cause, str(error).rstrip("."), number))
                continue
            files = _parse_files(path, shared, entry, image[0])
        frames.append(attrs.evolve(frame, splits=splits[number], **files))
    capture = Capture(path, tuple(frames), tuple(absent), convention=CONVENTION, excluded=tuple(excluded))
    return require_mostly_valid_poses(capture)


def read_cameras(path: str | Path) -> list[Frame]:
    """Read every camera of a transforms.json or a nerfstudio camera path, in file order.

    Images need not exist, unless the file omits `w` and `h` as Blender's do.
    """
    shared, entries = read_document(Path(path))
    frames = []
    for number, entry in enumerate(entries):
        with _name_frame_in_errors(Path(path), number):
            frames.append(_parse_camera(Path(path), number, shared, entry))
    return frames


def read_document(path: Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the top-level fields and the frame entries of the JSON file at `path`."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB.")
    content = path.read_bytes()
    try:
        # instant-ngp allows comments.
        document = pyjson5.decode(content.decode(json.detect_encoding(content)))
    except (pyjson5.Json5Exception, UnicodeError) as error:
        raise UserError(f"{path} is not valid JSON: {getattr(error, 'message', error)}.") from None
    entries = document.get("frames", document.get("camera_path")) if isinstance(document, dict) else None
    if not (isinstance(entries, list) and entries and all(isinstance(entry, dict) for entry in entries)):
        raise UserError(f"{path} needs a list called 'frames', each with a transform_matrix.")
    validate_frame_count(path, len(entries))
    return (document, entries) if "frames" in document else _convert_camera_path(path, document)


def _convert_camera_path(path: Path, document: dict[str, Any]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Express a nerfstudio camera path as transforms.json. Its `fov` is vertical, in degrees."""
    if str(camera_type := document.get("camera_type", "perspective")).lower() != "perspective":
        raise UserError(f"{path} has camera_type {camera_type!r}, and only 'perspective' can be rendered.")
    if not (document.get("render_width") and document.get("render_height")):
        raise UserError(f"The camera path {path} needs render_width and render_height, in pixels.")
    entries = [
        {"transform_matrix": c.get("camera_to_world"), "y_fov": c.get("fov")} for c in document["camera_path"]
    ]
    return {"w": document["render_width"], "h": document["render_height"]}, entries


@contextmanager
def _name_frame_in_errors(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UserError(f"Frame {number} of {path}: {error}") from None


def _find_image(path: Path, name: str) -> tuple[Path, int] | None:
    return next(filter(None, (find_file(path.parent, name + suffix) for suffix in IMPLIED_SUFFIXES)), None)


def _parse_camera(path: Path, number: int, shared: Mapping[str, Any], entry: Mapping[str, Any]) -> Frame:
    name = str(entry.get("file_path", number))

    def get_image_size() -> tuple[int, int]:
        if (image := _find_image(path, name)) is None:
            raise ValueError("the image size is missing, and no image supplies it. Give w and h, in pixels.")
        height, width = read_image_size(image[0])
        return height * image[1], width * image[1]

    pose = _parse_pose(entry.get("transform_matrix"))
    return Frame(number, name, pose, parse_lens(shared, entry, get_image_size))


def _parse_files(path: Path, shared: Mapping[str, Any], entry: Mapping[str, Any], image: Path) -> dict[str, Any]:
    """Return the fields of a `Frame` that describe its files."""

    def resolve(name: Any, kind: str) -> Path | None:
        if not name:
            return None
        # A missing file keeps its declared path, so that decoding reports it.
        match = find_file(path.parent, str(name), kind)
        return match[0] if match else path.parent / to_posix_path(str(name))

    dynamic_mask = image.with_name(f"dynamic_mask_{image.stem}.png")
    shared_scale = parse_number(shared, "integer_depth_scale", DEFAULT_DEPTH_SCALE)
    return {
        "image": image,
        "depth": resolve(next(filter(None, map(entry.get, DEPTH_KEYS)), None), "depths"),
        "depth_scale": parse_number(entry, "integer_depth_scale", shared_scale),
        "mask": resolve(entry.get("mask_path") or shared.get("mask_path"), "masks"),
        "dynamic_mask": dynamic_mask if dynamic_mask.is_file() else None,
    }


def _parse_pose(stored: Any) -> np.ndarray:
    if stored is None:
        raise InvalidPoseError("transform_matrix is missing.", LOST_POSE)
    try:
        matrix = np.array(stored, np.float64).reshape(-1, 4)
    except (TypeError, ValueError, OverflowError):
        matrix = np.empty((0, 4))
    if len(matrix) not in (3, 4) or np.shape(stored) == (4, 3):
        raise InvalidPoseError("transform_matrix must be 4x4 or 3x4 numbers.")
    if not np.isfinite(matrix).all():
        raise InvalidPoseError("transform_matrix is not finite.", LOST_POSE)
    if not matrix[:3, :3].any():
        raise InvalidPoseError("transform_matrix is zero.", LOST_POSE)
    if len(matrix) == 4 and not np.allclose(matrix[3], (0, 0, 0, 1), atol=1e-4):
        raise InvalidPoseError(
            f"the last row of transform_matrix is {matrix[3].tolist()}, not [0, 0, 0, 1]. Is it transposed?"
        )
    if not are_poses(matrix):
        raise InvalidPoseError("the 3x3 block of transform_matrix is not a rotation. Is it scaled or mirrored?")
    return CONVENTION.read(to_homogeneous(matrix[:3]))


def _parse_splits(
    path: Path, shared: Mapping[str, Any], entries: list[dict[str, Any]]
) -> list[frozenset[str] | None]:
    """Return `Frame.splits` for each of `entries`, from nerfstudio's file lists."""
    names = [to_posix_path(str(entry.get("file_path"))) for entry in entries]
    lists: dict[str, set[PurePosixPath]] = {}
    for split, key in SPLIT_KEYS.items():
        if (listed := shared.get(key)) is None:
            continue
        if not (isinstance(listed, list) and all(isinstance(name, str) for name in listed)):
            raise UserError(f"{key} in {path} must be a list of file_path values.")
        lists[split] = set(map(to_posix_path, listed))
        if unknown := lists[split].difference(names):
            raise UserError(f"{key} in {path} lists {min(unknown)}, which is not the file_path of any frame.")
    if not any(lists.values()):
        return [None] * len(entries)
    training_names = lists.pop("train", None) or set(names).difference(*lists.values())
    # A frame that is trained on is not held out, whichever other list names it.
    return [
        frozenset(["train"] if name in training_names else [split for split in lists if name in lists[split]])
        for name in names
    ]
