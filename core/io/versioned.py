"""JSON files that state their format version."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from core.errors import UserError
from core.io.atomic import write_atomically

FORMAT_VERSION = 1


def read_versioned_json(path: Path) -> dict[str, Any]:
    """Return the object that `write_versioned_json` wrote to `path`, after checking its format version."""
    try:
        content = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged: {error}.") from None
    require_supported_version(content.get("format_version"), path)
    return content


def write_versioned_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write `content` and the format version atomically to `path`."""
    write_atomically(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1).encode())


def require_supported_version(version: Any, path: Path) -> None:
    """Raise `UserError` unless `version`, which was read from `path`, is the supported format version."""
    if version != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads version {FORMAT_VERSION}. "
            "Upgrade scene-state."
        )
