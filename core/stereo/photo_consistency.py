"""The matching cost of each pixel against its source views at each depth: a reference and its fused kernel."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numba import prange
from torch import Tensor

from core.geometry.projection import compute_frustum_mask, compute_pixel_centers
from core.geometry.sampling import sample_images
from core.kernels.dispatch import Kernel, inlined, is_in_frustum, kernel, locate_sample
from core.kernels.simd import (
    SIMD_WIDTH,
    WARP_SIZE,
    copy_with_simd_padding,
    get_warp_lane,
    get_warp_size,
    load,
    reduce_add,
    reduce_warp_sum,
    sqrt,
    where,
)
from core.stereo.source_views import SourceViewIndices

# Both costs are truncated, so that an occluded view counts no more than any other mismatch.
MAX_COLOR_DIFFERENCE = 0.3
MAX_COSINE_DISTANCE = 0.7
COLOR_WEIGHT = 0.2
# The cost is the square root of the cosine distance, so that small shifts register. This keeps the root smooth.
COSINE_EPSILON = 1e-3
# The prior cost is this fraction of its ray's mean cost, and has the weight of this many views.
PRIOR_COST_FRACTION = 0.8
PRIOR_VIEW_COUNT = 0.25


def compute_cosine_cost(cosine: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Convert the `cosine` of two descriptors to a cost in [0, 1]."""
    return ((1 + COSINE_EPSILON - cosine) / MAX_COSINE_DISTANCE).clamp(0, 1).sqrt()


def compute_mean_with_prior(
    cost_sum: Float[Tensor, "*ray depth"], view_count: Tensor
) -> Float[Tensor, "*ray depth"]:
    """Return `cost_sum / view_count`, shrunk toward a prior that defines the depths that no source view sees."""
    prior = PRIOR_COST_FRACTION * cost_sum.sum(-1, keepdim=True) / view_count.sum(-1, keepdim=True).clamp_min(1)
    return (cost_sum + prior * PRIOR_VIEW_COUNT) / (view_count + PRIOR_VIEW_COUNT)


def compute_matching_cost_reference(
    features: Float[Tensor, "batch view 12 height width"],
    source_indices: SourceViewIndices,
    matrices: Float[Tensor, "batch view source 3 4"],
    depths: Float[Tensor, "batch view depth"],
) -> Float[Tensor, "batch view height width depth"]:
    """Average the truncated RGB difference and descriptor cosine distance over the source views that see a point.

    `features` is RGB followed by the descriptor. `matrices` map (column * z, row * z, z, 1) in a reference view
    to the homogeneous pixel in each of its source views.
    """
    _, view_count, _, height, width = features.shape
    pixels = compute_pixel_centers(height, width, features)
    costs, batch_indices = [], torch.arange(len(features), device=features.device)[:, None]
    for view in range(view_count):
        matrix = matrices[:, view]
        points = (matrix[..., :3] @ pixels)[..., None] * depths[:, view, None, None, None] + matrix[..., 3:, None]
        x, y, z = points.flatten(3).unbind(2)
        visible = compute_frustum_mask(x, y, z, height, width)
        uv = torch.stack([x / width, y / height], -1) / torch.where(visible, z, 1)[..., None]
        source = sample_images(features[batch_indices, source_indices[:, view]], uv).unflatten(
            -1, (height * width, -1)
        )
        reference = features[:, view, None].flatten(3)[..., None]

        difference = (source[:, :, :3] - reference[:, :, :3]).abs().sum(2)
        cosine = (source[:, :, 3:] * reference[:, :, 3:]).sum(2) * source[:, :, 3:].square().sum(2).rsqrt()
        color_cost = (difference / MAX_COLOR_DIFFERENCE).clamp(max=1)
        cost = torch.where(visible, torch.lerp(compute_cosine_cost(cosine), color_cost, COLOR_WEIGHT).flatten(2), 0)
        cost_sum, count = (values.sum(1).unflatten(-1, (height, width, -1)) for values in (cost, visible))
        costs.append(compute_mean_with_prior(cost_sum, count))
    return torch.stack(costs, 1)


