"""The report's plots."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from core.auditing.context import RenderedView
from core.records import Cameras, Volume
from core.records.rendering import SUPPORT_COLORS

# The prefix of the logged metrics in each plot, by title.
TRAINING_CURVES = {
    "losses": "loss/",
    "state": "state/",
    "validation PSNR": "validation/psnr",
    "validation AbsRel": "validation/abs_rel",
}
MAX_CURVE_POINTS, MAP_POINT_COUNT = 60, 60_000
# The map is cropped to the cameras and to the points between these percentiles.
MAP_PERCENTILES = (4, 96)


def plot_training_curves(log: Sequence[Mapping[str, float]]) -> dict[str, Image.Image]:
    """Plot each group of metrics that `log` holds, averaged down to `MAX_CURVE_POINTS` points."""
    plots = {}
    for title, prefix in TRAINING_CURVES.items():
        names = dict.fromkeys(name for row in log for name in row if name.startswith(prefix))
        if not names:
            continue
        axes = _create_axes("step")
        for name in names:
            points = np.array([(row["step"], row[name]) for row in log if name in row])
            means = np.array(
                [chunk.mean(0) for chunk in np.array_split(points, min(len(points), MAX_CURVE_POINTS))]
            )
            axes.plot(*means.T, marker="." if len(means) < 10 else "", label=name.removeprefix(prefix))
        if len(names) > 1:
            axes.set_yscale("symlog", linthresh=1e-3)
            axes.legend(fontsize=7, ncols=2, framealpha=0.6)
        plots[title] = _rasterize_figure(axes)
    return plots


def plot_calibration(metrics: Mapping[str, Any]) -> dict[str, Image.Image]:
    """Plot the error by confidence and the sparsification curves, from the `calibration` diagnostic's metrics."""
    if not metrics:
        return {}
    bar_axes, curve_axes, bins = (
        _create_axes("confidence"),
        _create_axes("fraction of pixels removed"),
        metrics["bins"],
    )
    bars = bar_axes.bar([f"{row['from']:g}\nto {row['to']:g}" for row in bins], [row["error"] for row in bins])
    bar_axes.bar_label(bars, [f"{row['share']:.0%}" for row in bins], fontsize=8)
    bar_axes.tick_params("x", labelsize=7)
    for name in ("confidence", "random", "oracle"):
        curve_axes.plot(metrics["sparsification"]["removed"], metrics["sparsification"][name], label=name)
    curve_axes.legend(frameon=False)
    return {
        f"mean {metrics['error']} by confidence, with each bin's fraction of the pixels": _rasterize_figure(
            bar_axes
        ),
        f"mean {metrics['error']} as the least confident pixels are removed": _rasterize_figure(curve_axes),
    }


def plot_support_map(views: Sequence[RenderedView], suggested: RenderedView | None) -> Image.Image:
    """Plot the cameras and the rendered points of `views` from above, colored by support."""
    state = views[0].state
    points = torch.cat([view.rendering.require("point").movedim(2, -1).flatten(0, 3) for view in views])
    support = torch.cat([view.rendering.require("support").flatten() for view in views])
    indices = np.random.default_rng(0).integers(len(support), size=MAP_POINT_COUNT)
    xz = state.volume.to_grid(points[indices][None])[0, :, ::2].cpu().numpy()
    axes = Figure(figsize=(6, 4.5), dpi=130).add_axes((0, 0, 1, 1))
    colors = np.array(SUPPORT_COLORS)[support[indices].cpu().numpy()] / 255
    axes.scatter(xz[:, 0], xz[:, 1], s=2, c=colors, linewidths=0)
    extent = [np.percentile(xz, MAP_PERCENTILES, axis=0)]
    extent.append(_draw_cameras(axes, state.volume, state.require_context_cameras(), "input cameras", "#1c2330"))
    if suggested:
        extent.append(_draw_cameras(axes, state.volume, suggested.cameras, "suggested camera", "#00a050"))
    low, high = np.concatenate(extent).min(0), np.concatenate(extent).max(0)
    half_size = 0.58 * max((high - low) / (4, 3)) * np.array([4, 3]) + 1e-6
    (left, bottom), (right, top) = (low + high) / 2 - half_size, (low + high) / 2 + half_size
    axes.set(xlim=(left, right), ylim=(bottom, top), xticks=[], yticks=[])
    axes.legend(loc="lower right", fontsize=9)
    return _rasterize_figure(axes)


def _draw_cameras(axes: Axes, volume: Volume, cameras: Cameras, label: str, color: str) -> np.ndarray:
    """Draw each camera's position and viewing direction, and return the positions."""
    grid_cameras = volume.localize(cameras).to("cpu")
    positions, directions = grid_cameras.position[0, :, ::2].numpy(), grid_cameras.rotation[0, :, ::2, 2].numpy()
    axes.quiver(*positions.T, *directions.T, color=color, scale=22, width=0.003)
    x, z = positions.T
    axes.scatter(x, z, s=30 if len(positions) > 1 else 160, color=color, edgecolors="white", label=label)
    return positions


def _create_axes(x_label: str) -> Axes:
    margins = {"left": 0.13, "bottom": 0.16, "right": 0.96, "top": 0.96}
    axes = Figure(figsize=(4.4, 3.1), dpi=120).subplots(gridspec_kw=margins)
    axes.set_xlabel(x_label)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _rasterize_figure(axes: Axes) -> Image.Image:
    assert isinstance(axes.figure, Figure)
    canvas = FigureCanvasAgg(axes.figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba()))
