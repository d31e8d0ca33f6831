"""Backward passes through the outputs of a plugin."""

from collections.abc import Mapping

import torch
from torch import Tensor

from core.randomness import fork_seeded_rng

Tensors = dict[str, Tensor]

# Scaling a loss by a factor that is not a power of two scales a true gradient, but changes its rounding errors.
LOSS_SCALES = (0.73, 1.37)
MAX_RELATIVE_ROUNDING_ERROR = 0.01


def reduce_to_scalar(outputs: Mapping[str, Tensor]) -> Tensor:
    """Sum `outputs` under fixed random weights. Shared tensors are skipped, since other losses train them."""
    total = torch.zeros(())
    for name, value in outputs.items():
        if value.requires_grad and not name.startswith("shared "):
            with fork_seeded_rng(0, 0, name):
                weights = torch.rand(value.shape[1:]) + 0.5
            total = total + (value * weights.to(value.device)).mean()
    return total


def compute_gradients(total: Tensor, leaves: Mapping[str, Tensor]) -> Tensors:
    """Return the gradient of `total` for each of `leaves`, or zeros for a leaf that it does not depend on."""
    if not (total.requires_grad and leaves):
        return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
    gradients = torch.autograd.grad(
        total, list(leaves.values()), retain_graph=True, allow_unused=True, materialize_grads=True
    )
    return dict(zip(leaves, gradients, strict=True))


def find_nonzero_gradients(total: Tensor, leaves: Mapping[str, Tensor]) -> Tensors:
    """Return the gradients of `total` that are neither zero nor mere rounding error, by the name of the leaf."""
    gradients = compute_gradients(total, leaves)
    rescaled = {scale: compute_gradients(scale * total, leaves) for scale in LOSS_SCALES}

    def exceeds_rounding_error(name: str) -> bool:
        gradient = gradients[name].double()
        error = max((values[name].double() / scale - gradient).norm() for scale, values in rescaled.items())
        return bool(error < MAX_RELATIVE_ROUNDING_ERROR * gradient.norm())

    return {name: gradient for name, gradient in gradients.items() if exceeds_rounding_error(name)}
