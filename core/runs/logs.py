"""The file metrics.jsonl of a run, which holds one JSON object of metrics on each line."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from core.io.atomic import write_atomically

METRICS_NAME = "metrics.jsonl"


def read_log(run_directory: Path) -> list[dict[str, float]]:
    """Return the rows of the log in `run_directory`, without any line that a crash left incomplete."""
    path, rows = run_directory / METRICS_NAME, []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and "step" in row]


def truncate_log(run_directory: Path, last_step: int) -> None:
    """Remove incomplete lines, and the rows after `last_step`, from the log in `run_directory`."""
    lines = [json.dumps(row) + "\n" for row in read_log(run_directory) if row["step"] <= last_step]
    write_atomically(run_directory / METRICS_NAME, "".join(lines).encode())


def append_log_row(run_directory: Path, step: int, metrics: Mapping[str, float]) -> None:
    """Append the `metrics` of `step` to the log in `run_directory`."""
    with (run_directory / METRICS_NAME).open("a", encoding="utf-8") as file:
        file.write(json.dumps({"step": step, **metrics}) + "\n")
