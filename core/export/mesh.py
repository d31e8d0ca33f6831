"""Extracts a state's surface as a colored mesh, and exports it as PLY or GLB."""

from pathlib import Path

import attrs
import numpy as np
import torch

from core.errors import UserError
from core.export.depth_fusion import fuse_rendered_depth
from core.export.filtering import EvidenceFilter, measure_support
from core.export.gltf import write_glb
from core.export.ply import name_columns, write_ply
from core.export.poisson import reconstruct_surface
from core.export.view_selection import estimate_up_direction, select_first_item
from core.io import write_output_file
from core.records import SceneState, Surface


@torch.no_grad()
def extract_surface(
    state: SceneState, *, whole: bool = False, min_confidence: float = 0, min_support: int = 0
) -> Surface:
    """Mesh the first batch item of `state`, in the world frame and units of its input.

    A representation without a mesher of its own is meshed from the depth that it renders at its context cameras.
    `whole` asks a representation's own mesher to keep the surface outside every context view. A face is dropped if
    a vertex is below `min_confidence`, in [0, 1], or below `min_support`: 1 is observed, 2 is triangulated.
    """
    state, evidence_filter = select_first_item(state), EvidenceFilter(min_confidence, min_support)
    evidence_filter.validate(state)
    surface = state.extract_mesh(whole=whole) or reconstruct_surface(fuse_rendered_depth(state), state.volume)
    confidence = None if state.evidence is None else surface.confidence
    support = measure_support(state, surface.vertices, confidence)
    surface = attrs.evolve(surface, confidence=confidence, support=support)
    surface = surface.select_vertices(evidence_filter.compute_mask(len(surface.vertices), confidence, support))
    evidence_filter.require_nonempty(len(surface.faces))
    return surface


def export_ply(
    state: SceneState,
    path: str | Path,
    *,
    points: bool = False,
    whole: bool = False,
    min_confidence: float = 0,
    min_support: int = 0,
) -> Surface:
    """Write the result of `extract_surface` to `path` as a binary PLY with float64 coordinates, and return it.

    `points` omits the faces. The other options are those of `extract_surface`.
    """
    _require_suffix(path, ".ply")
    with write_output_file(path) as staged_path:
        surface = extract_surface(state, whole=whole, min_confidence=min_confidence, min_support=min_support)
        properties = name_columns(("x", "y", "z"), surface.vertices.astype(np.float64))
        properties |= name_columns(("red", "green", "blue"), (255 * surface.colors).round().astype(np.uint8))
        write_ply(staged_path, properties | surface.get_evidence_attributes(), None if points else surface.faces)
    return surface


def export_glb(
    state: SceneState,
    path: str | Path,
    *,
    upright: bool = False,
    whole: bool = False,
    min_confidence: float = 0,
    min_support: int = 0,
) -> Surface:
    """Write the result of `extract_surface` to `path` as binary glTF, and return it.

    `upright` centers the mesh and rotates the context cameras' up direction to glTF's +y. Without it the mesh is in
    the world frame of the input. The other options are those of `extract_surface`.
    """
    _require_suffix(path, ".glb")
    up_direction = estimate_up_direction(state.require_context_cameras()) if upright else None
    with write_output_file(path) as staged_path:
        surface = extract_surface(state, whole=whole, min_confidence=min_confidence, min_support=min_support)
        write_glb(staged_path, surface, up_direction)
    return surface


def _require_suffix(path: str | Path, suffix: str) -> None:
    if Path(path).suffix.lower() != suffix:
        raise UserError(f"The output {path} must end in {suffix}.")
