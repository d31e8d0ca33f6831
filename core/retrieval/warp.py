"""Warps context frames into target views in plain torch, as the reference for the fused kernel."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from core.devices import get_cached_constant
from core.geometry.projection import compute_frustum_mask, compute_pixel_centers

# The value of `WarpGeometry.context_depth` at a valid pixel that has no depth. An invalid pixel has 0.
NO_OCCLUSION_TEST = -1.0
# A point is visible if at least this fraction of its bilinear weight is on pixels that pass the occlusion test.
MIN_VISIBLE_WEIGHT = 0.5


class WarpGeometry(NamedTuple):
    """The mapping from target pixels to context pixels. A target pixel with depth 0 has no correspondence."""

    projections: Float[Tensor, "batch view source 3 4"]
    pairs: Bool[Tensor, "batch view source"]
    depth: Float[Tensor, "batch view height width"]
    context_depth: Float[Tensor, "batch source context_height context_width"]
    # The largest relative difference between two depths of one surface. It is infinite for an assumed depth.
    tolerance: Float[Tensor, "batch view"]
    # False for frames whose geometry is accurate enough for coverage, but not for warping.
    is_warpable: Bool[Tensor, "batch view"]


class WarpResult(NamedTuple):
    """For each target pixel, the visible warped context value with the smallest `mismatch` (mean squared error).

    `source` is the context frame index, or -1 if none is visible. There, and in frames that are not warpable,
    `warped` equals the target.
    """

    warped: Float[Tensor, "batch view channel height width"]
    mismatch: Float[Tensor, "batch view height width"]
    source: Int[Tensor, "batch view height width"]


class BilinearTaps(NamedTuple):
    """The four context pixels around each target pixel's projection. Their weights sum to 1 where it is visible."""

    index: Int[Tensor, "batch view 4 pixel"]  # type: ignore[assignment]
    weight: Float[Tensor, "batch view 4 pixel"]
    visible: Bool[Tensor, "batch view pixel"]


def compute_bilinear_taps(geometry: WarpGeometry, source: int) -> BilinearTaps:
    """Project the target pixels of `geometry` into the context frame with index `source`.

    Each tap has its own two-sided occlusion test, since interpolated depth is wrong at discontinuities.
    """
    (height, width), matrix = geometry.context_depth.shape[-2:], geometry.projections[:, :, source]
    target_depth = geometry.depth.flatten(2)
    rays = matrix[..., :3] @ compute_pixel_centers(geometry.depth.shape[-2], geometry.depth.shape[-1], matrix)
    x, y, depth = (rays * target_depth[:, :, None] + matrix[..., 3:]).unbind(2)
    in_frustum_mask = compute_frustum_mask(x, y, depth, height, width)
    in_frustum_mask = in_frustum_mask & (target_depth > 0) & geometry.pairs[:, :, source, None]

    def locate_sample(position: Tensor, size: int) -> tuple[Tensor, Tensor]:
        shifted = torch.where(in_frustum_mask, position / depth - 0.5, 0).clamp(0, size - 1)
        lower = shifted.floor().clamp(max=size - 2)
        return lower.long(), shifted - lower

    (column, x_weight), (row, y_weight) = locate_sample(x, width), locate_sample(y, height)
    index = (row * width + column)[:, :, None] + get_cached_constant((0, 1, width, width + 1), row)[:, None]
    weight = torch.stack(
        [
            (1 - x_weight) * (1 - y_weight),
            x_weight * (1 - y_weight),
            (1 - x_weight) * y_weight,
            x_weight * y_weight,
        ],
        2,
    )
    tap_depth = geometry.context_depth[:, source].flatten(1).gather(1, index.flatten(1)).view_as(index)
    is_same_surface = (tap_depth - depth[:, :, None]).abs() <= geometry.tolerance[..., None, None] * depth[
        :, :, None
    ]
    weight = weight * ((tap_depth < 0) | ((tap_depth > 0) & is_same_surface))
    weight_sum = weight.sum(2)
    return BilinearTaps(
        index,
        weight / weight_sum.clamp_min(MIN_VISIBLE_WEIGHT)[:, :, None],
        in_frustum_mask & (weight_sum >= MIN_VISIBLE_WEIGHT),
    )


def warp_context_frame(
    frame: Float[Tensor, "batch channel context_height context_width"], taps: BilinearTaps
) -> Float[Tensor, "batch view channel pixel"]:
    """Sample the context `frame` at `taps`."""
    gathered = frame.flatten(2).gather(2, taps.index.flatten(1)[:, None].expand(-1, frame.shape[1], -1))
    return (gathered.unflatten(2, taps.index.shape[1:]).transpose(1, 2) * taps.weight[:, :, None]).sum(3)


def warp_best_context_reference(
    target: Float[Tensor, "batch view channel height width"],
    context: Float[Tensor, "batch source channel context_height context_width"],
    geometry: WarpGeometry,
) -> WarpResult:
    """Warp each `context` frame in turn, keeping at each pixel the one with the smallest error to `target`."""
    flat_target = target.flatten(3)
    best_warped, min_mismatch = flat_target, torch.full_like(flat_target[:, :, 0], torch.inf)
    best_source = torch.full_like(min_mismatch, -1, dtype=torch.int32)
    for source, frame in enumerate(context.unbind(1)):
        taps = compute_bilinear_taps(geometry, source)
        warped = warp_context_frame(frame, taps)
        mismatch = (warped - flat_target).square().mean(2)
        is_better = taps.visible & (mismatch < min_mismatch)
        best_warped, min_mismatch = (
            warped.where((is_better & geometry.is_warpable[..., None])[:, :, None], best_warped),
            mismatch.where(is_better, min_mismatch),
        )
        best_source = best_source.masked_fill(is_better, source)
    return WarpResult(
        *(values.unflatten(-1, target.shape[-2:]) for values in (best_warped, min_mismatch, best_source))
    )
