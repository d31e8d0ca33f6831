"""Manifests, which record the checksums of output files so that a later command may replace them.

The manifest of a file output `NAME` is `.NAME.scene-state`. That of a directory output is `.scene-state` inside it.
Both hold a JSON list of [relative path, checksum] pairs.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import xxhash

MANIFEST_SUFFIX = ".scene-state"

type Checksums = set[tuple[Path, str]]


def compute_file_checksum(path: Path) -> str:
    """Return the XXH3-128 checksum of the file `path` in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def get_file_manifest_path(path: Path) -> Path:
    """Return the path of the manifest of the file output `path`."""
    return path.with_name(f".{path.name}{MANIFEST_SUFFIX}")


def read_manifest(manifest_path: Path) -> Checksums:
    """Return the (path, checksum) pairs in `manifest_path`. A missing or unreadable manifest has none."""
    try:
        return {
            (manifest_path.parent / name, checksum) for name, checksum in json.loads(manifest_path.read_bytes())
        }
    except (OSError, ValueError, TypeError):
        return set()


def format_manifest(checksums: Iterable[tuple[Path, str]], directory: Path) -> bytes:
    """Return the content of a manifest in `directory` that lists `checksums`."""
    entries = sorted((path.relative_to(directory).as_posix(), checksum) for path, checksum in checksums)
    return json.dumps(entries).encode()
