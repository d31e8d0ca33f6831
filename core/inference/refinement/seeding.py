"""Covers a state's surface once with oriented Gaussians, which are small where its color or depth varies."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional

from core.geometry.projection import compute_unprojection_matrices
from core.geometry.quaternions import matrix_to_quaternion
from core.inference.refinement.targets import TargetView
from core.records import COLOR_MARGIN

# Each view is a quadtree whose cells are 2 ** level pixels wide.
LEVEL_COUNT = 5
# A Gaussian's standard deviation along the surface, relative to its cell, and across it, relative to that.
STD_PER_CELL, THICKNESS = 0.55, 0.2
OPACITY_LOGIT = 1.0
# A cell is stretched along its ray by at most this many times its width.
MAX_SLOPE = 4.0
# A split adds up to three cells, and fewer at the edge of a mask. A cell needs this fraction of seed pixels.
CELLS_PER_SPLIT, MIN_CELL_FRACTION = 2.6, 0.2
# The weights, beside RGB, of log depth and of the mask in the variance that splits a cell.
DEPTH_SPLIT_WEIGHT, MASK_SPLIT_WEIGHT = 0.5, 0.1

# The channels of a pyramid level. The first four are the features whose variance splits a cell.
_COLOR, _FEATURES = slice(3), slice(4)
_LOG_DEPTH, _SQUARE, _CONFIDENCE, _UNCERTAINTY, _X, _Y, _MASK = range(3, 10)


class Seeds(NamedTuple):
    """Gaussians without harmonics, the evidence at each, and the lengths that scale its freedom, in voxels."""

    channels: Float[Tensor, "14 gaussian"]
    confidence: Float[Tensor, " gaussian"]
    uncertainty: Float[Tensor, " gaussian"]
    # The width of a pixel of its source view.
    footprint: Float[Tensor, " gaussian"]
    # The width of its cell plus its expected depth error.
    position_unit: Float[Tensor, " gaussian"]

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join `parts`."""
        return cls(*(torch.cat(fields, -1) for fields in zip(*parts, strict=True)))

    def select(self, indices: Tensor) -> Self:
        """Keep the seeds at `indices`."""
        return type(self)(*(field[..., indices] for field in self))


class Quadtrees:
    """The cells of the views' seed pixels, with the squared error that splitting each would remove."""

    def __init__(self, views: Sequence[TargetView]) -> None:
        self._views = [view for view in views if view.seed_mask.any()]
        self._priorities = [_compute_split_priorities(_build_pyramid(view)) for view in self._views]

    def build_seeds(self, count: int) -> Seeds:
        """Return about `count` seeds, and at least the roots. The cells with the most squared error split first."""
        candidates = torch.cat([level[level > 0] for levels in self._priorities for level in levels[1:]])
        root_count = sum(int(levels[-1].count_nonzero()) for levels in self._priorities)
        split_count = min(max(0, int((count - root_count) / CELLS_PER_SPLIT)), len(candidates) - 1)
        threshold = candidates.kthvalue(len(candidates) - split_count).values
        return Seeds.concatenate(
            [_build_leaves(*item, threshold) for item in zip(self._views, self._priorities, strict=True)]
        )


def _build_leaves(
    view: TargetView, priorities: Sequence[Float[Tensor, "_ _"]], threshold: Float[Tensor, ""]
) -> Seeds:
    """Return a seed for each leaf of `view`, after splitting the cells whose priority exceeds `threshold`."""
    pyramid, parts, root_indices = _build_pyramid(view), [], []
    open_mask = torch.ones_like(priorities[-1], dtype=torch.bool)
    for level in reversed(range(LEVEL_COUNT)):
        split_mask = open_mask & (priorities[level] > threshold)
        leaf_mask = open_mask & ~split_mask & (pyramid[level][_MASK] >= MIN_CELL_FRACTION)
        parts.append(_build_seeds(view, pyramid[level], level, leaf_mask))
        row, column = (leaf_mask.nonzero() >> (LEVEL_COUNT - 1 - level)).T
        root_indices.append(row * priorities[-1].shape[1] + column)
        open_mask = split_mask.repeat_interleave(2, 0).repeat_interleave(2, 1)
    # Neighbors in memory are neighbors in space, so a view sees most blocks whole or not at all.
    return Seeds.concatenate(parts).select(torch.cat(root_indices).argsort(stable=True))


