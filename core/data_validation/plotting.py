"""Plots the cameras and triangulated points of captures."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from core.captures.capture import frame_cameras
from core.data_validation.inspection import Inspection

MAX_PLOTTED_CAMERAS, MAX_PLOTTED_POINTS = 200, 20_000
# The image corners in homogeneous uv, and a frustum's edges as one polyline over its apex (0) and those corners.
CORNERS, POLYLINE = ((0, 0, 1), (1, 0, 1), (1, 1, 1), (0, 1, 1)), (0, 1, 2, 0, 3, 4, 0, 1, 4, 3, 2)
# Each panel's horizontal and vertical axis, in the middle camera's frame.
PANEL_AXES = {"top view": np.array([[1, 0, 0], [0, 0, 1]]), "side view": np.array([[0, 0, 1], [0, -1, 0]])}


def plot_cameras(inspections: Mapping[str, Inspection]) -> Figure:
    """Return a row of panels for each of `inspections`. Colors run from the first frame (purple) to the last."""
    figure = Figure(figsize=(9, 4 * len(inspections)), dpi=110, layout="constrained")
    rows = figure.subplots(len(inspections), len(PANEL_AXES), squeeze=False)
    for (name, inspection), row in zip(inspections.items(), rows, strict=True):
        frusta, points = _build_geometry(inspection)
        for (title, axes), panel in zip(PANEL_AXES.items(), row, strict=True):
            _draw_panel(panel, frusta @ axes.T, points @ axes.T)
            panel.set_title(f"{name}, {title}", parse_math=False)
    return figure


def _build_geometry(inspection: Inspection) -> tuple[np.ndarray, np.ndarray]:
    """Return frustum polylines and points in the middle camera's axes, because formats define no up direction."""
    frames = (inspection.validation or inspection.capture).frames
    cameras = frame_cameras(frames[:: -(-len(frames) // MAX_PLOTTED_CAMERAS)], (1, 1))
    poses, intrinsics = cameras.camera_to_world[0].numpy(), cameras.intrinsics[0].numpy()
    origin, axes = poses[:, :3, 3].mean(0), poses[len(poses) // 2, :3, :3]
    points = inspection.validation.points.positions - origin if inspection.validation else np.empty((0, 3))
    if len(points):
        # A few distant points would shrink everything else.
        points = points[:: -(-len(points) // MAX_PLOTTED_POINTS)]
        distances = np.linalg.norm(points, axis=1)
        points = points[distances < 3 * np.median(distances)]
    apexes = poses[:, None, :3, 3] - origin
    frustum_depth = 0.06 * (np.ptp(np.vstack([apexes[:, 0], points]), axis=0).max() or 1)
    corners = np.array(CORNERS) @ (poses[:, :3, :3] @ np.linalg.inv(intrinsics)).swapaxes(1, 2)
    return np.hstack([apexes, apexes + frustum_depth * corners])[:, POLYLINE] @ axes, points @ axes


def _draw_panel(panel: Axes, frusta: np.ndarray, points: np.ndarray) -> None:
    panel.plot(*points.T, ".", color="gray", markersize=1, zorder=1)
    panel.add_collection(LineCollection(list(frusta), array=np.arange(len(frusta)), linewidths=0.8))
    panel.set_aspect("equal", "datalim")
    panel.autoscale_view()
