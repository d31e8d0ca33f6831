"""The cosine cost of learned features at depth hypotheses: a differentiable reference and a fused CPU kernel."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numba import prange
from torch import Tensor
from torch.nn import functional

from core.kernels import LANE_INDICES, SIMD_WIDTH, Kernel, can_fuse, inlined, kernel, load, reduce_add, sqrt, store
from core.precision import full_precision
from plugins.evidence_fine.cost_volume import PairValues
from plugins.evidence_fine.matching import project_hypotheses, project_pixels, select_pair
from plugins.evidence_fine.pyramid import PyramidLevel

# One feature vector fills one SIMD vector.
FEATURE_CHANNELS = 16
# Keeps the square root smooth at a perfect match, and the normalization finite for a zero vector.
EPSILON = 2e-3

MatchingFeatures = Float[Tensor, "all_images height width 16"]


@full_precision
def compute_feature_cost(
    level: PyramidLevel, features: MatchingFeatures, depths: Float[Tensor, "image hypothesis #height #width"]
) -> PairValues:
    """Return sqrt((1 - cosine) / 2) between the unit `features` of each pixel and those of its sources at `depths`.

    The cost has no meaning outside a source's frustum.
    """
    references, sources = features[level.graph.indices], level.graph.gather_sources(features)
    shape = torch.Size([*sources.shape[:2], depths.shape[1], *level.size])
    inputs = (references, sources, level.rays, level.offsets, depths.flatten(2))
    if features.requires_grad or not can_fuse(features):
        return _compute_cost_reference(*inputs).view(shape)
    cost = features.new_empty(shape)
    _compare(shape.numel(), *inputs, cost)
    return cost


def _compute_cost_reference(
    references: Tensor, sources: Tensor, rays: Tensor, offsets: Tensor, depths: Tensor
) -> Tensor:
    uv, _ = project_hypotheses(rays, offsets, depths, *references.shape[1:3])
    grid = (2 * uv - 1).flatten(0, 1).unflatten(1, (depths.shape[1], -1))
    # Samples far outside the image are zero, so that their gradients do not contend for the border pixels.
    samples = functional.grid_sample(sources.flatten(0, 1).movedim(-1, 1), grid, align_corners=False)
    samples = samples.unflatten(0, sources.shape[:2])
    product = (samples * references.flatten(1, 2).mT.contiguous()[:, None, :, None]).sum(2)
    cosine = product * (torch.linalg.vector_norm(samples, dim=2).square() + EPSILON**2).rsqrt()
    return ((1 + EPSILON - cosine) / 2).sqrt()


_ZERO, _ONE = np.float32(0), np.float32(1)


@inlined
def _compute_sums(reference: Any, source: Any, pixel: int, corner: int, x_fraction: Any, y_fraction: Any) -> Any:
    """Return a bilinear sample's dot product with the reference feature, and its squared norm."""
    top, row_stride = np.int64(corner) * FEATURE_CHANNELS, source.shape[1] * FEATURE_CHANNELS
    upper, lower = load(source, top), load(source, top + row_stride)
    upper = upper + x_fraction * (load(source, top + FEATURE_CHANNELS) - upper)
    lower = lower + x_fraction * (load(source, top + row_stride + FEATURE_CHANNELS) - lower)
    sample = upper + y_fraction * (lower - upper)
    return reduce_add((sample * load(reference, pixel * FEATURE_CHANNELS), sample * sample))


@inlined
def _compute_cost(product: Any, squared_norm: Any) -> Any:
    cosine = product / sqrt(squared_norm + np.float32(EPSILON**2))
    return sqrt((np.float32(1 + EPSILON) - cosine) * np.float32(0.5))


@inlined
def _compare_thread(
    index: int, references: Any, sources: Any, rays: Any, offsets: Any, depths: Any, cost: Any
) -> None:
    (_, height, width, _), plane, pixel = references.shape, index // rays.shape[3], index % rays.shape[3]
    reference, source, ray, offset, depth = select_pair(
        plane // depths.shape[1], references, sources, rays, offsets, depths
    )
    _, corner, x_fraction, y_fraction = project_pixels(
        _ZERO, pixel, depth, plane % depths.shape[1], ray, offset, height, width
    )
    product, squared_norm = _compute_sums(reference, source, pixel, corner, x_fraction, y_fraction)
    store(cost, index, _compute_cost(product, squared_norm))


@kernel
def _compare_loop(references: Any, sources: Any, rays: Any, offsets: Any, depths: Any, cost: Any) -> None:
    """Projection and normalization are vectorized over pixels, and the sums over channels."""
    (_, height, width, _), count = references.shape, rays.shape[3]
    for plane in prange(cost.size // count):
        (pair, hypothesis), lanes = divmod(np.int64(plane), depths.shape[1]), load(LANE_INDICES, 0)
        reference, source, ray, offset, depth = select_pair(pair, references, sources, rays, offsets, depths)
        corners, buffer = np.empty(count, np.int32), np.empty((2, count), np.float32)
        for start in range(0, count, SIMD_WIDTH):
            pixel = min(start, count - SIMD_WIDTH)
            _, corner, x_fraction, y_fraction = project_pixels(
                lanes, pixel, depth, hypothesis, ray, offset, height, width
            )
            store(corners, pixel, corner)
            store(buffer, pixel, x_fraction)
            store(buffer, count + pixel, y_fraction)
        for pixel in range(count):
            sums = _compute_sums(reference, source, pixel, corners[pixel], buffer[0, pixel], buffer[1, pixel])
            buffer[0, pixel], buffer[1, pixel] = sums[0], sums[1]
        for start in range(0, count, SIMD_WIDTH):
            pixel = min(start, count - SIMD_WIDTH)
            value = _compute_cost(load(buffer, pixel), load(buffer, count + pixel))
            store(cost, np.int64(plane) * count + pixel, value)


_compare = Kernel(_compare_loop, _compare_thread)
