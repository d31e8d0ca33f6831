"""A z-buffer rasterizer in homogeneous coordinates, which needs no clipping and has no near or far plane.

The buffers hold `sample_count` rows for each row of pixels. Those rows' samples are shifted along x so that they
form a rotated grid within the pixel, and the middle row samples the pixel center.
"""

import math

import numpy as np

from core.kernels import inlined
from plugins.datasets.rooms.solids import Array, Vector, add_scaled, cross, dot
from plugins.datasets.scenes.rendering.geometry import Geometry, to_mesh_frame
from plugins.datasets.scenes.rendering.vectors import (
    load_vector,
    multiply,
    scale,
    transform,
    transform_transposed,
    view_kernel,
)

# Of two coplanar surfaces the earlier is drawn in every view, since a later one must be nearer by this factor.
DEPTH_TEST_MARGIN = 1 + 1e-6
# Triangles grow by this many pixels, so that rounding opens no crack along a shared edge.
EDGE_MARGIN = 1e-7


@inlined
def compute_sample_offset(row: int, sample_count: int) -> float:
    """Return the x offset, from the pixel center, of the samples in buffer row `row`."""
    return (2 * row + 1 + sample_count // 2) % sample_count / sample_count - (sample_count // 2) / sample_count


@inlined
def _is_outside_plane(instance: Array, offset: Vector, normal: Vector) -> bool:
    """Test whether the bounding box at `offset` from the camera is behind a plane through the camera."""
    x, y, z = multiply(transform_transposed(instance.rotation, normal), instance.half_size)
    return dot(normal, offset) + abs(x) + abs(y) + abs(z) < 0


@inlined
def _is_outside_frustum(instance: Array, offset: Vector, projection: Array, height: int, width: int) -> bool:
    x, y, w = load_vector(projection, 0, 0), load_vector(projection, 1, 0), load_vector(projection, 2, 0)
    for normal in (x, y, add_scaled(scale(w, width), -1.0, x), add_scaled(scale(w, height), -1.0, y)):
        if _is_outside_plane(instance, offset, normal):
            return True
    return False


@inlined
def _clip_span(edge: Vector, inverse_slope: float, y: float, left: float, right: float) -> tuple[float, float]:
    """Intersect [`left`, `right`] with the x for which dot(edge, (x, y, 1)) >= 0."""
    crossing = -(edge[1] * y + edge[2] + EDGE_MARGIN * (abs(edge[0]) + abs(edge[1]))) * inverse_slope
    return (max(left, crossing), right) if inverse_slope > 0 else (left, min(right, crossing))


@inlined
def _invert_slope(edge: Vector) -> float:
    return 1 / edge[0] if edge[0] != 0 else 1e200


def rasterize(
    geometry: Geometry, position: np.ndarray, projection: np.ndarray, height: int, width: int, sample_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return 1 / z and instance << 32 | triangle at each sample, or 0 and -1 where it sees no surface.

    `projection` maps a world offset from the camera's `position` to homogeneous pixel coordinates.
    """
    inverse_depths = np.zeros((height * sample_count, width), np.float32)
    primitive_ids = np.full(inverse_depths.shape, -1, np.int64)
    projected = np.empty((np.diff(geometry.mesh_offsets[:, 0]).max(), 5))
    sample_x = 0.5 + compute_sample_offset.py_func(np.arange(len(inverse_depths)), sample_count)
    _draw_instances(
        geometry, position, projection, sample_count, sample_x, projected, inverse_depths, primitive_ids
    )
    return inverse_depths, primitive_ids


@view_kernel
def _draw_instances(
    geometry: Array,
    position: Array,
    projection: Array,
    sample_count: int,
    sample_x: Array,
    projected: Array,
    inverse_depths: Array,
    primitive_ids: Array,
) -> None:
    """Draw into the buffers. `projected` is scratch space for the vertices of one instance.

    Its rows are homogeneous pixel coordinates, then the pixel x and buffer row of a vertex in front of the camera.
    """
    instances, vertices, triangles, mesh_offsets = geometry
    row_count, width = inverse_depths.shape
    row_height = 1 / sample_count
    for index in range(len(instances)):
        instance = instances[index]
        offset = add_scaled(instance.center, -1.0, position)
        if _is_outside_frustum(instance, offset, projection, row_count // sample_count, width):
            continue
        x, y, z = to_mesh_frame(instance, offset)
        cull_back_faces = instance.is_closed != 0 and max(abs(x), abs(y), abs(z)) > 1
        origin = transform(projection, offset)
        to_x = multiply(transform_transposed(instance.rotation, load_vector(projection, 0, 0)), instance.half_size)
        to_y = multiply(transform_transposed(instance.rotation, load_vector(projection, 1, 0)), instance.half_size)
        to_w = multiply(transform_transposed(instance.rotation, load_vector(projection, 2, 0)), instance.half_size)
        first_vertex = mesh_offsets[instance.mesh, 0]
        for vertex in range(mesh_offsets[instance.mesh + 1, 0] - first_vertex):
            local = load_vector(vertices, np.uint64(first_vertex + vertex), 0)
            x, y, w = origin[0] + dot(to_x, local), origin[1] + dot(to_y, local), origin[2] + dot(to_w, local)
            projected[vertex, 0], projected[vertex, 1], projected[vertex, 2] = x, y, w
            projected[vertex, 3], projected[vertex, 4] = x / w, y / w * sample_count - 0.5

        for triangle in range(mesh_offsets[instance.mesh, 1], mesh_offsets[instance.mesh + 1, 1]):
            i, j, k = (
                np.uint32(triangles[triangle, 0]),
                np.uint32(triangles[triangle, 1]),
                np.uint32(triangles[triangle, 2]),
            )
            top, bottom = 0.0, row_count - 1.0
            if min(projected[i, 2], projected[j, 2], projected[k, 2]) > 0:
                top = max(top, np.ceil(min(projected[i, 4], projected[j, 4], projected[k, 4]) - EDGE_MARGIN))
                bottom = min(bottom, max(projected[i, 4], projected[j, 4], projected[k, 4]) + EDGE_MARGIN)
                if top > bottom or max(projected[i, 3], projected[j, 3], projected[k, 3]) < 0:
                    continue
                if min(projected[i, 3], projected[j, 3], projected[k, 3]) > width:
                    continue
            elif max(projected[i, 2], projected[j, 2], projected[k, 2]) <= 0:
                continue
            a, b, c = load_vector(projected, i, 0), load_vector(projected, j, 0), load_vector(projected, k, 0)
            inverse_determinant = 1 / dot(a, cross(b, c))
            if not math.isfinite(inverse_determinant) or (cull_back_faces and inverse_determinant > 0):
                continue
            # Each edge function is a barycentric coordinate divided by z, so their sum is 1 / z.
            edge_a, edge_b = scale(cross(b, c), inverse_determinant), scale(cross(c, a), inverse_determinant)
            edge_c = scale(cross(a, b), inverse_determinant)
            plane = add_scaled(add_scaled(edge_a, 1.0, edge_b), 1.0, edge_c)
            slope_a, slope_b, slope_c = _invert_slope(edge_a), _invert_slope(edge_b), _invert_slope(edge_c)
            primitive_id = (index << 32) | triangle
            for row in range(np.uint64(top), np.uint64(bottom) + np.uint64(1)):
                y = (row + 0.5) * row_height
                left, right = _clip_span(edge_a, slope_a, y, 0.0, float(width))
                left, right = _clip_span(edge_b, slope_b, y, left, right)
                left, right = _clip_span(edge_c, slope_c, y, left, right)
                left, right = np.ceil(left - sample_x[row]), right - sample_x[row]
                if not left <= right:
                    continue
                start = plane[0] * sample_x[row] + plane[1] * y + plane[2]
                for column in range(np.uint64(left), np.uint64(right) + np.uint64(1)):
                    inverse_depth = start + plane[0] * np.int32(column)
                    if inverse_depth > DEPTH_TEST_MARGIN * inverse_depths[row, column]:
                        inverse_depths[row, column] = inverse_depth
                        primitive_ids[row, column] = primitive_id
