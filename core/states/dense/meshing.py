"""Extracts the isosurface of a dense state."""

import torch
from skimage.measure import marching_cubes

from core.errors import UserError
from core.geometry.projection import project
from core.geometry.sampling import sample_grid
from core.records import SceneState, Surface
from core.rendering.renderer import render

# Marching cubes runs on a grid upsampled by this factor, which preserves the curvature of trilinear interpolation.
SUBDIVISION = 2


def extract_isosurface(state: SceneState, whole: bool) -> Surface:
    """Mesh a batch of one on the CPU. `whole` also keeps the faces outside every context view."""
    logits = torch.nn.functional.interpolate(
        state.density_logits[None], scale_factor=SUBDIVISION, mode="trilinear"
    )[0, 0]
    isovalue = _estimate_isovalue(state)
    if not logits.min() < isovalue < logits.max():
        raise UserError("The state has no surface: its density is constant, or no ray reaches opacity 0.5.")
    vertices, faces, _, _ = marching_cubes(
        logits.numpy(), isovalue, gradient_direction="ascent", allow_degenerate=False
    )
    points = state.volume.to_world((torch.from_numpy(vertices.copy())[None] + 0.5) / SUBDIVISION)
    values = state.at(points)
    confidence = None if values.confidence is None else values.confidence[0].numpy()
    surface = Surface(points[0].numpy(), faces, values.color[0].T.numpy(), confidence)
    if whole or state.context_cameras is None:
        return surface
    return surface.select_vertices(project(state.context_cameras, points).visible.any(1)[0].numpy())


def _estimate_isovalue(state: SceneState) -> float:
    """Return the median logit at which the context rays terminate, so that the mesh matches rendered depth."""
    if state.context_cameras is None:
        return 0.0
    rendering = render(state, state.context_cameras.resized(32, 32), ["point", "opacity"])
    points = rendering.require("point").movedim(2, -1)[rendering.require("opacity") > 0.5]
    return float(sample_grid(state.density_logits[None], state.volume.to_grid(points[None])).median())
