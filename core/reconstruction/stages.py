"""Runs the stages of a reconstruction as transactions on one directory, and reuses those that are up to date."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from core.errors import UserError
from core.io import (
    compute_file_checksum,
    hold_lock,
    read_versioned_json,
    write_output_directory,
    write_versioned_json,
)
from core.registry.discovery import DISTRIBUTION_NAME

LOCK_NAME = ".reconstruct.lock"


class Stage(NamedTuple):
    """A stage, the glob patterns of its files, and the stages that read them."""

    name: str
    patterns: tuple[str, ...]
    dependents: tuple["Stage", ...] = ()

    @property
    def record_name(self) -> str:
        """The file that holds the options, file checksums and result of the stage's last completed run."""
        return f".stages/{self.name}.json"

    def list_invalidated_patterns(self) -> list[str]:
        """Return the patterns of the files that a new run of the stage makes stale, its own included."""
        inherited = [pattern for stage in self.dependents for pattern in stage.list_invalidated_patterns()]
        return [*self.patterns, self.record_name, *inherited]


@attrs.frozen
class StageRunner:
    """Runs stages in `directory`, and calls `on_status` with one line for each."""

    directory: Path
    on_status: Callable[[str], None]

    def run(self, stage: Stage, options: dict[str, Any], write_files: Callable[[Path], Any]) -> Any:
        """Return the JSON result of `write_files`, which writes the files of `stage` into a staging directory.

        The call is skipped if the stage has completed with equal `options` and its files are unchanged. Otherwise
        the files of its dependents are deleted in the same transaction, so `options` need not describe them.
        """
        options = json.loads(json.dumps(options | {"version": version(DISTRIBUTION_NAME)}))
        with suppress(FileNotFoundError, UserError, KeyError):
            record = read_versioned_json(self.directory / stage.record_name)
            if record["options"] == options and record["files"] == _compute_checksums(stage, self.directory):
                self.on_status(f"Stage {stage.name}: up to date")
                return record["result"]
        with write_output_directory(self.directory, stage.list_invalidated_patterns()) as staging_directory:
            self.on_status(f"Stage {stage.name}: running")
            result = write_files(staging_directory)
            record = {"options": options, "files": _compute_checksums(stage, staging_directory), "result": result}
            write_versioned_json(staging_directory / stage.record_name, record)
        return result


@contextmanager
def open_stage_runner(directory: Path, on_status: Callable[[str], None]) -> Iterator[StageRunner]:
    """Lock `directory` across all stages. If it is new and no stage completes, it is removed again."""
    if directory.exists() and not directory.is_dir():
        raise UserError(f"The output {directory} must be a directory, but is a file.")
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        busy_message = f"Another process is writing {directory}. Wait for it, or choose another output."
        with hold_lock(directory / LOCK_NAME, busy_message):
            yield StageRunner(directory, on_status)
    finally:
        if is_new:
            with suppress(OSError):
                directory.rmdir()


def _compute_checksums(stage: Stage, directory: Path) -> dict[str, str]:
    paths = (path for pattern in stage.patterns for path in directory.glob(pattern) if path.is_file())
    return {path.relative_to(directory).as_posix(): compute_file_checksum(path) for path in paths}
