"""Muon's orthogonalization against the SVD, and the assignment of parameters to optimizers."""

import pytest
import torch

from core.config.schema import OptimizerConfig
from core.training.optimizers import build_optimizers, compute_batched_updates, orthogonalize


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_orthogonalization_approximates_the_polar_factor(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    in_basis = left.T @ orthogonalize(matrix) @ right.T
    torch.testing.assert_close(in_basis, in_basis.diagonal().diag(), atol=1e-4, rtol=0)
    assert ((in_basis.diagonal() > 0.65) & (in_basis.diagonal() < 1.25)).all()


@pytest.mark.parametrize(("algorithm", "counts"), [("muon", [1, 3]), ("adamw", [0, 4])])
def test_every_parameter_has_one_optimizer(algorithm, counts):
    module = torch.nn.Sequential(torch.nn.Conv3d(8, 8, 3), torch.nn.Linear(8, 4))
    optimizers = build_optimizers(module, OptimizerConfig(algorithm=algorithm))
    assert [len(optimizer.param_groups[0]["params"]) for optimizer in optimizers.values()] == counts


def test_batched_updates_keep_their_order_and_have_about_unit_rms():
    generator = torch.Generator().manual_seed(0)
    shapes = [(8, 4, 3, 3), (40, 8), (8, 4, 3, 3), (8, 40)]
    directions = [10.0**index * torch.randn(shape, generator=generator) for index, shape in enumerate(shapes)]
    for direction, update in zip(directions, compute_batched_updates(directions), strict=True):
        left, _, right = torch.linalg.svd(direction.flatten(1), full_matrices=False)
        assert (update.shape, update.dtype) == (direction.shape, torch.float32)
        assert torch.cosine_similarity(update.flatten(), (left @ right).flatten(), 0) > 0.97
        assert 0.65 < update.square().mean().sqrt() < 1.25
