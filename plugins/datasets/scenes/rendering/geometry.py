"""The arrays that describe a scene's surfaces."""

from typing import NamedTuple

import numpy as np

from core.kernels import inlined
from plugins.datasets.rooms.solids import Array, Vector
from plugins.datasets.scenes.rendering.vectors import transform_transposed

# A copy of a mesh: world = center + rotation @ (half_size * mesh position).
INSTANCE = np.dtype(
    [
        ("center", "f8", 3),
        ("half_size", "f8", 3),
        ("rotation", "f8", (3, 3)),
        ("mesh", "i4"),
        ("material", "i4"),
        ("brightness", "f4"),  # a factor on the albedo
        ("is_closed", "i4"),  # of the mesh, so that its back faces are hidden from outside
        ("is_backdrop", "i4"),  # a ground, wall or ceiling, which casts no shadow
    ]
)


class Geometry(NamedTuple):
    """Instances, and the concatenated meshes that they refer to.

    Mesh `m` has the vertices from `mesh_offsets[m, 0]` and the triangles from `mesh_offsets[m, 1]`, up to those of
    mesh `m + 1`. A triangle's indices are relative to its mesh's first vertex.
    """

    instances: np.ndarray
    vertices: np.ndarray
    triangles: np.ndarray
    mesh_offsets: np.ndarray


@inlined
def to_mesh_frame(instance: Array, vector: Vector) -> Vector:
    """Convert a world offset or direction to the coordinates of an instance's mesh."""
    x, y, z = transform_transposed(instance.rotation, vector)
    return x / instance.half_size[0], y / instance.half_size[1], z / instance.half_size[2]
