"""3x3 determinants and inverses that a CUDA graph can capture, unlike some `torch.linalg` backends."""

import torch
from jaxtyping import Float
from torch import Tensor


def compute_determinant_3x3(matrices: Float[Tensor, "*batch 3 3"]) -> Float[Tensor, "*batch"]:
    """Return the determinants of `matrices`."""
    if matrices.is_cpu:
        return matrices.det()
    first, second, third = matrices.unbind(-2)
    return (first * second.cross(third, dim=-1)).sum(-1)


def invert_3x3(matrices: Float[Tensor, "*batch 3 3"]) -> Float[Tensor, "*batch 3 3"]:
    """Return the inverses of `matrices`. A singular matrix gives non-finite values, and raises no error."""
    if matrices.is_cpu:
        inverse: Tensor = torch.linalg.inv_ex(matrices).inverse
        return inverse
    cofactors = matrices.roll(-1, -2).cross(matrices.roll(1, -2), dim=-1)
    return (cofactors / (matrices * cofactors).sum(-1, keepdim=True)).mT
