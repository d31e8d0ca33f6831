"""The stored results of `core gates`, which a run of the `main` preset requires."""

import hashlib
import inspect
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from core.config.schema import RESUMABLE_KEYS, RunConfig
from core.config.structuring import unstructure
from core.errors import UserError
from core.io.versioned import read_versioned_json, write_versioned_json
from core.registry.lookup import Registry
from core.runs.directory import get_plugin_entries
from core.runs.location import OUTPUTS, create_numbered_directory, list_numbered_files

GATED_PRESET = "main"
RECORDS_DIRECTORY, RECORD_NAME = OUTPUTS / "gates", "gates.json"
PASSED, FAILED, NOT_RUN, NOT_APPLICABLE = "passed", "failed", "not run", "not applicable"


def compute_fingerprint(config: RunConfig, registry: Registry) -> dict[str, str]:
    """Return hashes of `config`, whose data must be resolved, and of the source code of `core` and its plugins."""
    ignored_keys = (*RESUMABLE_KEYS, "wandb_project")
    values = {key: value for key, value in unstructure(config).items() if key not in ignored_keys}
    source_paths = set(Path(__file__).parents[1].rglob("*.py"))
    for entry in get_plugin_entries(config, registry).values():
        path, package = Path(inspect.getfile(entry.plugin)), sys.modules[entry.plugin.__module__].__package__
        source_paths |= set(path.parent.rglob("*.py")) if package else {path}
    digests = sorted(hashlib.sha256(path.read_bytes()).digest() for path in source_paths)
    return {
        "config": hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest(),
        "code": hashlib.sha256(b"".join(digests)).hexdigest(),
    }


def record_gates(hashes: Mapping[str, str], config: RunConfig, gates: Mapping[str, Mapping[str, str]]) -> Path:
    """Write the status and detail of `gates` to a new record for the fingerprint `hashes`, and return its path."""
    path = create_numbered_directory(_get_record_directory(hashes)) / RECORD_NAME
    write_versioned_json(path, {"hashes": hashes, "gates": gates, "config": unstructure(config)})
    return path


def read_gate_records(hashes: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """Return the latest outcome of each acceptance gate for the fingerprint `hashes`. `not run` replaces none."""
    gates: dict[str, dict[str, str]] = {}
    for path in list_numbered_files(_get_record_directory(hashes), RECORD_NAME):
        gates |= {
            name: outcome
            for name, outcome in read_versioned_json(path)["gates"].items()
            if outcome["status"] != NOT_RUN or gates.get(name, outcome)["status"] == NOT_RUN
        }
    return gates


def list_unmet_gates(gates: Mapping[str, Mapping[str, str]]) -> list[str]:
    """Return the name and status of each acceptance gate whose status is `failed` or `not run`."""
    return [f"{name} ({gate['status']})" for name, gate in gates.items() if gate["status"] in (FAILED, NOT_RUN)]


def check_acceptance_gates(config: RunConfig, registry: Registry, skip_reason: str | None) -> dict[str, Any] | None:
    """Return the outcomes to record in run.json, or None if `config` needs no acceptance gates.

    Raise `UserError` unless all of them passed or `skip_reason` is given.
    """
    if config.preset != GATED_PRESET or config.model:
        return None
    hashes = compute_fingerprint(config, registry)
    gates, reason = read_gate_records(hashes), (skip_reason or "").strip()
    unmet_gates = list_unmet_gates(gates)
    passed = bool(gates) and not unmet_gates
    if not (passed or reason):
        cause = (
            f"These have not: {', '.join(unmet_gates)}" if gates else f"{RECORDS_DIRECTORY} has no record of them"
        )
        raise UserError(
            f"The '{GATED_PRESET}' preset starts only after the acceptance gates pass for this config and code. "
            f"{cause}. Run `core gates` with the same options, or give --skip-gates REASON, which the run records."
        )
    return {"passed": passed, "override": None if passed else reason, "hashes": hashes, "outcomes": gates}


def _get_record_directory(hashes: Mapping[str, str]) -> Path:
    return RECORDS_DIRECTORY / f"{hashes['config'][:12]}_{hashes['code'][:12]}"
