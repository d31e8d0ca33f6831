"""The result of a diagnostic."""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Any

import attrs
from torch import Tensor

from core.records import SceneState, StateEvidence


class Verdict(StrEnum):
    """An invariant holds or is broken. A measurement is good or weak, or just measured if it has no threshold."""

    HOLDS = "holds"
    BROKEN = "BROKEN"
    GOOD = "good"
    WEAK = "weak"
    MEASURED = "measured"
    NOT_RUN = "not run"
    NOT_APPLICABLE = "not applicable"


@attrs.frozen
class DiagnosticResult:
    """A verdict, a one-line summary, and all metrics. The field names are keys of audit.json."""

    verdict: Verdict
    summary: str
    figures: dict[str, Any] = attrs.field(factory=dict)


class NoEvidence(Exception):
    """A diagnostic needs the evidence of a state that has none, so it does not apply."""


def require_evidence(state: SceneState) -> StateEvidence:
    """Return the evidence of `state`, or raise `NoEvidence`."""
    if state.evidence is None:
        raise NoEvidence
    return state.evidence


def compute_max_magnitude(tensors: Iterable[Tensor]) -> float:
    """Return the largest absolute value in `tensors`: infinity if one is NaN, and 0 if there is none."""
    infinity = float("inf")
    return max((float(x.abs().nan_to_num(infinity, infinity).max()) for x in tensors if x.numel()), default=0.0)


def evaluate_invariant(errors: Mapping[str, Iterable[Tensor]], tolerance: float = 0) -> DiagnosticResult:
    """Return `HOLDS` if all of the named `errors` are within `tolerance` of zero, and `BROKEN` otherwise."""
    magnitudes = {name: compute_max_magnitude(tensors) for name, tensors in errors.items()}
    if violations := [f"{name}: {value:.2g}" for name, value in magnitudes.items() if value > tolerance]:
        return DiagnosticResult(Verdict.BROKEN, "; ".join(violations), magnitudes)
    return DiagnosticResult(Verdict.HOLDS, f"largest deviation {max(magnitudes.values()):.2g}", magnitudes)


def grade_measurement(is_good: Any) -> Verdict:
    """Return `GOOD` if `is_good` is true, and `WEAK` otherwise."""
    return Verdict.GOOD if is_good else Verdict.WEAK
