"""Recognizes, by their content, the outputs of version 0.1, which wrote no manifests."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PREVIEWED_ARRAYS = ("depth", "normal", "opacity", "confidence", "uncertainty")
OTHER_ARRAYS = ("point", "provenance")
# The files of `core audit` and `core ablate`, and the keys of the JSON file of each pair.
REPORT_KEYS = {
    ("audit.json", "report.html"): ("data", "split", "windows", "findings"),
    ("table.json", "table.md"): (
        "rows",
        "best",
        "steps",
        "seeds",
        "test_scenes",
        "uncertainty_leaves_denoiser_unchanged",
    ),
}
# For outputs with a fixed name, the strings that their encoder wrote near the start of the file.
SIGNATURES = {
    "flythrough.mp4": (b"x264 - core", b" subme=2 ", b" keyint_min=24 ", b" crf=15.0 "),
    "outputs/comparison.png": (b"tEXtSoftware\0Matplotlib",),
    "outputs/cameras.png": (b"tEXtSoftware\0Matplotlib",),
}
SIGNATURE_BYTE_COUNT = 2048


def find_unlisted_outputs(directory: Path) -> set[Path]:
    """Return the frames and reports under `directory` that version 0.1 wrote."""
    return {path for path in (*_iterate_frames(directory), *_iterate_report_files(directory)) if path.is_file()}


def is_unlisted_output(path: Path) -> bool:
    """Return True if `path` is a fly-through video or a default plot that version 0.1 wrote."""
    for pattern, signature in SIGNATURES.items():
        if path.match(pattern) and path.is_file():
            with path.open("rb") as file:
                start = file.read(SIGNATURE_BYTE_COUNT)
            return all(part in start for part in signature)
    return False


def _iterate_frames(directory: Path) -> Iterator[Path]:
    content = _read_json_object(directory / "render.json")
    if content.keys() != {"format_version", "frames"} or not isinstance(content["frames"], int):
        return
    yield directory / "render.json"
    for name in ("rgb", *PREVIEWED_ARRAYS, *OTHER_ARRAYS):
        for path in (directory / name).glob("*.png" if name == "rgb" else "*.npy"):
            if not (path.stem.isdecimal() and len(path.stem) >= 4 and int(path.stem) < content["frames"]):
                continue
            preview_path = directory / "preview" / name / f"{path.stem}.png"
            if name not in PREVIEWED_ARRAYS:
                yield path
            elif preview_path.exists():
                yield from (path, preview_path)


def _iterate_report_files(directory: Path) -> Iterator[Path]:
    for (json_name, page_name), keys in REPORT_KEYS.items():
        if _read_json_object(directory / json_name).keys() == {"format_version", *keys}:
            yield from (directory / json_name, directory / page_name)


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
