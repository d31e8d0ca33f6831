"""The typed records that pass between data, architectures, the renderer and losses."""

from core.records.base import TOLERANCE, TensorRecord, concatenate_records
from core.records.cameras import Cameras, are_rotations
from core.records.depth_maps import DepthMaps
from core.records.evidence import COLOR_MARGIN, StateEvidence, bound_residual, compute_gate
from core.records.prediction import AttentionRecord, FeatureRecord, FlowRecord, GeometryRecord, Record, SceneRecord
from core.records.rendering import MEASUREMENTS, Rendering, Support
from core.records.splats import SH_DEGREE_0, Splats
from core.records.state import PointValues, SceneState
from core.records.surface import Surface
from core.records.video import VideoFrames, VideoWindow
from core.records.views import MAX_CONTEXT_VIEWS, LabelledViews, Views, Window
from core.records.volume import MAX_VOXELS, Volume

__all__ = [
    "COLOR_MARGIN",
    "MAX_CONTEXT_VIEWS",
    "MAX_VOXELS",
    "MEASUREMENTS",
    "SH_DEGREE_0",
    "TOLERANCE",
    "AttentionRecord",
    "Cameras",
    "DepthMaps",
    "FeatureRecord",
    "FlowRecord",
    "GeometryRecord",
    "LabelledViews",
    "PointValues",
    "Record",
    "Rendering",
    "SceneRecord",
    "SceneState",
    "Splats",
    "StateEvidence",
    "Support",
    "Surface",
    "TensorRecord",
    "VideoFrames",
    "VideoWindow",
    "Views",
    "Volume",
    "Window",
    "are_rotations",
    "bound_residual",
    "compute_gate",
    "concatenate_records",
]
