"""Runs the acceptance gates, and records their outcomes."""

from collections.abc import Collection
from pathlib import Path

import attrs

from contracts.gates import learning, project, state
from contracts.gates.definition import AcceptanceGate, GateContext
from contracts.outcomes import CannotRun, Violation
from core.auditing import NoEvidence
from core.config import RunConfig
from core.errors import UserError, format_suggestion
from core.registry import Registry
from core.runs import (
    FAILED,
    NOT_APPLICABLE,
    NOT_RUN,
    PASSED,
    compute_fingerprint,
    list_unmet_gates,
    read_gate_records,
    record_gates,
)
from core.training import Trainer

GATES = (
    AcceptanceGate("legacy", project.check_legacy_compatibility),
    AcceptanceGate("evidence_fields", state.check_evidence_fields),
    AcceptanceGate("finite_cpu", state.check_finite_on_cpu),
    AcceptanceGate("finite_cuda_bf16", state.check_finite_on_cuda_in_bf16),
    AcceptanceGate("zero_residual", state.check_zero_residual),
    AcceptanceGate("residual_penalty", state.check_residual_penalty),
    AcceptanceGate("unit_tests", project.run_unit_tests),
    AcceptanceGate("ruff", project.run_ruff),
    AcceptanceGate("compilation", project.compile_sources),
    AcceptanceGate("cli_smoke", project.run_cli_smoke_test),
    AcceptanceGate("main_resolution_cuda", state.check_main_resolution_on_cuda),
    AcceptanceGate("overfit", learning.check_overfitting),
    AcceptanceGate("validation", learning.check_validation_metrics),
)


@attrs.frozen
class GateReport:
    """Each acceptance gate's latest status and message, for one config and code, and the record that was added."""

    gates: dict[str, dict[str, str]]
    file: Path

    @property
    def unmet(self) -> list[str]:
        """The acceptance gates that failed or have not been run."""
        return list_unmet_gates(self.gates)


def run_gates(
    config: RunConfig,
    *,
    only: Collection[str] = (),
    overfit_steps: int = 1000,
    validation_steps: int = 400,
    registry: Registry | None = None,
) -> GateReport:
    """Run the acceptance gates for `config`, and record them under `outputs/gates`, where `train` reads them.

    `only` names the ones to run, and the default is all. `overfit_steps` and `validation_steps` are the lengths of
    the two training runs, in micro-steps.
    """
    registry, names = registry or Registry(), [gate.name for gate in GATES]
    for name in set(only).difference(names):
        raise UserError(f"There is no acceptance gate '{name}'. {format_suggestion(name, names)}")
    if config.model:
        raise UserError(f"The acceptance gates are for architectures, and '{config.model}' builds no 3D state.")
    context = GateContext(Trainer(config, registry).config, registry, overfit_steps, validation_steps)
    fingerprint, outcomes = compute_fingerprint(context.config, registry), {}
    for gate in GATES:
        is_requested = gate.name in (only or names)
        status, message = _run_gate(gate, context) if is_requested else (NOT_RUN, "it was not requested")
        outcomes[gate.name] = {"status": status, "seen": message}
    if compute_fingerprint(context.config, registry) != fingerprint:
        raise UserError("The code changed while the acceptance gates ran, so nothing is recorded. Run them again.")
    file = record_gates(fingerprint, context.config, outcomes)
    return GateReport(read_gate_records(fingerprint), file)


def _run_gate(gate: AcceptanceGate, context: GateContext) -> tuple[str, str]:
    try:
        return PASSED, gate.run(context)
    except CannotRun as reason:
        return NOT_RUN, str(reason)
    except NoEvidence:
        return NOT_APPLICABLE, "the state holds no evidence"
    except (Violation, UserError) as error:
        return FAILED, str(error)
    except Exception as error:
        return FAILED, f"{type(error).__name__}: {error}"
