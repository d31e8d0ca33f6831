"""Resolves the name or path of a run, and creates the directories of runs and results."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from core.errors import UserError
from core.io.atomic import remove_temporary_files
from core.io.locking import hold_lock
from core.registry.lookup import Registry

OUTPUTS = Path("outputs")
MANIFEST_NAME = "run.json"
CONFIG_NAME = "config.yaml"
SPLITS_NAME = "splits.json"
LOCK_NAME = ".lock"
# A run's first file is its manifest under this name, and the rename to `MANIFEST_NAME` completes the run.
PENDING_MANIFEST_NAME = ".pending.run.json"


def find_bundled_run(reference: str | Path, registry: Registry | None = None) -> Path | None:
    """Return the directory of the bundled run named `reference`, unless `reference` is the path of a local run."""
    if (Path(reference) / MANIFEST_NAME).is_file() or len(Path(reference).parts) != 1:
        return None
    return (registry or Registry()).find_bundled_run(Path(reference).name)


def resolve_run_reference(reference: str | Path, registry: Registry | None = None) -> str:
    """Return the name of a bundled run unchanged, and any other `reference` as an absolute path."""
    return str(reference if find_bundled_run(reference, registry) else Path(reference).expanduser().resolve())


def get_bundled_output_directory(name: str) -> Path:
    """Return the directory for the results of the bundled run `name`, whose own directory is read-only."""
    return OUTPUTS / "bundled" / name


def require_unused_directory(directory: Path) -> None:
    """Raise `UserError` if `directory` holds anything but the files of an interrupted `create_run_directory`."""
    if (directory / MANIFEST_NAME).exists():
        raise UserError(
            f"{directory} holds a run, and a new run never overwrites one. "
            f"Choose another --out, or continue it with `core train --resume {directory}`."
        )
    names = {path.name for path in directory.iterdir()} if directory.exists() else set()
    own_names = {PENDING_MANIFEST_NAME, CONFIG_NAME, SPLITS_NAME} if PENDING_MANIFEST_NAME in names else set()
    if any(".partial." not in name for name in names - own_names - {LOCK_NAME}):
        raise UserError(f"{directory} is not empty, and a run never overwrites a file. Choose another --out.")


def create_run_directory(directory: Path, write_files: Callable[[Path], None]) -> None:
    """Create a run in the new or empty `directory`, completely or not at all.

    `write_files` writes `PENDING_MANIFEST_NAME`, and then the other files, into the directory that it is given.
    """
    # An existing directory may be a mount point or a working directory, so it is filled in place.
    is_staged = not directory.exists()
    destination = directory.resolve()
    staging_directory = (
        destination.with_name(f".{os.getpid()}.partial.{destination.name}") if is_staged else directory
    )
    staging_directory.mkdir(parents=True, exist_ok=True)
    try:
        with hold_lock(staging_directory / LOCK_NAME, f"Another process is training {directory}."):
            require_unused_directory(directory)
            remove_temporary_files(staging_directory)
            (staging_directory / SPLITS_NAME).unlink(missing_ok=True)
            write_files(staging_directory)
            (staging_directory / PENDING_MANIFEST_NAME).rename(staging_directory / MANIFEST_NAME)
        if is_staged:
            staging_directory.rename(destination)
    except OSError as error:
        # The rename fails if another process has created the run in the meantime.
        require_unused_directory(directory)
        raise UserError(f"Cannot create the run {directory}: {error.strerror or error}.") from None
    finally:
        if is_staged:
            shutil.rmtree(staging_directory, ignore_errors=True)


def create_default_run_directory(name: str, write_files: Callable[[Path], None]) -> Path:
    """Create a run in the first of `outputs/name`, `outputs/name_2` and so on that is free, and return its path."""
    for number in count(1):
        directory = OUTPUTS / (name if number == 1 else f"{name}_{number}")
        if os.path.lexists(directory):
            continue
        try:
            create_run_directory(directory, write_files)
        except UserError:
            if not directory.exists():
                raise
        else:
            break
    return directory


def create_numbered_directory(parent: Path) -> Path:
    """Create and return the first of `parent/001`, `parent/002` and so on that does not exist."""
    parent.mkdir(parents=True, exist_ok=True)
    number = 1
    while True:
        with suppress(FileExistsError):
            (directory := parent / f"{number:03d}").mkdir()
            return directory
        number += 1


def list_numbered_files(parent: Path, name: str) -> list[Path]:
    """Return the files called `name` in the numbered directories of `parent`, oldest first."""
    return sorted(parent.glob(f"*/{name}"), key=lambda path: path.parent.name.zfill(9))
