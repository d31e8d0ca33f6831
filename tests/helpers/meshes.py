"""Builders of states with a known surface."""

import attrs
import numpy as np
import torch

from core import Cameras, DenseState, Frame, Lens, Volume
from tests.helpers.geometry import make_camera, make_random_state, make_rotation

CENTER, RADIUS = np.array([4e6, -2e6, 7.0]), 0.03


def make_orbit_cameras(angles, distance=0.2, size=(32, 32), focal=80):
    """Return cameras that look at `CENTER`, rotated about the y axis by `angles` in radians."""
    cameras = [
        make_camera(CENTER - distance * np.array([np.sin(angle), 0, np.cos(angle)]), (0, angle, 0), size, focal)
        for angle in angles
    ]
    poses, intrinsics = zip(*((camera.camera_to_world, camera.intrinsics) for camera in cameras), strict=True)
    return Cameras(torch.cat(poses, 1), torch.cat(intrinsics, 1), *size)


def make_frames(cameras):
    """Return a frame without an image for each view of `cameras`."""
    views = zip(cameras.camera_to_world[0].numpy(), cameras.intrinsics[0].numpy(), strict=True)
    return [
        Frame(index, str(index), pose, Lens(intrinsics, cameras.height, cameras.width))
        for index, (pose, intrinsics) in enumerate(views)
    ]


def make_sphere_state(cameras=None, state_type=DenseState):
    """Return a sphere far from the origin in a rotated volume: red with confidence 1 at +x, else blue with 0."""
    cameras = cameras or make_orbit_cameras([0])
    rotation, voxel_size, shape = make_rotation(2), 0.005, (18, 16, 20)
    corner = torch.tensor(CENTER) - voxel_size * rotation @ torch.tensor(shape).double() / 2
    volume = Volume(rotation[None], corner[None], torch.tensor([voxel_size], dtype=torch.float64), shape)
    grid_points = torch.cartesian_prod(*map(torch.arange, shape))[None] + 0.5
    offsets = (volume.to_world(grid_points) - torch.tensor(CENTER)).unflatten(1, shape).float()
    confidence = (offsets[..., 0] > 0).float()
    evidence = make_random_state(1, shape, cameras.count).evidence
    evidence = attrs.evolve(evidence, confidence=confidence, unknown_probability=1 - confidence)
    color = torch.stack([confidence, 0 * confidence, 1 - confidence], 1)
    logits = 2 * (RADIUS - offsets.norm(dim=-1)) / voxel_size
    return state_type(volume, logits, color, evidence=evidence, context_cameras=cameras)
