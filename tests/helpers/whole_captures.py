"""Builders of small whole captures with exact depth."""

from functools import cache

import torch

from core import DepthMaps
from plugins.datasets.scenes import generate_capture

HELD_OUT_INDEX = 5
MAGENTA = torch.tensor([1.0, 0, 1])[:, None, None]


@cache
def make_capture(kind="tabletop", frame_count=24, size=(48, 64)):
    """Return the context views, their exact depth, one held-out view and its depth. The sky is at 200 m."""
    capture = generate_capture(kind, 3, frame_count, size)
    context_indices = [index for index in range(frame_count // 2) if index != HELD_OUT_INDEX]
    depth = capture.depth.clamp(max=200)
    return (
        capture.views.select(context_indices),
        depth[:, context_indices],
        capture.views.select([HELD_OUT_INDEX]),
        depth[:, [HELD_OUT_INDEX]],
    )


def make_depth_maps(depth):
    return DepthMaps(depth, 1.02 * depth, torch.full_like(depth, 0.8), torch.full_like(depth, 0.01))


def compute_magenta_fraction(rgb):
    return ((rgb - MAGENTA).abs().amax(-3) < 0.3).float().mean().item()
