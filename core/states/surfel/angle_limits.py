"""Limits each part of an image to the few layers of surfels whose source rays are nearest to its own."""

import math

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from core.geometry.resizing import compute_size_with_area
from core.states.surfel.projection import PIXEL_RADIUS, SurfelCamera, Surfels, compute_squared_angles

# The full image is divided into about this many cells.
CELL_COUNT = 16 * 24
# Squared angles are binned by their logarithm, from this one up to the opposite direction.
MIN_SQUARED_ANGLE, BIN_COUNT = 1e-5, 48


@torch.no_grad()
def compute_angle_limits(
    sample: Surfels, stride: int, camera: SurfelCamera, layer_count: float
) -> Float[Tensor, "row column"]:
    """Return for each cell the squared angle within which surfels cover it `layer_count` times.

    `sample` holds every `stride`th surfel. The result does not depend on which tile of the image `camera` is.
    """
    left, top, right, bottom = camera.bounds
    shape = compute_size_with_area(bottom - top, right - left, CELL_COUNT)
    offset = sample.position - camera.position[:, None]
    x, y, depth = camera.matrix @ offset
    depth = depth.maximum(sample.radius + 1e-6)
    cell_indices, inside_mask = camera.locate_cells(x / depth, y / depth, shape)
    # A surfel stands for one pixel of its source view. One that is very near must not fill its cell alone.
    focal_area = camera.matrix[0].cross(camera.matrix[1], 0) @ camera.matrix[2]
    area = (sample.radius / (PIXEL_RADIUS * depth)).square() * focal_area
    coverage = (area * (stride * math.prod(shape) / ((right - left) * (bottom - top)))).clamp(max=0.5)
    bin_width = math.log(4 / MIN_SQUARED_ANGLE) / (BIN_COUNT - 1)
    bins = (compute_squared_angles(sample, offset) / MIN_SQUARED_ANGLE).clamp_min(1).log() / bin_width
    histogram = coverage.new_zeros(math.prod(shape) * BIN_COUNT)
    weights = coverage * (inside_mask & (depth > sample.radius + 1e-6))
    histogram.index_add_(0, cell_indices * BIN_COUNT + bins.long().clamp(0, BIN_COUNT - 1), weights)
    bin_counts = (histogram.view(1, *shape, BIN_COUNT).cumsum(-1) < layer_count).sum(-1) + 1
    return MIN_SQUARED_ANGLE * (bin_width * functional.max_pool2d(bin_counts.float(), 3, 1, 1)[0]).exp()
