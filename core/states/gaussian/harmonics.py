"""The real spherical harmonics of degrees 1 to 3, with the order and signs of 3D Gaussian splatting."""

import math
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from core.geometry.sphere import compute_fibonacci_directions

# The number of coefficients above degree 0, for each degree.
COEFFICIENT_COUNTS = (0, 3, 8, 15)

_K1, _K2A, _K2B, _K2C, _K3A, _K3B, _K3C, _K3D, _K3E = (
    np.float32(math.sqrt(ratio / math.pi))
    for ratio in (3 / 4, 15 / 4, 5 / 16, 15 / 16, 35 / 32, 105 / 4, 21 / 32, 7 / 16, 105 / 16)
)
_ONE, _THREE, _FIVE = map(np.float32, (1, 3, 5))


def evaluate_basis(x: Any, y: Any, z: Any) -> tuple[Any, ...]:
    """Return the 15 basis functions at the unit vector (`x`, `y`, `z`): tensors, or in a kernel SIMD vectors."""
    xx, yy, zz = x * x, y * y, z * z
    return (
        y * -_K1,
        z * _K1,
        x * -_K1,
        x * y * _K2A,
        y * z * -_K2A,
        (zz * _THREE - _ONE) * _K2B,
        x * z * -_K2A,
        (xx - yy) * _K2C,
        y * (xx * _THREE - yy) * -_K3A,
        x * y * z * _K3B,
        y * (zz * _FIVE - _ONE) * -_K3C,
        z * (zz * _FIVE - _THREE) * _K3D,
        x * (zz * _FIVE - _ONE) * -_K3C,
        z * (xx - yy) * _K3E,
        x * (xx - yy * _THREE) * -_K3A,
    )


def compute_basis(directions: Float[Tensor, "3 direction"], count: int) -> Float[Tensor, "coefficient direction"]:
    """Return the first `count` basis functions at the unit `directions`."""
    return torch.stack(evaluate_basis(*directions))[:count]


def rotate_harmonics(
    coefficients: Float[Tensor, "coefficient channel"], rotation: Float[Tensor, "3 3"]
) -> Float[Tensor, "coefficient channel"]:
    """Return coefficients that give at `rotation @ direction` what `coefficients` give at `direction`."""
    # Each degree is closed under rotation, so a least-squares fit on any well-spread directions is exact.
    directions = compute_fibonacci_directions(64).to(rotation)
    original, rotated = (
        compute_basis(values, len(coefficients)).T for values in (directions, rotation @ directions)
    )
    return (torch.linalg.pinv(rotated) @ original).to(coefficients) @ coefficients
