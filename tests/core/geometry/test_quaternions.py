"""Quaternion conversions against SciPy."""

import torch
from scipy.spatial.transform import Rotation

from core.geometry.quaternions import matrix_to_quaternion, quaternion_to_matrix

HALF_TURNS = Rotation.from_rotvec(torch.pi * torch.eye(3).double().numpy())
ROTATIONS = Rotation.concatenate([Rotation.random(100, rng=0), HALF_TURNS, Rotation.identity(1)])
MATRICES, QUATERNIONS = (
    torch.from_numpy(ROTATIONS.as_matrix()),
    torch.from_numpy(ROTATIONS.as_quat(scalar_first=True)),
)


def test_a_quaternion_of_any_norm_gives_its_matrix():
    torch.testing.assert_close(quaternion_to_matrix(-3 * QUATERNIONS), MATRICES)


def test_a_matrix_gives_its_quaternion_up_to_sign():
    torch.testing.assert_close(
        (matrix_to_quaternion(MATRICES) * QUATERNIONS).sum(-1).abs(), torch.ones(104).double()
    )
