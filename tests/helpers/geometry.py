"""Builders of cameras, volumes and dense states."""

import torch
from scipy.spatial.transform import Rotation

from contracts.samples import sample_state
from core import Cameras, Volume


def make_rotation(seed):
    return torch.from_numpy(Rotation.random(random_state=seed).as_matrix())


def make_volume(shape=(12, 10, 14), voxel=0.25, batch=1):
    """A volume whose corner is the origin and whose axes are the world's."""
    eye = torch.eye(3, dtype=torch.float64).repeat(batch, 1, 1)
    return Volume(eye, eye.new_zeros(batch, 3), eye.new_full((batch,), voxel), shape)


def make_camera(position, turn=(0, 0, 0), size=(9, 13), focal=30.0, skew=0.0):
    pose = torch.eye(4, dtype=torch.float64)
    pose[:3, :3], pose[:3, 3] = torch.from_numpy(Rotation.from_rotvec(turn).as_matrix()), torch.tensor(position)
    intrinsics = pose.new_tensor([[focal, skew, size[1] / 2], [0, 1.1 * focal, size[0] / 2], [0, 0, 1]])
    return Cameras(pose[None, None], intrinsics[None, None], *size)


def make_random_state(batch=2, shape=(7, 5, 6), sources=3, seed=0):
    residual = torch.randn(batch, 4, *shape, generator=torch.Generator().manual_seed(seed))
    return sample_state(make_volume(shape, batch=batch), sources, residual)
