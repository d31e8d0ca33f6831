from .configuration import load_config as load_config
from .directory import Run as Run
from .factories import build_dataset as build_dataset
from .freezing import freeze as freeze
from .gate_records import (
    FAILED as FAILED,
    NOT_APPLICABLE as NOT_APPLICABLE,
    NOT_RUN as NOT_RUN,
    PASSED as PASSED,
    compute_fingerprint as compute_fingerprint,
    list_unmet_gates as list_unmet_gates,
    read_gate_records as read_gate_records,
    record_gates as record_gates,
)
from .loading import load_scene_model as load_scene_model
from .location import resolve_run_reference as resolve_run_reference
from .logs import read_log as read_log
from .weights import select_by_prefix as select_by_prefix
