"""Parse Hypersim's CSV tables, and list its known faults."""

import csv
import io
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from core.errors import UserError
from plugins.datasets.hypersim.layout import (
    CAMERA_NAME_PATTERN,
    CAMERA_TABLE,
    PARTITIONS,
    SCENE_NAME_PATTERN,
    SCENE_TABLE,
    SPLIT_TABLE,
)
from plugins.datasets.text import read_text

SPLIT_COLUMNS = ("scene_name", "camera_name", "frame_id", "included_in_public_release", "split_partition_name")
SCALE_COLUMN = "settings_units_info_meters_scale"
CAMERA_COLUMNS = (
    "scene_name",
    "settings_output_img_height",
    "settings_output_img_width",
    SCALE_COLUMN,
    *(f"M_cam_from_uv_{row}{column}" for row in range(3) for column in range(3)),
)

# From the data set's issue tracker, keyed by "SCENE" or "SCENE/CAMERA".
KNOWN_FAULTS = {
    **dict.fromkeys(("ai_003_001/cam_00", "ai_004_009/cam_01"), "no usable colour"),
    **dict.fromkeys(("ai_015_006", "ai_038_007", "ai_046_001", "ai_053_005"), "missing textures"),
    "ai_013_001": "a faulty render",
    "ai_053_001": "a wrong scale",
}


class SceneListing(NamedTuple):
    """A public scene's partition, and its public frame numbers by camera name. Both are sorted."""

    partition: str
    trajectories: dict[str, list[int]]


class CameraParameters(NamedTuple):
    """A scene's row of `CAMERA_TABLE`. `uv_to_ray` is the row-major 3x3 matrix from (u, v, 1) to a camera ray."""

    height: int
    width: int
    meters_per_unit: float
    uv_to_ray: tuple[float, ...]


def get_known_fault(scene: str, camera: str) -> str | None:
    """Return the description of a trajectory's known fault, or None."""
    return KNOWN_FAULTS.get(scene) or KNOWN_FAULTS.get(f"{scene}/{camera}")


def read_scene_listings(root: Path) -> dict[str, SceneListing]:
    """Return the public scenes of the official split in `root`, sorted by name."""

    def parse_row(
        scene: str, camera: str, number: str, is_public: str, partition: str
    ) -> tuple[str, str, str, int] | None:
        if is_public.lower() == "false":
            return None
        has_valid_names = SCENE_NAME_PATTERN.fullmatch(scene) and CAMERA_NAME_PATTERN.fullmatch(camera)
        if not (has_valid_names and is_public.lower() == "true" and partition in PARTITIONS):
            raise ValueError(f"expected a scene, a camera, True or False, and one of {', '.join(PARTITIONS)}")
        return scene, partition, camera, int(number)

    rows = _read_official_table(root / SPLIT_TABLE, SPLIT_COLUMNS, parse_row)
    listings: dict[str, SceneListing] = {}
    for scene, partition, camera, number in sorted(set(filter(None, rows))):
        if scene not in listings:
            listings[scene] = SceneListing(partition, defaultdict(list))
        if listings[scene].partition != partition:
            raise UserError(f"{root / SPLIT_TABLE} assigns {scene} to two partitions.")
        listings[scene].trajectories[camera].append(number)
    return listings


def read_camera_parameters(root: Path) -> dict[str, CameraParameters]:
    """Return the rows of `CAMERA_TABLE` in `root`, by scene name."""

    def parse_row(scene: str, *cells: str) -> tuple[str, CameraParameters]:
        height, width, meters_per_unit, *uv_to_ray = map(float, cells)
        if not 0 < meters_per_unit < math.inf:
            raise ValueError(f"{SCALE_COLUMN} must be positive and finite, got {meters_per_unit}")
        return scene, CameraParameters(round(height), round(width), meters_per_unit, tuple(uv_to_ray))

    return dict(_read_official_table(root / CAMERA_TABLE, CAMERA_COLUMNS, parse_row))


def read_scene_scale(scene_directory: Path) -> float | None:
    """Return the meters per asset unit in a scene's `SCENE_TABLE`, or None if the table or the row is missing."""
    if not (scene_directory / SCENE_TABLE).is_file():
        return None
    scales = _read_table(
        scene_directory / SCENE_TABLE,
        ("parameter_name", "parameter_value"),
        lambda name, value: float(value) if name == "meters_per_asset_unit" else None,
    )
    return next((scale for scale in scales if scale is not None), None)


def _read_official_table[Row](path: Path, columns: Sequence[str], parse_row: Callable[..., Row]) -> list[Row]:
    if not path.is_file():
        raise UserError(
            f"{path} is missing. Hypersim's split and intrinsics are in its two official tables. "
            f"Download them with `core data download hypersim {path.parent} --tables-only`."
        )
    return _read_table(path, columns, parse_row)


def _read_table[Row](path: Path, columns: Sequence[str], parse_row: Callable[..., Row]) -> list[Row]:
    """Call `parse_row` with the cells in `columns` of each non-empty row."""
    reader = csv.reader(io.StringIO(read_text(path)), skipinitialspace=True)
    rows = (row for row in reader if any(map(str.strip, row)))
    try:
        header = [cell.strip() for cell in next(rows, [])]
        if missing := [column for column in columns if column not in header]:
            raise ValueError(f"the comma-separated header has no column {missing[0]}")
        column_indices, parsed_rows = [header.index(column) for column in columns], []
        for row in rows:
            if len(row) <= max(column_indices):
                raise ValueError(f"expected at least {max(column_indices) + 1} cells, got {len(row)}")
            parsed_rows.append(parse_row(*(row[index].strip() for index in column_indices)))
    except (ValueError, OverflowError, csv.Error) as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}.") from None
    return parsed_rows
