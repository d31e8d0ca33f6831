"""Atomic writes of internal files, such as checkpoints and caches. `outputs` handles paths that a user chose."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_write_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{os.getpid()}.partial.{path.name}")
    try:
        yield temporary_path
        sync_file(temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        # The error of a failed write has no file name, or has the temporary one.
        if error.errno and error.filename in (None, str(temporary_path)):
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path`, which holds either its previous content or all of `content` at every moment."""
    with atomic_write_path(path) as temporary_path:
        temporary_path.write_bytes(content)


def sync_file(path: Path) -> None:
    """Flush `path` to the storage device, which also raises write errors that the file system deferred."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files that killed processes left in `directory`, which the caller must have locked."""
    for path in directory.glob(".[0-9]*.partial.*"):
        path.unlink()
