"""Vector arithmetic on tuples for Numba, and the decorator of this package's kernels."""

import math
from collections.abc import Callable
from typing import Any

from core.kernels import inlined, serial_kernel
from plugins.datasets.rooms.solids import Array, Vector, add_scaled, dot


def view_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a serial kernel that allocates nothing. Data loaders run views in processes, and captures in threads.

    The kernel and its callees omit Numba's reference counting, whose atomic updates are a third of shading time.
    """
    dispatcher: Any = serial_kernel(function)
    dispatcher.targetoptions["_nrt"] = False
    return dispatcher


@inlined
def scale(a: Any, factor: float) -> Vector:
    """Return factor * a."""
    return factor * a[0], factor * a[1], factor * a[2]


@inlined
def multiply(a: Any, b: Any) -> Vector:
    """Return the element-wise product."""
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@inlined
def normalize(a: Vector) -> Vector:
    """Return the unit vector along `a`, or zero."""
    return scale(a, 1 / math.sqrt(dot(a, a) + 1e-60))


@inlined
def load_vector(matrix: Array, row: int, column: int) -> Vector:
    """Return three consecutive elements of a row, in float64."""
    return scale((matrix[row, column], matrix[row, column + 1], matrix[row, column + 2]), 1.0)


@inlined
def transform(matrix: Array, vector: Vector) -> Vector:
    """Return matrix[:3, :3] @ vector."""
    x, y, z = load_vector(matrix, 0, 0), load_vector(matrix, 1, 0), load_vector(matrix, 2, 0)
    return dot(x, vector), dot(y, vector), dot(z, vector)


@inlined
def transform_transposed(matrix: Array, vector: Vector) -> Vector:
    """Return matrix[:3, :3].T @ vector."""
    total = add_scaled(scale(load_vector(matrix, 0, 0), vector[0]), vector[1], load_vector(matrix, 1, 0))
    return add_scaled(total, vector[2], load_vector(matrix, 2, 0))
