"""Ground-truth depth and normals, with missing values replaced by finite ones and masked."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from core.geometry.rays import cast_rays
from core.records import LabelledViews, Volume


class DepthLabels(NamedTuple):
    """Finite, positive depth, and where the true surface lies relative to the volume.

    A valid pixel is neither `inside` nor `beyond` if its ray misses the volume or terminates in front of it.
    """

    depth: Float[Tensor, "batch view height width"]
    valid_mask: Bool[Tensor, "batch view height width"]
    inside: Bool[Tensor, "batch view height width"]
    beyond: Bool[Tensor, "batch view height width"]


def get_valid_depth(
    labels: LabelledViews,
) -> tuple[Float[Tensor, "batch view height width"], Bool[Tensor, "batch view height width"]]:
    """Return the planar depth of `labels` in world units, with 1 where it is missing, and its valid mask."""
    depth = (torch.zeros_like(labels.views.images[:, :, 0]) if labels.depth is None else labels.depth).float()
    valid_mask = _compute_valid_mask(depth, labels)
    return torch.where(valid_mask, depth, 1), valid_mask


def classify_depth_labels(labels: LabelledViews, volume: Volume | None) -> DepthLabels:
    """Classify the depth of `labels` against `volume`. If `volume` is None, every valid pixel is inside."""
    depth, valid_mask = get_valid_depth(labels)
    if volume is None:
        return DepthLabels(depth, valid_mask, valid_mask, torch.zeros_like(valid_mask))
    rays = cast_rays(volume.localize(labels.views.cameras), volume.shape)
    scale = volume.voxel_size[:, None].float()
    entry_depth, exit_depth = (
        (rays.compute_depth(distance) * scale).view_as(depth) for distance in (0, rays.segments.length)
    )
    intersects = valid_mask & (exit_depth > 0)
    return DepthLabels(
        depth,
        valid_mask,
        intersects & (depth >= entry_depth) & (depth <= exit_depth),
        intersects & (depth > exit_depth),
    )


def get_valid_normals(
    labels: LabelledViews,
) -> tuple[Float[Tensor, "batch view 3 height width"], Bool[Tensor, "batch view height width"]]:
    """Return the unit world normals of `labels`, with 0 where they are missing, and their valid mask."""
    normal = (torch.zeros_like(labels.views.images) if labels.normal is None else labels.normal).float()
    length = normal.square().sum(2).sqrt()
    valid_mask = _compute_valid_mask(length, labels)
    return torch.where(valid_mask[:, :, None], normal / length[:, :, None], 0), valid_mask


def _compute_valid_mask(
    magnitude: Float[Tensor, "batch view height width"], labels: LabelledViews
) -> Bool[Tensor, "batch view height width"]:
    return magnitude.isfinite() & (magnitude > 0) & labels.valid_mask
