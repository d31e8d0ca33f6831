"""Rotations as quaternions in (w, x, y, z) order."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional


def quaternion_to_matrix(quaternions: Float[Tensor, "*batch 4"]) -> Float[Tensor, "*batch 3 3"]:
    """Return the rotation matrices of `quaternions`, which need not have unit norm."""
    w, x, y, z = (2**0.5 * functional.normalize(quaternions, dim=-1)).unbind(-1)
    rows = [
        (1 - y * y - z * z, x * y - w * z, x * z + w * y),
        (x * y + w * z, 1 - x * x - z * z, y * z - w * x),
        (x * z - w * y, y * z + w * x, 1 - x * x - y * y),
    ]
    return torch.stack([entry for row in rows for entry in row], -1).unflatten(-1, (3, 3))


def matrix_to_quaternion(matrices: Float[Tensor, "*batch 3 3"]) -> Float[Tensor, "*batch 4"]:
    """Return unit quaternions of the rotation `matrices`."""
    xx, xy, xz, yx, yy, yz, zx, zy, zz = matrices.flatten(-2).unbind(-1)
    # Each row is the quaternion times 4 times one of its components. The largest is best conditioned.
    rows = [
        (1 + xx + yy + zz, zy - yz, xz - zx, yx - xy),
        (zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx),
        (xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy),
        (yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz),
    ]
    products = torch.stack([entry for row in rows for entry in row], -1).unflatten(-1, (4, 4))
    best_row = products.diagonal(dim1=-2, dim2=-1).argmax(-1)[..., None, None]
    return functional.normalize(products.take_along_dim(best_row, -2)[..., 0, :], dim=-1)
