from .frame_validation import (
    FrameValidation as FrameValidation,
    require_volume_coverage as require_volume_coverage,
    validate_capture as validate_capture,
    validate_frames as validate_frames,
)
from .report import DataCheck as DataCheck, check_data as check_data
from .scale import validate_depth_labels as validate_depth_labels
from .triangulation import PairMatches as PairMatches, SparsePoints as SparsePoints
