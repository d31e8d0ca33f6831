from .dense.density import DENSITY_SHARPNESS as DENSITY_SHARPNESS
from .dense.state import DenseState as DenseState
from .gaussian.evidence import GaussianEvidence as GaussianEvidence
from .gaussian.state import GaussianState as GaussianState
from .surfel.evidence import LOG_RESIDUAL_SCALE as LOG_RESIDUAL_SCALE, SurfelEvidence as SurfelEvidence
from .surfel.projection import PIXEL_RADIUS as PIXEL_RADIUS
from .surfel.state import (
    EVIDENCE_UNCERTAINTY as EVIDENCE_UNCERTAINTY,
    SurfelState as SurfelState,
)
