from .descriptors import compute_descriptors as compute_descriptors
from .photo_consistency import (
    MAX_COLOR_DIFFERENCE as MAX_COLOR_DIFFERENCE,
    compute_cosine_cost as compute_cosine_cost,
    compute_cosine_cost_inline as compute_cosine_cost_inline,
    compute_mean_with_prior as compute_mean_with_prior,
)
from .plane_sweep import (
    compute_cost_volume as compute_cost_volume,
    compute_depth_probability as compute_depth_probability,
    compute_interquantile_mass as compute_interquantile_mass,
    compute_log_spaced_depths as compute_log_spaced_depths,
    compute_sgm_depth_probability as compute_sgm_depth_probability,
)
from .source_views import (
    SourceViewIndices as SourceViewIndices,
    compute_reprojection_matrices as compute_reprojection_matrices,
    select_source_views as select_source_views,
    warp_source_views as warp_source_views,
)
from .volume_fitting import (
    compute_camera_baseline as compute_camera_baseline,
    estimate_typical_depth as estimate_typical_depth,
    fit_volume as fit_volume,
)