def compute_matching_cost_fused(
    features: Float[Tensor, "batch view 12 height width"],
    source_indices: SourceViewIndices,
    matrices: Float[Tensor, "batch view source 3 4"],
    depths: Float[Tensor, "batch view depth"],
) -> Float[Tensor, "batch view height width depth"]:
    """Compute `compute_matching_cost_reference` without per-pair tensors and without gradients."""
    images = copy_with_simd_padding(features.movedim(2, -1))
    cost = features.new_empty(*images.shape[:-1], depths.shape[-1])
    color_mask = (torch.arange(SIMD_WIDTH, device=features.device) < 3).float()
    for item in zip(images.flatten(2), source_indices, matrices, depths, cost, strict=True):
        _sweep(cost.shape[1:-1].numel(), *item, color_mask)
    return cost


# The kernel's arithmetic is the four stages below. The two schedules at the end only order the calls.

_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)


@inlined
def _load_matrix(matrix: Any) -> tuple[Any, ...]:
    """Copy a 3x4 matrix to a tuple, which no store can alias."""
    a, b, c = matrix[0], matrix[1], matrix[2]
    return a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3], c[0], c[1], c[2], c[3]


@inlined
def _project_point(m: Any, uz: Any, vz: Any, depth: Any, height: int, width: int) -> tuple[Any, ...]:
    """Return 1 if the point is in the source frustum, the index of its upper left pixel, and bilinear weights."""
    x, y = m[0] * uz + m[1] * vz + m[2] * depth + m[3], m[4] * uz + m[5] * vz + m[6] * depth + m[7]
    z = m[8] * uz + m[9] * vz + m[10] * depth + m[11]
    visibility = np.float32(is_in_frustum(x, y, z, height, width))
    (column, weight_x), (row, weight_y) = locate_sample(x / z, width), locate_sample(y / z, height)
    return visibility, np.uint32(row) * np.uint32(width) + np.uint32(column), weight_x, weight_y


@inlined
def _compare_features(
    reference: Any, source: Any, pixel: Any, weight_x: Any, weight_y: Any, width: int, color_mask: Any
) -> tuple[Any, ...]:
    """Sample `source` bilinearly. Return the RGB difference, the descriptors' dot product and the squared norm."""
    pixel_stride, row_stride = np.uint64(SIMD_WIDTH), np.uint64(width * SIMD_WIDTH)
    top = np.uint64(pixel) * pixel_stride
    bottom = top + row_stride
    upper = (_ONE - weight_x) * load(source, top) + weight_x * load(source, top + pixel_stride)
    lower = (_ONE - weight_x) * load(source, bottom) + weight_x * load(source, bottom + pixel_stride)
    sample = upper + weight_y * (lower - upper)
    descriptor, difference = sample - color_mask * sample, color_mask * abs(sample - reference)
    sums = reduce_add((difference, descriptor * reference, descriptor * descriptor, difference))
    return sums[0], sums[1], sums[2]


@inlined
def compute_cosine_cost_inline(cosine: Any) -> Any:
    """Compute `compute_cosine_cost` in a kernel. NaN costs 1."""
    distance = (np.float32(1 + COSINE_EPSILON) - cosine) * np.float32(1 / MAX_COSINE_DISTANCE)
    distance = where(distance < _ONE, distance, _ONE)
    return sqrt(where(distance > _ZERO, distance, _ZERO))


@inlined
def _compute_cost(difference: Any, dot_product: Any, squared_norm: Any) -> Any:
    color_cost = difference * np.float32(1 / MAX_COLOR_DIFFERENCE)
    cosine_cost = compute_cosine_cost_inline(dot_product / sqrt(squared_norm))
    return cosine_cost + np.float32(COLOR_WEIGHT) * (where(color_cost < _ONE, color_cost, _ONE) - cosine_cost)


@inlined
def _average_with_prior(cost_sum: Any, view_count: Any, ray_cost_sum: Any, ray_view_count: Any) -> Any:
    prior = np.float32(PRIOR_COST_FRACTION) * ray_cost_sum / max(ray_view_count, _ONE)
    return (cost_sum + prior * np.float32(PRIOR_VIEW_COUNT)) / (view_count + np.float32(PRIOR_VIEW_COUNT))


