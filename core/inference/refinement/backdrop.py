"""A distant shell of Gaussians that gives a plausible color in every direction that no surface covers."""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from core.geometry.projection import compute_ray_directions
from core.geometry.sphere import compute_fibonacci_directions
from core.inference.refinement.seeding import Seeds
from core.inference.refinement.targets import TargetView
from core.records import COLOR_MARGIN

GAUSSIAN_COUNT = 1024
# The shell's radius is at least this many times the median distance of the surface, so viewers stay inside it.
MIN_RELATIVE_RADIUS = 30
# Each view contributes this many cells along each side.
CELL_COUNT = 12


def build_backdrop(views: Sequence[TargetView], positions: Float[Tensor, "3 surface"]) -> Seeds:
    """Enclose `positions` in a shell whose color is that of the far parts of `views` in nearby directions."""
    directions = compute_fibonacci_directions(GAUSSIAN_COUNT).to(positions)
    totals = positions.new_zeros(4, GAUSSIAN_COUNT)
    for view in views:
        rays = functional.normalize(
            compute_ray_directions(view.cameras.resized(CELL_COUNT, CELL_COUNT))[0, 0], dim=0
        )
        weight = (view.valid_mask * view.depth).clamp(max=10 / view.depth.reciprocal().mean()) + 1e-6
        cells = functional.adaptive_avg_pool2d(torch.cat([view.color * weight, weight[None]]), CELL_COUNT)
        totals += cells.flatten(1) @ (1.003 - rays.flatten(1).T @ directions) ** -2.5
    center = torch.cat([view.cameras.position[0] for view in views]).mean(0)[:, None]
    distance = (positions - center).square().sum(0).sqrt()
    radius = max(1.5 * float(distance.max()), MIN_RELATIVE_RADIUS * float(distance.median()))
    spacing, ones = radius * math.sqrt(4 * math.pi / GAUSSIAN_COUNT), torch.ones_like(directions[0])
    channels = [
        center + radius * directions,
        (math.log(0.8 * spacing) * ones).expand(3, -1),
        torch.cat([ones[None], 0 * directions, 4 * ones[None]]),
        (totals[:3] / totals[3]).clamp(COLOR_MARGIN, 1 - COLOR_MARGIN),
    ]
    return Seeds(torch.cat(channels), 0 * ones, ones, spacing * ones, spacing * ones)
