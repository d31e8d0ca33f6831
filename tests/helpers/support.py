"""Builders of surfel states with exact depth and evidence."""

import attrs
import torch

from core import LabelledViews, SurfelEvidence, SurfelState, Views, Volume, unproject
from core.geometry import compute_ray_directions
from core.records import concatenate_records
from tests.helpers.geometry import make_camera

WALL_Z, PANEL_Z, PANEL_HALF_WIDTH = 6.0, 3.0, 0.5


def make_cameras(*poses, size=(45, 60), focal=50.0):
    """Return one batch of views, from (position, rotation vector) pairs."""
    cameras = concatenate_records([make_camera(*pose, size=size, focal=focal) for pose in poses])
    return cameras.map(lambda tensor: tensor.transpose(0, 1))


def render_panel_scene(cameras):
    """Ray cast a vertical strip in front of a wall, for cameras that face +z."""
    direction_z, origin_z = compute_ray_directions(cameras)[:, :, 2], cameras.position[..., 2, None, None]
    panel_depth, wall_depth = ((z - origin_z) / direction_z for z in (PANEL_Z, WALL_Z))
    depth = panel_depth.where(unproject(cameras, panel_depth)[:, :, 0].abs() < PANEL_HALF_WIDTH, wall_depth)
    images = 0.5 + 0.4 * (3 * unproject(cameras, depth)).sin()
    return LabelledViews(Views(images.float(), cameras), depth.float())


def make_exact_state(views, confidence=0.5):
    """Return one surfel for each pixel of `views`, with the provenance of its own view and no completion."""
    cameras = views.views.cameras
    voxel_size = views.depth.median().double()[None] / 10
    volume = Volume(torch.eye(3).double()[None], torch.zeros(1, 3).double(), voxel_size, (16, 16, 16))
    state = SurfelState.build_example(views, volume)
    zeros, confidence = torch.zeros_like(state.radius), torch.full_like(state.radius, confidence)
    evidence = SurfelEvidence(
        confidence=confidence,
        unknown_probability=1 - confidence,
        provenance=torch.eye(cameras.count).repeat_interleave(cameras.height * cameras.width, 1)[None],
        base_density_logits=state.density_logits,
        base_color=state.color,
        density_residual=zeros,
        color_logit_residual=torch.zeros_like(state.color),
        gate=1 - confidence / 2,
        base_position=state.position,
        base_distance=views.depth.flatten(1) / voxel_size.float(),
        base_radius=state.radius,
        distance_residual=zeros,
        radius_residual=zeros,
    )
    return attrs.evolve(state, evidence=evidence, context_cameras=cameras)
