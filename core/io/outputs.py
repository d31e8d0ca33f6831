"""Transactional writes to the paths that a user chose.

An output is locked, checked for files that this project did not write, staged on the same file system, verified,
and then renamed into position. If the block fails or is interrupted, the previous output is unchanged.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from core.errors import UserError
from core.io.atomic import sync_file, write_atomically
from core.io.locking import hold_lock
from core.io.manifests import (
    MANIFEST_SUFFIX,
    Checksums,
    compute_file_checksum,
    format_manifest,
    get_file_manifest_path,
    read_manifest,
)
from core.io.unlisted_outputs import find_unlisted_outputs, is_unlisted_output

JOURNAL_NAME = "journal.json"
# The part of a path that leads into a staging directory, which messages about a nested output omit.
STAGING_PATTERN = re.compile(rf"[^/\\]*{re.escape(MANIFEST_SUFFIX)}\.partial[/\\]staged[/\\]")


@contextmanager
def write_output_file(path: str | Path, *, is_replaceable: Callable[[Path], bool] | None = None) -> Iterator[Path]:
    """Yield a staging path with the name of `path`, which replaces `path` if the block succeeds.

    Enter the block before the work starts: it raises `UserError` if `path` holds anything but an unmodified earlier
    output, or if another process is writing it. A format that carries its own checksum passes `is_replaceable`,
    which then decides in place of a manifest.
    """
    destination = Path(path).resolve()
    if destination.is_dir():
        raise UserError(f"The output {path} must be a file, but is a directory.")
    manifest_path = get_file_manifest_path(destination)

    def check_destination() -> Checksums:
        if is_replaceable and destination.is_file() and is_replaceable(destination):
            return set()
        is_unlisted = not manifest_path.exists() and is_unlisted_output(destination)
        return _require_own_files(
            [destination], read_manifest(manifest_path), {destination} if is_unlisted else set()
        )

    with _open_workspace(manifest_path, path) as workspace:
        check_destination()
        staged_path = workspace / "staged" / destination.name
        yield staged_path
        _verify_staged_file(staged_path, path)
        previous_checksums = check_destination()
        if not is_replaceable:
            # Listing both checksums keeps the manifest valid if the process is killed before the rename.
            checksums = {*previous_checksums, (destination, compute_file_checksum(staged_path))}
            write_atomically(manifest_path, format_manifest(checksums, destination.parent))
        staged_path.replace(destination)


@contextmanager
def write_output_directory(path: str | Path, patterns: Collection[str]) -> Iterator[Path]:
    """Yield an empty staging directory, whose files are moved into the directory `path` if the block succeeds.

    `patterns` are the glob patterns, relative to `path`, of the files that the command may write. Existing files
    that match are replaced or deleted together, and all others are kept. Enter the block before the work starts: it
    raises `UserError` if a match is not an unmodified earlier output, or if another process is writing to `path`.
    """
    directory = Path(path).resolve()
    if directory.exists() and not directory.is_dir():
        raise UserError(f"The output {path} must be a directory, but is a file.")
    manifest_path = directory / MANIFEST_SUFFIX

    with _open_workspace(manifest_path, path) as workspace:
        recorded = read_manifest(manifest_path)
        # The first manifest of a directory takes over the outputs of version 0.1.
        unlisted_paths = set() if manifest_path.exists() else find_unlisted_outputs(directory)
        _require_own_files(_find_matching_files(directory, patterns), recorded, unlisted_paths)
        staging_directory = workspace / "staged"
        yield staging_directory

        staged_paths = {
            directory / staged_path.relative_to(staging_directory): staged_path
            for staged_path in _find_matching_files(staging_directory, ["**/*"])
        }
        for destination, staged_path in staged_paths.items():
            _verify_staged_file(staged_path, destination)
        replaced = _require_own_files(
            {*_find_matching_files(directory, patterns), *staged_paths}, recorded, unlisted_paths
        )
        replaced_paths = {replaced_path for replaced_path, _ in replaced}
        checksums = {entry for entry in recorded if entry[0] not in replaced_paths}
        checksums |= {(kept, compute_file_checksum(kept)) for kept in unlisted_paths - replaced_paths}
        checksums |= {(destination, compute_file_checksum(staged)) for destination, staged in staged_paths.items()}
        write_atomically(workspace / "manifest", format_manifest(checksums, directory))

        # All previous files leave before a new one arrives, so the directory never holds a mixture.
        previous_paths = [*replaced_paths, *([manifest_path] if manifest_path.exists() else [])]
        renames = [(source, workspace / f"previous.{index}") for index, source in enumerate(previous_paths)]
        renames += [(workspace / "manifest", manifest_path)]
        renames += [(staged_path, destination) for destination, staged_path in staged_paths.items()]
        _apply_renames(renames, workspace)


@contextmanager
def _open_workspace(manifest_path: Path, output: str | Path) -> Iterator[Path]:
    """Lock `output`, and yield a scratch directory beside its manifest that holds an empty `staged` directory."""
    workspace = manifest_path.with_name(f"{manifest_path.name}.partial")
    lock_path = manifest_path.with_name(f"{manifest_path.name}.lock")
    new_directories = list(takewhile(lambda directory: not directory.exists(), manifest_path.parents))
    try:
        workspace.parent.mkdir(parents=True, exist_ok=True)
        with hold_lock(lock_path, f"Another process is writing {output}. Wait for it, or choose another output."):
            _discard_workspace(workspace)
            try:
                (workspace / "staged").mkdir(parents=True)
                yield workspace
            finally:
                _discard_workspace(workspace)
    except OSError as error:
        # An error that names a file outside the workspace, such as an input, is clear as it stands.
        if error.filename and MANIFEST_SUFFIX not in str(error.filename):
            raise
        raise _create_write_error(output, error.strerror or str(error)) from None
    finally:
        with suppress(OSError):
            for directory in new_directories:
                directory.rmdir()


def _apply_renames(renames: Sequence[tuple[Path, Path]], workspace: Path) -> None:
    """Apply the (source, destination) `renames`. `_discard_workspace` reverts them while the journal exists."""
    journal = [[path.relative_to(workspace.parent).as_posix() for path in rename] for rename in renames]
    write_atomically(workspace / JOURNAL_NAME, json.dumps(journal).encode())
    for source, destination in renames:
        destination.parent.mkdir(parents=True, exist_ok=True)
        source.rename(destination)
    (workspace / JOURNAL_NAME).unlink()


def _discard_workspace(workspace: Path) -> None:
    """Revert the renames of an unfinished transaction, even that of a killed process, and delete `workspace`."""
    if (journal_path := workspace / JOURNAL_NAME).exists():
        for names in reversed(json.loads(journal_path.read_bytes())):
            source, destination = (workspace.parent / name for name in names)
            if destination.exists() and not source.exists():
                destination.rename(source)
        journal_path.unlink()
    if workspace.exists():
        shutil.rmtree(workspace)


def _find_matching_files(directory: Path, patterns: Collection[str]) -> set[Path]:
    """Return the files under `directory` that match `patterns`, except manifests, locks and workspaces."""
    return {
        path
        for pattern in patterns
        for path in directory.glob(pattern)
        if not (path.is_dir() or MANIFEST_SUFFIX in str(path.relative_to(directory)))
    }


def _require_own_files(paths: Collection[Path], recorded: Checksums, unlisted_paths: set[Path]) -> Checksums:
    """Return the checksums of those `paths` that exist, each of which must be in `recorded` or `unlisted_paths`."""
    own_paths, checksums = {path for path, _ in recorded} | unlisted_paths, set()
    for path in sorted(filter(os.path.lexists, paths)):
        if path not in own_paths or path.is_symlink() or not path.is_file():
            raise UserError(
                f"{path} exists and was not written by scene-state as this output. "
                "Move it, or choose another output."
            )
        entry = (path, compute_file_checksum(path))
        if entry not in recorded and path not in unlisted_paths:
            raise UserError(f"{path} was modified after scene-state wrote it. Move it, or choose another output.")
        checksums.add(entry)
    return checksums


def _verify_staged_file(staged_path: Path, output: str | Path) -> None:
    if not (staged_path.is_file() and staged_path.stat().st_size):
        raise _create_write_error(output, "the writer produced no data")
    sync_file(staged_path)


def _create_write_error(output: str | Path, cause: str) -> UserError:
    return UserError(f"Cannot write {STAGING_PATTERN.sub('', str(output))}: {cause}. Nothing was replaced.")
