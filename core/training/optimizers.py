"""Muon for weight matrices, and AdamW for the other parameters.

torch's own Muon rejects convolution kernels, and always iterates in bf16, which is slow on most CPUs.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from core.config.schema import OptimizerConfig
from core.kernels.dispatch import can_fuse
from core.training.graphs import CudaGraphCache

MOMENTUM = 0.9
# Matrices with a shorter side are output heads, whose rows should not be forced to equal update norms.
MIN_MATRIX_SIDE = 8
# A quintic Newton-Schulz iteration that maps singular values in (0, 1] to about 1 (Jordan et al., Muon, 2024).
LINEAR_COEFFICIENT, CUBIC_COEFFICIENT, QUINTIC_COEFFICIENT = 3.4445, -4.775, 2.0315
NEWTON_SCHULZ_ITERATIONS = 5
# The typical RMS of an AdamW update per unit of learning rate. Matching it lets both share one learning rate.
UPDATE_RMS = 0.2


def orthogonalize(matrices: Float[Tensor, "*batch rows columns"]) -> Float[Tensor, "*batch rows columns"]:
    """Keep the singular vectors of `matrices`, and bring their singular values near 1."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalize(matrices.mT).mT
    matrices = matrices / matrices.norm(dim=(-2, -1), keepdim=True).clamp_min(1e-12)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = matrices @ matrices.mT
        polynomial = CUBIC_COEFFICIENT * gram + QUINTIC_COEFFICIENT * gram @ gram
        matrices = LINEAR_COEFFICIENT * matrices + polynomial @ matrices
    return matrices


def compute_update_scale(matrix: Tensor) -> float:
    """Return the factor that gives the orthogonalized `matrix`, flattened after its first axis, unit RMS."""
    return float(max(len(matrix), matrix.numel() // len(matrix)) ** 0.5)


def compute_batched_updates(directions: Sequence[Tensor]) -> list[Tensor]:
    """Orthogonalize `directions` in bf16, in one batch for each shape, and scale them to unit RMS."""
    indices_by_shape, updates = defaultdict(list), dict[int, Tensor]()
    for index, direction in enumerate(directions):
        indices_by_shape[direction.shape].append(index)
    for indices in indices_by_shape.values():
        batch = torch.stack([directions[index] for index in indices])
        orthogonal = orthogonalize(batch.flatten(2).bfloat16()).reshape_as(batch)
        updates.update(zip(indices, batch.copy_(orthogonal).mul_(compute_update_scale(batch[0])), strict=True))
    return [updates[index] for index in range(len(directions))]


class Muon(Optimizer):
    """Nesterov momentum with an orthogonalized update and decoupled weight decay."""

    def __init__(self, parameters: Iterable[dict[str, Any]], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        self._graphs = CudaGraphCache()

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update every parameter that has a gradient."""
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                self._update_parameters(parameters, group["lr"], group["weight_decay"])

    def _update_parameters(self, parameters: list[Any], learning_rate: float, weight_decay: float) -> None:
        for parameter in parameters:
            if "momentum" not in self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in parameters]
        momenta = [self.state[parameter]["momentum"] for parameter in parameters]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        directions = torch._foreach_lerp(gradients, momenta, MOMENTUM)
        torch._foreach_mul_(parameters, 1 - learning_rate * weight_decay)
        step_size = learning_rate * UPDATE_RMS
        if parameters[0].is_cuda:
            if can_fuse(directions[0]):
                updates = self._graphs.run(compute_batched_updates, directions)
            else:
                updates = compute_batched_updates(directions)
            torch._foreach_sub_(parameters, updates, alpha=step_size)
            return
        for parameter, direction in zip(parameters, directions, strict=True):
            update = orthogonalize(direction.flatten(1)).reshape_as(parameter)
            parameter.sub_(update, alpha=step_size * compute_update_scale(parameter))


def build_optimizers(module: nn.Module, config: OptimizerConfig) -> dict[str, Optimizer]:
    """Assign each parameter of `module` to Muon or AdamW, as `config.algorithm` specifies."""

    def uses_muon(parameter: Tensor) -> bool:
        is_matrix = parameter.ndim > 1 and min(parameter.flatten(1).shape) >= MIN_MATRIX_SIDE
        return config.algorithm == "muon" and is_matrix

    muon_parameters = [parameter for parameter in module.parameters() if uses_muon(parameter)]
    adamw_parameters = [parameter for parameter in module.parameters() if not uses_muon(parameter)]
    options: dict[str, Any] = {"lr": config.learning_rate, "weight_decay": config.weight_decay}
    return {
        "muon": Muon([{"params": muon_parameters}], **options),
        "adamw": AdamW([{"params": adamw_parameters}], betas=(0.9, 0.99), fused=True, **options),
    }
