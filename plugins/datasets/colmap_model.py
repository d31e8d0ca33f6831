"""Parses the cameras and image poses of a COLMAP model, in text or binary form.

pycolmap is not used: it has no wheel for some platforms, and its OpenMP runtime conflicts with torch's.
"""

import os
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from core.captures import validate_frame_count
from core.errors import UserError
from plugins.datasets.text import read_numbered_lines


class CameraModel(NamedTuple):
    """A camera model. Its parameters are the focal lengths, (cx, cy), and a prefix of OpenCV's coefficients."""

    model_id: int
    focal_count: int
    coefficient_count: int
    fisheye: bool = False

    @property
    def parameter_count(self) -> int:
        """The number of parameters that a camera of this model stores."""
        return self.focal_count + 2 + self.coefficient_count


CAMERA_MODELS = {
    "SIMPLE_PINHOLE": CameraModel(0, 1, 0),
    "PINHOLE": CameraModel(1, 2, 0),
    "SIMPLE_RADIAL": CameraModel(2, 1, 1),
    "RADIAL": CameraModel(3, 1, 2),
    "OPENCV": CameraModel(4, 2, 4),
    "OPENCV_FISHEYE": CameraModel(5, 2, 4, fisheye=True),
    "FULL_OPENCV": CameraModel(6, 2, 8),
    "SIMPLE_RADIAL_FISHEYE": CameraModel(8, 1, 1, fisheye=True),
    "RADIAL_FISHEYE": CameraModel(9, 1, 2, fisheye=True),
    "SIMPLE_FISHEYE": CameraModel(14, 1, 0, fisheye=True),
    "FISHEYE": CameraModel(15, 2, 0, fisheye=True),
}
MODEL_NAMES = {model.model_id: name for name, model in CAMERA_MODELS.items()} | {
    7: "FOV",
    10: "THIN_PRISM_FISHEYE",
    11: "RAD_TAN_THIN_PRISM_FISHEYE",
    12: "SIMPLE_DIVISION",
    13: "DIVISION",
    16: "EUCM",
    17: "EQUIRECTANGULAR",
}
# An image's line holds its ID, 7 pose values and a camera ID, and then its name.
FIELDS_BEFORE_NAME = 9
KEYPOINT_BYTES = 24
MAX_NAME_BYTES = 4096


class CameraRecord(NamedTuple):
    """One entry of `cameras`. `model_name` is a key of `CAMERA_MODELS`."""

    model_name: str
    width: int
    height: int
    parameters: tuple[float, ...]


class ImageRecord(NamedTuple):
    """One entry of `images`. `pose` is the world-to-camera (qw, qx, qy, qz, tx, ty, tz)."""

    name: str
    camera_id: int
    pose: tuple[float, ...]


def find_model_suffix(directory: Path) -> str | None:
    """Return the suffix of the model in `directory`, or None if it has none. Binary takes precedence."""
    for suffix in (".bin", ".txt"):
        if all((directory / f"{name}{suffix}").is_file() for name in ("cameras", "images")):
            return suffix
    return None


def count_registered_images(directory: Path) -> int:
    """Return the number of images that the model in `directory` gives a pose."""
    if find_model_suffix(directory) == ".txt":
        return sum(1 for _ in _parse_text_images(directory / "images.txt"))
    with (directory / "images.bin").open("rb") as file:
        return _read_count(file)


def read_model(directory: Path) -> tuple[dict[int, CameraRecord], list[ImageRecord]]:
    """Return the cameras by ID, and the images, of the model in `directory`."""
    if find_model_suffix(directory) == ".txt":
        cameras = dict(_parse_text_cameras(directory / "cameras.txt"))
        images = list(_parse_text_images(directory / "images.txt"))
        validate_frame_count(directory / "images.txt", len(images))
    else:
        cameras = dict(_parse_binary_cameras(directory / "cameras.bin"))
        images = list(_parse_binary_images(directory / "images.bin"))
    if not images:
        raise UserError(f"The COLMAP model {directory} has no registered image.")
    if image := next((image for image in images if image.camera_id not in cameras), None):
        raise UserError(f"The COLMAP model {directory} has no camera {image.camera_id}, which {image.name} uses.")
    return cameras, images


