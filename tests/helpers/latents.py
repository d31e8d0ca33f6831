"""Builders of video latents with known geometry."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from core import LatentLayout, Record, rt_to_poses, unproject
from core.geometry.projection import compute_ray_directions


def make_unreal_rt(yaws, positions_cm=None):
    """Return RT vectors in Unreal's axes, of cameras with zero pitch and roll."""
    rotations = Rotation.from_euler("z", np.reshape(yaws, (-1, 1)), degrees=True).as_matrix().reshape(-1, 9)
    return torch.from_numpy(
        np.hstack([np.zeros((len(rotations), 3)) if positions_cm is None else positions_cm, rotations])
    )


def make_latent_cameras(yaws, positions_cm=None):
    """Return 44x80 cameras with a horizontal field of view of 52.67 degrees."""
    poses = rt_to_poses(make_unreal_rt(yaws, positions_cm), axes="unreal", units_per_metre=100)
    return LatentLayout().cameras(poses[None], 352, 640, horizontal_degrees=52.67)


def make_wall_latents(cameras, depth=5.0, channels=4):
    """Return a smooth unit-variance pattern at the planar `depth`, shaped (B, T, C, H, W)."""
    points = unproject(cameras, torch.as_tensor(depth).expand(1, cameras.count, 44, 80))
    frequencies = 3 * torch.randn(channels, 3, generator=torch.Generator().manual_seed(0)).double()
    return 2**0.5 * torch.einsum("ck,bvkhw->bvchw", frequencies, points).sin().float()


def make_panorama_latents(cameras, channels=4):
    """Return the pattern on a sphere around `cameras`, which is consistent under any pure rotation."""
    return make_wall_latents(cameras, 5 / compute_ray_directions(cameras).norm(dim=2), channels)


def make_record(target, cameras, context, context_cameras, prediction=None, **fields):
    mask = torch.ones_like(target[:, :, 0], dtype=torch.bool)
    return Record(
        target if prediction is None else prediction, target, mask, cameras, context, context_cameras, **fields
    )


def make_panned_record(yaws, context_yaws, **fields):
    cameras, context_cameras = make_latent_cameras(yaws), make_latent_cameras(context_yaws)
    return make_record(
        make_panorama_latents(cameras), cameras, make_panorama_latents(context_cameras), context_cameras, **fields
    )
