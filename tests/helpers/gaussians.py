"""Builders of Gaussian states."""

import torch

from core import GaussianState, Volume
from tests.helpers.geometry import make_camera, make_rotation

CAMERA = make_camera((0.1, -0.2, -3), (0.05, -0.1, 0.3), size=(37, 45), focal=40)


def make_gaussian_state(seed=0, count=150, degree=2, scale=0.12):
    """Random Gaussians around the world's origin, some outside the frustum of `CAMERA`, in a rotated volume."""
    generator = torch.Generator().manual_seed(seed)

    def sample_normal(*shape):
        return torch.randn(1, *shape, count, generator=generator)

    volume = Volume(
        make_rotation(seed)[None], torch.tensor([[1.0, -2, 0.5]]).double(), torch.tensor([0.5]).double(), (4, 4, 4)
    )
    return GaussianState(
        volume,
        density_logits=1.5 * sample_normal(),
        color=torch.rand(1, 3, count, generator=generator),
        position=volume.to_grid(1.3 * sample_normal(3).mT).mT,
        log_scale=0.7 * sample_normal(3) + torch.tensor(scale / 0.5).log(),
        quaternion=sample_normal(4),
        harmonics=0.2 * sample_normal(3 * ((degree + 1) ** 2 - 1)),
        uncertainty=torch.full((1, count), 0.05),
    ).validate()
