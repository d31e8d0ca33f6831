"""Color-maps rendered measurements."""

import math

import numpy as np
import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from core.errors import UserError
from core.export.view_selection import DepthRange
from core.io.images import colorize_depth, colorize_fraction, colorize_normal, to_pil_image
from core.records import Cameras, Rendering, SceneState
from core.rendering.renderer import require_measurements
from core.rendering.support import colorize_support

PREVIEW_MEASUREMENTS = ("rgb", "depth", "support", "uncertainty", "confidence", "normal", "opacity")
# The expected relative depth error at the top of the color map.
MAX_UNCERTAINTY = 0.5
# The depth color map spans at least this ratio, so that it does not amplify the noise of a flat scene.
MIN_DEPTH_RATIO = 1.2


def require_previews(state: SceneState, names: list[str]) -> None:
    """Raise `UserError` unless each of `names` can be rendered from `state` and shown as an image."""
    require_measurements(state, names)
    if not names or not set(names) <= set(PREVIEW_MEASUREMENTS):
        raise UserError(f"`panels` must name one or more of {', '.join(PREVIEW_MEASUREMENTS)}, got {names}.")


def get_depth_limits(depth_range: DepthRange) -> tuple[float, float]:
    """Return the depths at the two ends of the logarithmic color map, in world units."""
    return depth_range.near, max(depth_range.far, MIN_DEPTH_RATIO * depth_range.near)


def colorize_rendering(
    rendering: Rendering, camera: Cameras, depth_range: DepthRange
) -> dict[str, UInt8[np.ndarray, "height width 3"]]:
    """Return an image for each of the `PREVIEW_MEASUREMENTS` in the first view of `rendering`."""
    color_maps = {
        "rgb": to_pil_image,
        "depth": lambda depth: colorize_depth(_normalize_log_depth(depth, *get_depth_limits(depth_range)), 1),
        "support": lambda support: colorize_support(
            support, None if rendering.rgb is None else rendering.rgb[0, 0]
        ),
        "uncertainty": lambda uncertainty: colorize_fraction(uncertainty / MAX_UNCERTAINTY),
        "confidence": colorize_fraction,
        "normal": lambda normal: colorize_normal(normal, camera.rotation[0, 0]),
        "opacity": colorize_fraction,
    }
    return {
        name: np.asarray(color_maps[name](values[0, 0]))
        for name, values in rendering.named_tensors()
        if name in color_maps
    }


def _normalize_log_depth(depth: Float[Tensor, "*shape"], near: float, far: float) -> Float[Tensor, "*shape"]:
    """Map [`near`, `far`] logarithmically to (0, 1], and keep 0 for a pixel without depth."""
    return torch.where(depth > 0, ((depth / near).log() / math.log(far / near)).clamp(1e-6, 1), 0)
