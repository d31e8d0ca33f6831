from .correspondence import (
    CorrespondenceModel as CorrespondenceModel,
    ReprojectionConfig as ReprojectionConfig,
    build_correspondences as build_correspondences,
    get_record_cameras as get_record_cameras,
    get_typical_depth as get_typical_depth,
    get_valid_context_mask as get_valid_context_mask,
)
from .covisibility import (
    TYPICAL_DEPTH as TYPICAL_DEPTH,
    compute_baselines as compute_baselines,
    find_revisits as find_revisits,
    frustum_overlap as frustum_overlap,
    select_top_context as select_top_context,
)
from .depth_scale import fit_depth_scale as fit_depth_scale, validate_depth_units as validate_depth_units
from .flow import Layout as Layout, flow_record as flow_record
from .latents import (
    LatentLayout as LatentLayout,
    grid_slots as grid_slots,
    pool_depth as pool_depth,
    pool_mask as pool_mask,
    split_into_blocks as split_into_blocks,
)
from .overlap_labels import read_overlap_labels as read_overlap_labels, write_overlap_labels as write_overlap_labels
from .poses import (
    poses_to_rt as poses_to_rt,
    read_unreal_rt as read_unreal_rt,
    relative_rt as relative_rt,
    rt_to_poses as rt_to_poses,
)
from .reprojection import (
    Reprojection as Reprojection,
    find_retrievable_pixels as find_retrievable_pixels,
    reprojection_confidence as reprojection_confidence,
)
from .selection import (
    add_by_overlap as add_by_overlap,
    fill_by_recency as fill_by_recency,
    retrieve_context_frames as retrieve_context_frames,
)
from .warp import compute_bilinear_taps as compute_bilinear_taps, warp_context_frame as warp_context_frame
