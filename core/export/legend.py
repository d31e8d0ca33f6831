"""Builds the HTML legend of a color-mapped measurement."""

from collections.abc import Iterable

import numpy as np
import torch

from core.export.previews import MAX_UNCERTAINTY, colorize_rendering, get_depth_limits
from core.export.view_selection import DepthRange
from core.records import Cameras, Rendering
from core.records.rendering import SUPPORT_COLORS

GRADIENT_STOP_COUNT = 17
CAPTIONS = {
    "rgb": "Color, as the renderer draws it.",
    "depth": "Planar depth, in the units of the input.",
    "support": "What the input views determine.",
    "uncertainty": "Expected relative error of the depth.",
    "confidence": "Low is completion, and high is evidence.",
    "normal": "Red faces right, green up, and blue the viewer.",
    "opacity": "Low opacity shows the backdrop.",
}
SUPPORT_LABELS = ("Unobserved: no view sees it", "Observed: depth is a prior", "Triangulated: views agree")


def build_legend_html(measurement: str, camera: Cameras, depth_range: DepthRange) -> str:
    """Return a caption and the color key of `measurement`, whose images `colorize_rendering` makes."""
    key = ""
    if measurement == "support":
        key = "".join(
            f'<div><span style="color:{_format_color(color)}">&#9632;</span> {label}</div>'
            for color, label in zip(SUPPORT_COLORS, SUPPORT_LABELS, strict=True)
        )
    elif measurement not in ("rgb", "normal"):
        values, label_format = np.linspace(0, 1, GRADIENT_STOP_COUNT), "{:.3g}"
        if measurement == "depth":
            values = np.geomspace(*get_depth_limits(depth_range), GRADIENT_STOP_COUNT)
        elif measurement == "uncertainty":
            values, label_format = values * MAX_UNCERTAINTY, "{:.0%}"
        rendering = Rendering(**{measurement: torch.from_numpy(values).view(1, 1, 1, -1)})
        stops = ",".join(map(_format_color, colorize_rendering(rendering, camera, depth_range)[measurement][0]))
        labels = "".join(f"<span>{label_format.format(value)}</span>" for value in values[:: len(values) // 2])
        key = (
            f'<div style="height:0.9em;margin-top:0.3em;background:linear-gradient(to right,{stops})"></div>'
            f'<div style="display:flex;justify-content:space-between">{labels}</div>'
        )
    return f'<div id="legend" style="font-size:0.8em;padding:0 0.9em 0.8em">{CAPTIONS[measurement]}{key}</div>'


def _format_color(color: Iterable[int]) -> str:
    return f"rgb({','.join(map(str, color))})"
