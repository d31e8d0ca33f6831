"""Arithmetic on 3-tuples inside kernels. Each component is a number or a SIMD vector."""

from typing import Any

from core.kernels.dispatch import inlined
from core.kernels.simd import where


@inlined
def clamp(value: Any, low: Any, high: Any) -> Any:
    """Limit `value` to [`low`, `high`]. NaN gives `low`."""
    value = where(value > low, value, low)
    return where(value < high, value, high)


@inlined
def add3(first: Any, second: Any) -> tuple[Any, ...]:
    """Return the sum of two vectors."""
    return first[0] + second[0], first[1] + second[1], first[2] + second[2]


@inlined
def scale3(vector: Any, factor: Any) -> tuple[Any, ...]:
    """Return `vector` times `factor`."""
    return vector[0] * factor, vector[1] * factor, vector[2] * factor


@inlined
def dot3(first: Any, second: Any) -> Any:
    """Return the dot product."""
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]


@inlined
def cross3(first: Any, second: Any) -> tuple[Any, ...]:
    """Return the cross product."""
    (a, b, c), (x, y, z) = first, second
    return b * z - c * y, c * x - a * z, a * y - b * x
