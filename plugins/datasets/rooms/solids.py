"""Ray intersection, normals and texture coordinates of boxes, ellipsoids and cylinders."""

import math
from typing import Any

import numpy as np

from core.kernels import inlined

type Array = Any
type Vector = tuple[float, float, float]

BOX, ELLIPSOID, CYLINDER = range(3)

# A unit shape, scaled by `half_size`, rotated so that its axes are the rows of `axes`, and moved to `center`.
SOLID = np.dtype(
    [("kind", "i4"), ("center", "f8", 3), ("half_size", "f8", 3), ("axes", "f8", (3, 3)), ("material", "i4")]
)
# A room's first solids are its four walls, floor and ceiling, which cast no shadow inside it.
SHELL_SOLID_COUNT, FLOOR_INDEX = 6, 4


@inlined
def dot(a: Any, b: Any) -> float:
    """Return the inner product of two 3-vectors."""
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inlined
def add_scaled(a: Any, factor: float, b: Any) -> Vector:
    """Return a + factor * b."""
    return a[0] + factor * b[0], a[1] + factor * b[1], a[2] + factor * b[2]


@inlined
def cross(a: Any, b: Any) -> Vector:
    """Return the cross product."""
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inlined
def normalize(a: Vector) -> Vector:
    """Return the unit vector along a nonzero `a`."""
    return add_scaled((0.0, 0.0, 0.0), 1 / math.sqrt(dot(a, a)), a)


@inlined
def _to_unit_shape(solid: Any, vector: Vector) -> Vector:
    axes, half_size = solid.axes, solid.half_size
    return (
        dot(axes[0], vector) / half_size[0],
        dot(axes[1], vector) / half_size[1],
        dot(axes[2], vector) / half_size[2],
    )


@inlined
def _intersect_slab(origin: float, direction: float) -> tuple[float, float]:
    """Return the interval of ray parameters in which one coordinate is in [-1, 1]."""
    inverse_direction = 1 / direction if direction != 0 else 1e30
    return -origin * inverse_direction - abs(inverse_direction), -origin * inverse_direction + abs(
        inverse_direction
    )


@inlined
def _intersect_sphere(origin: Vector, direction: Vector) -> tuple[float, float]:
    """Return the interval of ray parameters inside the unit sphere, which is empty if the ray misses it."""
    a, b = dot(direction, direction) + 1e-30, dot(origin, direction)
    discriminant = b * b - a * (dot(origin, origin) - 1)
    if discriminant < 0:
        return math.inf, -math.inf
    return (-b - math.sqrt(discriminant)) / a, (-b + math.sqrt(discriminant)) / a


@inlined
def intersect_solid(solid: Any, origin: Vector, direction: Vector) -> float:
    """Return the distance from `origin` along a unit `direction` at which a ray enters `solid`, or infinity."""
    offset = add_scaled(origin, -1.0, solid.center)
    if dot(offset, offset) - min(0.0, dot(offset, direction)) ** 2 > dot(solid.half_size, solid.half_size):
        return math.inf
    start, step = _to_unit_shape(solid, offset), _to_unit_shape(solid, direction)
    if solid.kind == ELLIPSOID:
        near, far = _intersect_sphere(start, step)
    else:
        if solid.kind == CYLINDER:
            near, far = _intersect_sphere((start[0], start[1], 0.0), (step[0], step[1], 0.0))
        else:
            x_interval, y_interval = _intersect_slab(start[0], step[0]), _intersect_slab(start[1], step[1])
            near, far = max(x_interval[0], y_interval[0]), min(x_interval[1], y_interval[1])
        z_interval = _intersect_slab(start[2], step[2])
        near, far = max(near, z_interval[0]), min(far, z_interval[1])
    return near if 0 < near <= far else math.inf


@inlined
def compute_surface_attributes(solid: Any, point: Vector) -> tuple[Vector, float, float]:
    """Return the world normal and the texture coordinates, in meters, of a world `point` on `solid`."""
    x, y, z = _to_unit_shape(solid, add_scaled(point, -1.0, solid.center))
    half_size = solid.half_size
    if solid.kind != ELLIPSOID and abs(z) > 1 - 1e-9:
        local_normal, u, v = (0.0, 0.0, z), x * half_size[0], y * half_size[1]
    elif solid.kind != BOX:
        local_normal = (x / half_size[0], y / half_size[1], z / half_size[2] if solid.kind == ELLIPSOID else 0.0)
        u, v = math.atan2(y, x) * half_size[0], z * half_size[2]
    elif abs(x) > abs(y):
        local_normal, u, v = (x, 0.0, 0.0), y * half_size[1], z * half_size[2]
    else:
        local_normal, u, v = (0.0, y, 0.0), x * half_size[0], z * half_size[2]
    normal = add_scaled((0.0, 0.0, 0.0), local_normal[0], solid.axes[0])
    normal = add_scaled(add_scaled(normal, local_normal[1], solid.axes[1]), local_normal[2], solid.axes[2])
    return normalize(normal), u + 17 * solid.center[0], v + 13 * solid.center[1]
