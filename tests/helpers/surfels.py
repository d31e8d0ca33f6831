"""Builders of surfel states."""

import torch

from core import unproject
from core.geometry.projection import compute_ray_directions
from core.states.surfel.state import SurfelState
from tests.helpers.geometry import make_camera, make_volume

SOURCE = make_camera((0, 0, 0), size=(60, 80), focal=60)
TILTED = torch.nn.functional.normalize(torch.tensor([0.4, -0.2, -1.0]), dim=0)
FACING = torch.tensor([0.0, 0, -1])


def compute_plane_depth(cameras, normal, distance):
    """The planar depth of the plane through (0, 0, distance)."""
    offset = normal[2] * distance - cameras.position[0, 0].float() @ normal
    return offset / torch.einsum("k,bvkhw->bvhw", normal, compute_ray_directions(cameras).float())


def pattern(points):
    return 0.5 + 0.4 * (2 * points).sin()


def make_surfel_grid(normal=TILTED, distance=3.0, keep=lambda points: points[2] > 0):
    points = unproject(SOURCE, compute_plane_depth(SOURCE, normal, distance))[0, 0].flatten(1).float()
    points = points[:, keep(points)]
    return points, normal[:, None].expand_as(points), 1.2 * points[2] / 60


def make_surfel_state(*grids, uncertainty=0.07):
    """Surfels seen from the origin, in front of one gray backdrop surfel at depth 10."""
    backdrop = (torch.tensor([[0.0], [0], [10]]), FACING[:, None], torch.tensor([9.0]))
    points, normals, radii = (torch.cat(parts, -1)[None] for parts in zip(*grids, backdrop, strict=True))
    color = pattern(points)
    color[..., -1] = 0.25
    return SurfelState(
        make_volume(),
        density_logits=torch.zeros_like(radii),
        color=color,
        position=points / 0.25,
        sight=torch.nn.functional.normalize(points),
        normal=normals,
        radius=radii / 0.25,
        uncertainty=torch.full_like(radii, uncertainty),
        backdrop=1,
        context_cameras=SOURCE,
    ).validate()


def make_ellipses_and_values(seed, count=60, channels=5, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    centers = torch.rand(count, 2, generator=generator) * 22 - 4
    roots = 2 * torch.randn(count, 2, 2, generator=generator)
    conic = (roots @ roots.mT + 0.3 * torch.eye(2)).inverse().flatten(1)[:, [0, 1, 3]]
    tensors = torch.cat([centers, conic], 1), torch.randn(count, channels, generator=generator)
    return *(t.to(dtype).requires_grad_() for t in tensors), torch.rand(11, 14, generator=generator) < 0.8
