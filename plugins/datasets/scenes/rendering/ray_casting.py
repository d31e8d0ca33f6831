"""Exact intersection of arbitrary rays with a scene's triangles."""

import math

import numpy as np

from core.kernels import inlined
from plugins.datasets.rooms.solids import Array, Vector, add_scaled, cross, dot
from plugins.datasets.scenes.rendering.geometry import to_mesh_frame
from plugins.datasets.scenes.rendering.vectors import load_vector, view_kernel

# The bounding volume hierarchy has two levels: instances, and clusters of this many consecutive triangles.
CLUSTER_SIZE = 32
# Boxes and triangles grow by this fraction, so that rounding opens no crack along a shared edge.
MARGIN = 1e-6


@inlined
def _intersects_box(low: Vector, high: Vector, origin: Vector, direction: Vector, max_distance: float) -> bool:
    entry, departure = 0.0, max_distance
    for axis in range(3):
        inverse = 1 / direction[axis] if direction[axis] != 0 else 1e200
        first, second = (
            (low[axis] - MARGIN - origin[axis]) * inverse,
            (high[axis] + MARGIN - origin[axis]) * inverse,
        )
        entry, departure = max(entry, min(first, second)), min(departure, max(first, second))
    return entry <= departure


@inlined
def intersect_plane(a: Vector, b: Vector, c: Vector, origin: Vector, direction: Vector) -> Vector:
    """Return the ray parameter at the plane of a triangle, and the barycentric weights of `b` and `c` there."""
    first_edge, second_edge, offset = add_scaled(b, -1.0, a), add_scaled(c, -1.0, a), add_scaled(origin, -1.0, a)
    normal, moment = cross(first_edge, second_edge), cross(offset, direction)
    inverse = -1 / dot(direction, normal)
    return dot(offset, normal) * inverse, dot(second_edge, moment) * inverse, -dot(first_edge, moment) * inverse


def compute_cluster_bounds(geometry: Array) -> np.ndarray:
    """Return the minimum and maximum corner of each cluster, as rows of 6, in its meshes' coordinates."""
    first_vertices = geometry.mesh_offsets[:-1, 0].repeat(np.diff(geometry.mesh_offsets[:, 1]))
    corners = geometry.vertices[geometry.triangles + first_vertices[:, None], :3].reshape(-1, 3)
    starts = np.arange(0, len(corners), 3 * CLUSTER_SIZE)
    return np.hstack([np.minimum.reduceat(corners, starts), np.maximum.reduceat(corners, starts)])


@view_kernel
def intersect_rays(geometry: Array, bounds: Array, origins: Array, directions: Array, distances: Array) -> None:
    """Fill `distances` with the least t > 0 at which origin + t * direction is on a surface, or infinity."""
    instances, vertices, triangles, mesh_offsets = geometry
    for ray in range(len(origins)):
        nearest, world_direction = math.inf, load_vector(directions, ray, 0)
        for index in range(len(instances)):
            instance = instances[index]
            origin = to_mesh_frame(instance, add_scaled(load_vector(origins, ray, 0), -1.0, instance.center))
            direction = to_mesh_frame(instance, world_direction)
            if not _intersects_box((-1.0, -1.0, -1.0), (1.0, 1.0, 1.0), origin, direction, nearest):
                continue
            first_vertex = mesh_offsets[instance.mesh, 0]
            start, end = mesh_offsets[instance.mesh, 1], mesh_offsets[instance.mesh + 1, 1]
            for cluster in range(start // CLUSTER_SIZE, (end - 1) // CLUSTER_SIZE + 1):
                low, high = load_vector(bounds, cluster, 0), load_vector(bounds, cluster, 3)
                if not _intersects_box(low, high, origin, direction, nearest):
                    continue
                for triangle in range(max(start, cluster * CLUSTER_SIZE), min(end, (cluster + 1) * CLUSTER_SIZE)):
                    a = load_vector(vertices, first_vertex + triangles[triangle, 0], 0)
                    b = load_vector(vertices, first_vertex + triangles[triangle, 1], 0)
                    c = load_vector(vertices, first_vertex + triangles[triangle, 2], 0)
                    distance, u, v = intersect_plane(a, b, c, origin, direction)
                    if 0 < distance < nearest and min(u, v, 1 - u - v) >= -1e-9:
                        nearest = distance
        distances[ray] = nearest
