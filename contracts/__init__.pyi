from .gates.runner import GateReport as GateReport, run_gates as run_gates
from .outcomes import Outcome as Outcome, Status as Status
from .suite import (
    PluginCheck as PluginCheck,
    check_plugins as check_plugins,
    collect_checks as collect_checks,
    parametrize_with_checks as parametrize_with_checks,
)