def _build_pyramid(view: TargetView) -> list[Float[Tensor, "10 _ _"]]:
    """Return, from single pixels upwards, each cell's means over its masked pixels, and their fraction of it."""
    mask = view.seed_mask
    (height, width), size = mask.shape, 2 ** (LEVEL_COUNT - 1)
    y, x = torch.meshgrid([torch.arange(n, device=mask.device) + 0.5 for n in (height, width)], indexing="ij")
    features = torch.cat([view.color, DEPTH_SPLIT_WEIGHT * view.depth.log()[None]])
    others = [features.square().sum(0), view.confidence, view.uncertainty, x, y, torch.ones_like(x)]
    levels = [
        functional.pad(torch.cat([features, torch.stack(others)]) * mask, (0, -width % size, 0, -height % size))
    ]
    for _ in range(LEVEL_COUNT - 1):
        levels.append(functional.avg_pool2d(levels[-1], 2))
    for level in levels[1:]:
        level[:_MASK] /= level[_MASK].clamp_min(1e-6)
    return levels


def _compute_split_priorities(pyramid: Sequence[Float[Tensor, "10 _ _"]]) -> list[Float[Tensor, "_ _"]]:
    """Return each cell's sum of squared deviations, which is never below that of a cell inside it."""
    priorities = [pyramid[0].new_zeros(()).expand_as(pyramid[0][_MASK])]
    for level, cells in enumerate(pyramid[1:], 1):
        variance = (cells[_SQUARE] - cells[_FEATURES].square().sum(0)).clamp_min(0) + 1e-5
        priorities.append(4**level * cells[_MASK] * (variance + MASK_SPLIT_WEIGHT**2 * (1 - cells[_MASK])))
    return priorities


def _build_seeds(
    view: TargetView, cells: Float[Tensor, "10 _ _"], level: int, leaf_mask: Bool[Tensor, "_ _"]
) -> Seeds:
    """Return a disc for each cell of `leaf_mask`, in the plane that the depth map has there."""
    values, cell_size = cells[:, leaf_mask], 2**level
    unprojection, depth = (
        compute_unprojection_matrices(view.cameras)[0, 0],
        (values[_LOG_DEPTH] / DEPTH_SPLIT_WEIGHT).exp(),
    )
    ray = unprojection @ torch.stack([values[_X], values[_Y], torch.ones_like(depth)])
    pixel_width = view.cameras.intrinsics[0, 0].diagonal()[:2].prod().rsqrt()
    slopes = _compute_log_depth_slopes(view.depth, values[_X].long(), values[_Y].long(), max(2, cell_size))
    slopes = slopes.clamp(-MAX_SLOPE * pixel_width, MAX_SLOPE * pixel_width)
    first, second = ((unprojection[:, axis, None] + slopes[axis] * ray) * (depth * cell_size) for axis in range(2))

    # The principal axes of the parallelogram that the cell covers.
    angle = 0.5 * torch.atan2(2 * (first * second).sum(0), (first.square() - second.square()).sum(0))
    major, minor = angle.cos() * first + angle.sin() * second, angle.cos() * second - angle.sin() * first
    lengths = torch.stack([major, minor]).square().sum(1).sqrt()
    major, minor = major / lengths[0], minor / lengths[1]
    rotation = torch.stack([major, minor, major.cross(minor, 0)], -1).transpose(0, 1)
    channels = [
        view.cameras.position[0, 0, :, None] + ray * depth,
        (STD_PER_CELL * torch.cat([lengths, THICKNESS * lengths[1:]])).log(),
        matrix_to_quaternion(rotation).T,
        torch.full_like(depth, OPACITY_LOGIT)[None],
        values[_COLOR].clamp(COLOR_MARGIN, 1 - COLOR_MARGIN),
    ]
    footprint, uncertainty = depth * pixel_width, values[_UNCERTAINTY]
    return Seeds(
        torch.cat(channels),
        values[_CONFIDENCE],
        uncertainty,
        footprint,
        cell_size * footprint + depth * uncertainty.clamp(max=0.25),
    )


def _compute_log_depth_slopes(
    depth: Float[Tensor, "height width"], column: Tensor, row: Tensor, step: int
) -> Float[Tensor, "2 point"]:
    """Return the change of log depth per pixel along x and y. The gentler side is used, so an edge is no slope."""
    height, width = depth.shape

    def read(dx: int, dy: int) -> Tensor:
        return depth[(row + dy).clamp(0, height - 1), (column + dx).clamp(0, width - 1)].log()

    center, slopes = read(0, 0), []
    for dx, dy in ((step, 0), (0, step)):
        after, before = read(dx, dy) - center, center - read(-dx, -dy)
        slopes.append(torch.where(after.abs() < before.abs(), after, before) * (after * before > 0) / step)
    return torch.stack(slopes)
