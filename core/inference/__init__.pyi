from .depth import estimate_depth_maps as estimate_depth_maps
from .encoding import Encoding as Encoding, encode as encode
from .fusion.pipeline import fuse_depth_maps as fuse_depth_maps
from .refinement.config import RefinementConfig as RefinementConfig
from .refinement.pipeline import refine_state as refine_state