def write_text_model(directory: Path, cameras: Mapping[int, CameraRecord], images: Sequence[ImageRecord]) -> None:
    """Write `cameras` and `images` into `directory`, with every digit and no 3D points."""
    rows: dict[str, list[Sequence[Any]]] = {
        "cameras": [(camera_id, *camera[:3], *camera.parameters) for camera_id, camera in cameras.items()],
        "images": [
            row for i, image in enumerate(images, 1) for row in ((i, *image.pose, image.camera_id, image.name), ())
        ],
        "points3D": [],
    }
    for name, lines in rows.items():
        (directory / f"{name}.txt").write_text("".join(" ".join(map(str, line)) + "\n" for line in lines), "utf-8")


def _get_camera_model(path: Path, name: str) -> CameraModel:
    if name not in CAMERA_MODELS:
        raise UserError(f"{path}: the camera model {name} is not supported. Run `colmap image_undistorter` first.")
    return CAMERA_MODELS[name]


def _split_lines(path: Path, max_split: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Yield each data line's number and fields. A comma is a separator only if one follows the first field."""
    for number, line in read_numbered_lines(path):
        if not line.startswith("#"):
            separator = r"\s*,\s*" if re.match(r"[^\s,]+\s*,", line) else r"\s+"
            yield number, re.split(separator, line, maxsplit=max_split)


def _parse_number[Number: (int, float)](path: Path, line_number: int, text: str, kind: type[Number]) -> Number:
    try:
        return kind(text)
    except ValueError:
        expected = "an integer" if kind is int else "a number with a decimal point"
        raise UserError(f"{path}, line {line_number}: expected {expected}, got '{text[:40]}'.") from None


def _parse_text_cameras(path: Path) -> Iterator[tuple[int, CameraRecord]]:
    for number, fields in _split_lines(path):
        camera_id = _parse_number(path, number, fields[0], int)
        if len(fields) < 4 or len(fields) != 4 + _get_camera_model(path, fields[1]).parameter_count:
            raise UserError(f"{path}, line {number}: expected an ID, a model, a size and that model's parameters.")
        width, height = (_parse_number(path, number, field, int) for field in fields[2:4])
        parameters = tuple(_parse_number(path, number, field, float) for field in fields[4:])
        yield camera_id, CameraRecord(fields[1], width, height, parameters)


def _parse_text_images(path: Path) -> Iterator[ImageRecord]:
    """Lines are classified by content, because hand-written files omit the empty keypoint lines."""
    for number, fields in _split_lines(path, FIELDS_BEFORE_NAME):
        *values, last = fields
        is_numeric = re.fullmatch(r"[-+\d.eE,\s]+", last) is not None
        if len(values) == FIELDS_BEFORE_NAME and (last.isdecimal() or not is_numeric):
            pose = tuple(_parse_number(path, number, value, float) for value in values[1:8])
            yield ImageRecord(last, _parse_number(path, number, values[8], int), pose)
        elif not is_numeric or (len(values) < FIELDS_BEFORE_NAME and len(fields) % 3):
            raise UserError(f"{path}, line {number} is neither an image nor keypoints: {' '.join(fields)[:80]}")


def _unpack(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    try:
        return struct.unpack(layout, file.read(struct.calcsize(layout)))
    except struct.error:
        raise UserError(f"{file.name} is damaged or truncated.") from None


def _read_count(file: BinaryIO) -> int:
    (count,) = _unpack(file, "<Q")
    validate_frame_count(Path(file.name), count)
    return int(count)


def _parse_binary_cameras(path: Path) -> Iterator[tuple[int, CameraRecord]]:
    with path.open("rb") as file:
        for _ in range(_read_count(file)):
            camera_id, model_id, width, height = _unpack(file, "<IiQQ")
            name = MODEL_NAMES.get(model_id, f"with ID {model_id}")
            parameters = _unpack(file, f"<{_get_camera_model(path, name).parameter_count}d")
            yield camera_id, CameraRecord(name, width, height, parameters)


def _parse_binary_images(path: Path) -> Iterator[ImageRecord]:
    file_size = path.stat().st_size
    with path.open("rb") as file:
        for _ in range(_read_count(file)):
            _, *pose, camera_id = _unpack(file, "<I7dI")
            start = file.tell()
            name = file.read(MAX_NAME_BYTES).partition(b"\0")[0]
            file.seek(start + len(name) + 1)
            (keypoint_count,) = _unpack(file, "<Q")
            if (end := file.tell() + KEYPOINT_BYTES * keypoint_count) > file_size:
                raise UserError(f"{path} is damaged or truncated.")
            file.seek(end)
            yield ImageRecord(os.fsdecode(name), camera_id, tuple(pose))
