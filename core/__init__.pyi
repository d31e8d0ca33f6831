from .auditing import Audit as Audit, audit as audit
from .captures import (
    Capture as Capture,
    Convention as Convention,
    ExcludedFrame as ExcludedFrame,
    Frame as Frame,
    FrameImage as FrameImage,
    Lens as Lens,
    frame_cameras as frame_cameras,
    load_frame_images as load_frame_images,
    load_labelled_views as load_labelled_views,
    load_views as load_views,
    read_cameras as read_cameras,
    stack_views as stack_views,
    write_capture as write_capture,
)
from .config import DataConfig as DataConfig, RunConfig as RunConfig, VolumeConfig as VolumeConfig
from .data_validation import (
    DataCheck as DataCheck,
    FrameValidation as FrameValidation,
    check_data as check_data,
    validate_capture as validate_capture,
    validate_frames as validate_frames,
)
from .errors import ContractError as ContractError, PluginError as PluginError, UserError as UserError
from .evaluation import (
    Comparison as Comparison,
    Report as Report,
    compare as compare,
    evaluate as evaluate,
    score_images as score_images,
)
from .export import (
    SplatExport as SplatExport,
    export_glb as export_glb,
    export_ply as export_ply,
    export_splats as export_splats,
    extract_surface as extract_surface,
    render_to_folder as render_to_folder,
    write_flythrough as write_flythrough,
)
from .extension import (
    Architecture as Architecture,
    CaptureReader as CaptureReader,
    ContextSampler as ContextSampler,
    ContextTransform as ContextTransform,
    Dataset as Dataset,
    Evaluation as Evaluation,
    Loss as Loss,
    LossConfig as LossConfig,
    LossOutput as LossOutput,
    Model as Model,
    masked_mean as masked_mean,
)
from .geometry import (
    project as project,
    sample_grid as sample_grid,
    sample_images as sample_images,
    unproject as unproject,
)
from .inference import (
    Encoding as Encoding,
    RefinementConfig as RefinementConfig,
    encode as encode,
    estimate_depth_maps as estimate_depth_maps,
    fuse_depth_maps as fuse_depth_maps,
    refine_state as refine_state,
)
from .kernels import reference_operations as reference_operations
from .models import SceneModel as SceneModel
from .plugin import hookimpl as hookimpl
from .precision import full_precision as full_precision
from .reconstruction import Reconstruction as Reconstruction, reconstruct as reconstruct
from .records import (
    AttentionRecord as AttentionRecord,
    Cameras as Cameras,
    DepthMaps as DepthMaps,
    FeatureRecord as FeatureRecord,
    FlowRecord as FlowRecord,
    GeometryRecord as GeometryRecord,
    LabelledViews as LabelledViews,
    PointValues as PointValues,
    Record as Record,
    Rendering as Rendering,
    SceneRecord as SceneRecord,
    SceneState as SceneState,
    Splats as Splats,
    StateEvidence as StateEvidence,
    Support as Support,
    Surface as Surface,
    Views as Views,
    Volume as Volume,
    Window as Window,
)
from .registry import Registry as Registry, open_cameras as open_cameras, open_capture as open_capture
from .rendering import (
    compute_point_support as compute_point_support,
    render as render,
    render_tiles as render_tiles,
)
from .retrieval import (
    CorrespondenceModel as CorrespondenceModel,
    LatentLayout as LatentLayout,
    Reprojection as Reprojection,
    ReprojectionConfig as ReprojectionConfig,
    find_revisits as find_revisits,
    fit_depth_scale as fit_depth_scale,
    flow_record as flow_record,
    frustum_overlap as frustum_overlap,
    grid_slots as grid_slots,
    pool_depth as pool_depth,
    pool_mask as pool_mask,
    poses_to_rt as poses_to_rt,
    read_overlap_labels as read_overlap_labels,
    read_unreal_rt as read_unreal_rt,
    relative_rt as relative_rt,
    reprojection_confidence as reprojection_confidence,
    rt_to_poses as rt_to_poses,
    select_top_context as select_top_context,
    validate_depth_units as validate_depth_units,
    write_overlap_labels as write_overlap_labels,
)
from .runs import Run as Run, freeze as freeze, load_config as load_config, load_scene_model as load_scene_model
from .scoring import lpips_distance as lpips_distance
from .states import (
    DenseState as DenseState,
    GaussianState as GaussianState,
    SurfelEvidence as SurfelEvidence,
    SurfelState as SurfelState,
)
from .stereo import fit_volume as fit_volume
from .storage import (
    load_record as load_record,
    load_state as load_state,
    save_record as save_record,
    save_state as save_state,
)
from .training import Objective as Objective, resume as resume, train as train
