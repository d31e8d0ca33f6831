"""The table of diagnostics."""

from collections.abc import Callable
from typing import Any

import attrs
import torch

from core.auditing import calibration, completion, coverage, interventions, invariants
from core.auditing.context import AuditContext, RunContext
from core.auditing.results import DiagnosticResult, NoEvidence, Verdict
from core.progress import progress_bar

_ENCODE_AGAIN = (
    "The state's evidence does not describe it. Encode the capture again, with a model whose audit passes."
)
_FIX_ARCHITECTURE = "The architecture's evidence is unreliable. Fix the architecture, and train again."


@attrs.frozen
class Diagnostic:
    """A function whose docstring is the claim that it tests. `name` is its ID in audit.json."""

    name: str
    function: Callable[[Any], DiagnosticResult]
    # What the user should do if it is broken.
    advice: str = ""
    needs_run: bool = False
    needs_held_out_views: bool = False

    @torch.no_grad()
    def run(self, context: AuditContext) -> DiagnosticResult:
        """Return the result for `context`, or the reason why there is none."""
        if self.needs_held_out_views and not context.samples:
            return DiagnosticResult(Verdict.NOT_RUN, "it needs --data with frames that are not in the state")
        try:
            return self.function(context)
        except NoEvidence:
            return DiagnosticResult(Verdict.NOT_APPLICABLE, "the state holds no evidence")


DIAGNOSTICS = {
    diagnostic.name: diagnostic
    for diagnostic in (
        Diagnostic("provenance", invariants.diagnose_provenance, _ENCODE_AGAIN),
        Diagnostic("decomposition", invariants.diagnose_decomposition, _ENCODE_AGAIN),
        Diagnostic(
            "residual_energy",
            invariants.diagnose_residual_energy,
            "Override `residual_energy` in the evidence class.",
        ),
        Diagnostic(
            "zero_residual",
            invariants.diagnose_zero_residual,
            "Training did not start from the evidence state. Train again, with residual heads that start at zero.",
            needs_run=True,
        ),
        Diagnostic(
            "weight_independence", invariants.diagnose_weight_independence, _FIX_ARCHITECTURE, needs_run=True
        ),
        Diagnostic(
            "intervention_specificity",
            interventions.diagnose_intervention_specificity,
            "The model or its representation couples values that must be independent. Run `core check` on both.",
        ),
        Diagnostic(
            "target_bypass",
            interventions.diagnose_target_bypass,
            "Targets leak into the state, so the run's scores are invalid. Fix the data set, reader or model.",
            needs_run=True,
        ),
        Diagnostic("view_deletion", interventions.diagnose_view_deletion, _FIX_ARCHITECTURE, needs_run=True),
        Diagnostic("input_coverage", coverage.diagnose_input_coverage),
        Diagnostic("rewriting", completion.diagnose_rewriting),
        Diagnostic("completion_gain", completion.diagnose_completion_gain, needs_held_out_views=True),
        Diagnostic("support", calibration.diagnose_support, needs_held_out_views=True),
        Diagnostic("calibration", calibration.diagnose_calibration, needs_held_out_views=True),
        Diagnostic("uncertainty", calibration.diagnose_uncertainty, needs_held_out_views=True),
        Diagnostic("color_error", calibration.diagnose_color_error, needs_held_out_views=True),
    )
}


def run_diagnostics(context: AuditContext) -> dict[str, DiagnosticResult]:
    """Run every diagnostic by name. Those that need the model are omitted unless `context` is a `RunContext`."""
    diagnostics = [item for item in DIAGNOSTICS.values() if isinstance(context, RunContext) or not item.needs_run]
    results = {}
    with progress_bar("Auditing", len(diagnostics)) as bar:
        for diagnostic in diagnostics:
            results[diagnostic.name] = diagnostic.run(context)
            bar.advance()
    return results
