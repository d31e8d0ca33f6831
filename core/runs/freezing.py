"""Records the hashes of a run's config and weights, which is required before a sealed split is opened for it."""

import hashlib
from pathlib import Path
from typing import Any

from core.errors import UserError
from core.io.tensor_files import read_header
from core.io.versioned import read_versioned_json, write_versioned_json
from core.runs.directory import Run
from core.runs.location import CONFIG_NAME

FROZEN_NAME = "frozen.json"


def freeze(path: str | Path) -> dict[str, Any]:
    """Hash the config, checkpoint rule and weights of the finished run `path` into frozen.json, and return it."""
    run = Run(path)
    run.require_finished()
    if not (record_path := run.output_directory / FROZEN_NAME).exists():
        selection = {"rule": run.config.checkpoint_rule, "step": read_header(run.weights, "weights").get("step")}
        write_versioned_json(record_path, {"checkpoint": selection, "hashes": _compute_hashes(run)})
    return read_frozen_record(run)


def read_frozen_record(run: Run) -> dict[str, Any]:
    """Return the path, checkpoint and hashes of `run`. Raise `UserError` if it is not frozen or has changed."""
    if not (record_path := run.output_directory / FROZEN_NAME).exists():
        raise UserError(
            f"A sealed split opens only for a frozen run, and only once. If {run.name} is the final model, "
            f"chosen on validation, run `core freeze {run.name}`."
        )
    record, hashes = read_versioned_json(record_path), _compute_hashes(run)
    if changed_names := [name for name, digest in hashes.items() if record.get("hashes", {}).get(name) != digest]:
        raise UserError(f"{run.name} has changed since it was frozen, in its {' and '.join(changed_names)}.")
    return {"run": str(run.path.resolve()), "checkpoint": record.get("checkpoint"), "hashes": hashes}


def _compute_hashes(run: Run) -> dict[str, str]:
    with run.weights.open("rb") as weights_file:
        return {
            "config": hashlib.sha256((run.path / CONFIG_NAME).read_bytes()).hexdigest(),
            "checkpoint rule": hashlib.sha256(run.config.checkpoint_rule.encode()).hexdigest(),
            "weights": hashlib.file_digest(weights_file, "sha256").hexdigest(),
        }
