"""Read pixelSplat's evaluation index, which fixes each test clip's context and target frames."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from core.errors import UserError
from plugins.datasets.text import read_text

INDEX_PATTERN = "evaluation_index*.json"
MAX_ENTRY_LENGTH = 1024


class IndexEntry(NamedTuple):
    """Zero-based frame indices in a clip. A target may also be a context frame."""

    context: list[int]
    target: list[int]


def read_index(path: Path) -> dict[str, IndexEntry | None]:
    """Return the entries by clip key, with None for a clip that the protocol excludes."""
    document = read_json_object(path)
    for key, entry in document.items():
        is_valid = isinstance(entry, dict) and all(_are_frame_indices(entry.get(f)) for f in IndexEntry._fields)
        if not (entry is None or is_valid):
            raise UserError(
                f"{path}: the entry for {key} must be null, or have 'context' and 'target', "
                f"each a list of 1 to {MAX_ENTRY_LENGTH} non-negative frame indices."
            )
    return {key: entry and IndexEntry(entry["context"], entry["target"]) for key, entry in document.items()}


def find_index(root: Path, keys: Collection[str]) -> Path:
    """Return the only index file in `root` that lists any of the clip `keys`."""
    paths = [path for path in sorted(root.glob(INDEX_PATTERN)) if read_json_object(path).keys() & keys]
    if len(paths) != 1:
        raise UserError(
            f"Expected one {INDEX_PATTERN} in {root} that lists the test clips, found {len(paths)}. "
            "Copy pixelSplat's there, or name one with --set data.options.index=FILE."
        )
    return paths[0]


def read_json_object(path: Path) -> dict[str, Any]:
    """Read a JSON file whose top level is an object keyed by clip."""
    try:
        document = json.loads(read_text(path))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise UserError(f"{path} must be a JSON object keyed by clip, got {type(document).__name__}.")
    return document


def _are_frame_indices(values: Any) -> bool:
    has_valid_length = isinstance(values, list) and 1 <= len(values) <= MAX_ENTRY_LENGTH
    return has_valid_length and all(type(value) is int and value >= 0 for value in values)
