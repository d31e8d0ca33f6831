from .context import RunContext as RunContext
from .invariants import (
    diagnose_residual_energy as diagnose_residual_energy,
    diagnose_zero_residual as diagnose_zero_residual,
)
from .results import NoEvidence as NoEvidence, Verdict as Verdict
from .runner import Audit as Audit, audit as audit