@inlined
def _sweep_pixel(
    index: int, images: Any, source_indices: Any, matrices: Any, depths: Any, cost: Any, color_mask: Any
) -> None:
    """Sweep one pixel with a warp, whose threads divide the depth planes."""
    _, height, width, plane_count = cost.shape
    view, row, column = index // (height * width), index // width % height, index % width
    reference, ray_cost = load(images[view], (row * width + column) * SIMD_WIDTH), cost[view, row, column]
    u, v, ray_cost_sum, ray_view_count = np.float32(column) + _HALF, np.float32(row) + _HALF, _ZERO, _ZERO
    # A thread has no storage for per-plane view counts, so it counts again once it has the ray's totals.
    for is_first_pass in (True, False):
        for plane in range(get_warp_lane(), plane_count, get_warp_size()):
            cost_sum, view_count, z = _ZERO, _ZERO, depths[view, plane]
            for slot in range(source_indices.shape[1]):
                matrix, source = _load_matrix(matrices[view, slot]), images[source_indices[view, slot]]
                visibility, pixel, weight_x, weight_y = _project_point(matrix, u * z, v * z, z, height, width)
                view_count += visibility
                if is_first_pass and visibility > _ZERO:
                    sums = _compare_features(
                        reference, source, pixel, weight_x, weight_y, width, load(color_mask, 0)
                    )
                    cost_sum += _compute_cost(*sums)
            if is_first_pass:
                ray_cost[plane] = cost_sum
                ray_cost_sum, ray_view_count = ray_cost_sum + cost_sum, ray_view_count + view_count
            else:
                ray_cost[plane] = _average_with_prior(ray_cost[plane], view_count, ray_cost_sum, ray_view_count)
        if is_first_pass:
            ray_cost_sum, ray_view_count = reduce_warp_sum(ray_cost_sum), reduce_warp_sum(ray_view_count)


@kernel
def _sweep_rows(images: Any, source_indices: Any, matrices: Any, depths: Any, cost: Any, color_mask: Any) -> None:
    """Run each stage on all hypotheses of a row, so that every stage but `_compare_features` vectorizes."""
    view_count, height, width, plane_count = cost.shape
    cost_rows, hypothesis_count = cost.reshape(view_count, height, -1), width * plane_count
    for row in prange(height):
        # Ones keep the cost of a hypothesis outside the frustum finite.
        scratch, pixels = np.ones((10, hypothesis_count), np.float32), np.empty(hypothesis_count, np.uint32)
        uz, vz, z, visibility, weights_x = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
        weights_y, differences, products, norms, counts = scratch[5], scratch[6], scratch[7], scratch[8], scratch[9]
        mask, v = load(color_mask, 0), np.float32(row) + _HALF
        for view in range(view_count):
            cost_row = cost_rows[view, row]
            cost_row[:], counts[:] = 0, 0
            for column in range(width):
                view_depths, u = depths[view], np.float32(column) + _HALF
                for plane in range(np.uint64(plane_count)):
                    depth, offset = view_depths[plane], np.uint64(column * plane_count) + plane
                    uz[offset], vz[offset], z[offset] = u * depth, v * depth, depth
            for slot in range(source_indices.shape[1]):
                matrix, image = _load_matrix(matrices[view, slot]), images[view]
                source = images[source_indices[view, slot]]
                for i in range(hypothesis_count):
                    projected = _project_point(matrix, uz[i], vz[i], z[i], height, width)
                    visibility[i], pixels[i], weights_x[i], weights_y[i] = projected
                for column in range(width):
                    reference = load(image, (np.int64(row) * width + column) * SIMD_WIDTH)
                    for j in range(np.uint64(column * plane_count), np.uint64((column + 1) * plane_count)):
                        if visibility[j] > _ZERO:
                            sums = _compare_features(
                                reference, source, pixels[j], weights_x[j], weights_y[j], width, mask
                            )
                            differences[j], products[j], norms[j] = sums
                for i in range(hypothesis_count):
                    cost_row[i] += visibility[i] * _compute_cost(differences[i], products[i], norms[i])
                    counts[i] += visibility[i]
            for column in range(width):
                start, stop = np.uint64(column * plane_count), np.uint64((column + 1) * plane_count)
                ray_cost_sum, ray_view_count = _ZERO, _ZERO
                for j in range(start, stop):
                    ray_cost_sum, ray_view_count = ray_cost_sum + cost_row[j], ray_view_count + counts[j]
                for j in range(start, stop):
                    cost_row[j] = _average_with_prior(cost_row[j], counts[j], ray_cost_sum, ray_view_count)


_sweep = Kernel(_sweep_rows, _sweep_pixel, WARP_SIZE)
