"""The shifted flow-matching schedule: noise levels, and their training weights."""

import torch
from jaxtyping import Float
from torch import Tensor

TRAINING_SIGMA_COUNT = 1000


def compute_sigmas(count: int, shift: float) -> Float[Tensor, " level"]:
    """Return `count` sigmas from 1 down to just above 0. A larger shift keeps more of them near 1."""
    uniform = 1 - torch.arange(count, dtype=torch.float64) / count
    return (shift * uniform / (1 + (shift - 1) * uniform)).float()


def compute_training_weights(sigmas: Float[Tensor, " level"]) -> Float[Tensor, " level"]:
    """Return Gaussian weights over the table `sigmas` that are 0 at pure noise and have mean 1."""
    gaussian = (-2 * (sigmas.double() - 0.5).square()).exp()
    gaussian = gaussian - gaussian.min()
    return (gaussian / gaussian.mean()).float()
