from .config import NetworkConfig as NetworkConfig
from .lifting import (
    VIEWPOINT_CHANNELS as VIEWPOINT_CHANNELS,
    FeaturePyramid as FeaturePyramid,
    compute_viewpoint_features as compute_viewpoint_features,
    lift_features as lift_features,
)
from .pixel_head import PixelHead as PixelHead
from .refiner import RefinementBlock as RefinementBlock, Refiner as Refiner
