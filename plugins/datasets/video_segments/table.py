"""Parses the metadata CSV, including the variants that spreadsheets save."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from core.errors import UserError

REQUIRED_COLUMNS = ("video_name", "start_frame", "end_frame")
DELIMITERS = ",;\t"
# The number of lines searched for the header, which a title may precede.
MAX_HEADER_LINE = 20


class Segment(NamedTuple):
    """Frames `start` to `end` of a scene, both included. `row` counts data rows from 0."""

    row: int
    scene: str
    start: int
    end: int


def read_segments(path: Path) -> list[Segment]:
    """Read every row that is not blank."""
    # Prompts are not used, so decoding errors in them are harmless.
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        header_line, delimiter, names = _find_header(file, path)
        rows = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        segments: list[Segment] = []
        try:
            for cells in rows:
                if any(cell.strip() for cell in cells):
                    segments.append(
                        _parse_segment(len(segments), dict(zip(names, map(str.strip, cells), strict=False)))
                    )
        except (ValueError, csv.Error) as error:
            raise UserError(f"{path}, line {header_line + rows.line_num}: {error}.") from None
    if not segments:
        raise UserError(f"{path} has a header but no segments.")
    return segments


def _find_header(lines: Iterator[str], path: Path) -> tuple[int, str, list[str]]:
    """Consume lines up to the header, and return its number, its delimiter and its names."""
    for number, line in zip(range(1, MAX_HEADER_LINE + 1), lines, strict=False):
        for delimiter in DELIMITERS:
            names = ["_".join(name.replace('"', " ").lower().split()) for name in line.split(delimiter)]
            if all(names.count(name) == 1 for name in REQUIRED_COLUMNS):
                return number, delimiter, names
    raise UserError(
        f"{path} must be UTF-8 CSV with a header that names each of {', '.join(REQUIRED_COLUMNS)} once."
    )


def _parse_segment(row: int, cells: dict[str, str]) -> Segment:
    """Prefer the `video` paths: a spreadsheet rewrites the scene 007 as 7 and the frame 1200 as 1.200."""
    if missing_columns := [name for name in REQUIRED_COLUMNS if not cells.get(name)]:
        raise ValueError(f"{missing_columns[0]} is empty")
    scene = cells["video_name"].replace("\\", "/")
    path_indices: tuple[int | None, int | None] = (None, None)
    if video_paths := cells.get("video", "").replace("\\", "/"):
        first, last = (
            PurePosixPath(name.strip()) for name in (video_paths.partition("|")[0], video_paths.rpartition("|")[2])
        )
        if not (first.stem.isdecimal() and last.stem.isdecimal() and first.parent.name):
            raise ValueError(
                f"video must list paths such as scene/0000.png, joined by |, but has '{video_paths[:60]}'"
            )
        scene, path_indices = str(first.parent).removeprefix("frames/"), (int(first.stem), int(last.stem))
    start, end = (
        _parse_frame_index(name, cells[name], path_index)
        for name, path_index in zip(REQUIRED_COLUMNS[1:], path_indices, strict=True)
    )
    if end < start:
        raise ValueError(f"end_frame {end} is before start_frame {start}")
    return Segment(row, scene, start, end)


def _parse_frame_index(name: str, text: str, path_index: int | None) -> int:
    candidates = set()
    if integer_match := re.fullmatch(r"(\d+)([.,]0+)?", text):
        candidates.add(int(integer_match[1]))
    if grouped_match := re.fullmatch(r"([1-9]\d{0,2}([\s,.'\u2019])\d{3})((?!\2)[.,]0+)?", text):
        candidates.add(int(re.sub(r"\D", "", grouped_match[1])))
    # Scientific notation may have rounded the number, so it is accepted only if the paths confirm it.
    if path_index is not None and re.fullmatch(r"\d([.,]\d+)?E\+?0?\d", text, re.IGNORECASE):
        candidates.add(round(float(text.replace(",", "."))))
    if path_index is not None and candidates and path_index not in candidates:
        raise ValueError(f"{name} is {text}, but the video column has frame {path_index} there")
    if path_index is None and len(candidates) > 1:
        raise ValueError(
            f"{name} is {text}, which may be {min(candidates)} or {max(candidates)}. Write it in digits alone"
        )
    if not candidates:
        raise ValueError(f"{name} must be a frame number, but is '{text[:60]}'")
    return candidates.pop() if path_index is None else path_index
