"""Writes a mesh as binary glTF 2.0."""

from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from jaxtyping import Float
from scipy.spatial.transform import Rotation
from trimesh.visual.color import srgb_to_linear

from core.export.local_origin import select_local_origin
from core.records import Surface

UNLIT_EXTENSION = "KHR_materials_unlit"


def write_glb(path: Path, surface: Surface, up_direction: Float[np.ndarray, "3"] | None = None) -> None:
    """Write `surface` in its world frame or, given the world's `up_direction`, centered and with that along +y.

    Vertices are float32, so the offset to a distant origin is stored in the node's matrix, which is JSON.
    """
    transform = np.eye(4)
    if up_direction is None:
        origin = transform[:3, 3] = select_local_origin(surface.vertices)
    else:
        origin = np.median(surface.vertices, axis=0)
        transform[:3, :3] = Rotation.align_vectors([0, 1, 0], up_direction)[0].as_matrix()
    # glTF's vertex colors are linear. Eight bits of a linear value would quantize the shadows visibly.
    attributes = {"color": srgb_to_linear(surface.colors).clip(0, 1), **surface.get_evidence_attributes()}
    mesh = trimesh.Trimesh(
        surface.vertices - origin,
        surface.faces,
        vertex_attributes={f"_{name.upper()}": values.astype(np.float32) for name, values in attributes.items()},
        process=False,
    )
    scene = trimesh.Scene()
    scene.add_geometry(mesh, transform=transform)
    path.write_bytes(
        trimesh.exchange.gltf.export_glb(scene, include_normals=False, tree_postprocessor=_add_material)
    )


def _add_material(tree: dict[str, Any]) -> None:
    """Show the vertex colors unlit, since they already hold the lighting of the input images."""
    primitive = tree["meshes"][0]["primitives"][0]
    primitive["attributes"]["COLOR_0"] = primitive["attributes"].pop("_COLOR")
    primitive["material"] = 0
    tree["materials"] = [{"pbrMetallicRoughness": {"metallicFactor": 0}, "extensions": {UNLIT_EXTENSION: {}}}]
    tree["extensionsUsed"] = [UNLIT_EXTENSION]
