"""Chooses the pixels that seed Gaussians, so that each surface is seeded once and no floater is."""

import torch
from jaxtyping import Bool
from torch import Tensor

from core.inference.fusion.consistency import ViewMaps, compare_with_neighbors, compute_agreement, rank_neighbors
from core.inference.ordering import list_in_spread_order

# The ranks of the neighbors that vote on a pixel. Distant ones expose errors that adjacent views share.
VOTER_RANKS = (0, 1, 2, 3, 4, 5, 7, 9, 12, 16)
# A pixel is a floater if the voters that see through it exceed this fraction of those that agree with it.
MAX_CONFLICT_RATIO = 0.3
# A pixel is covered if one of this many earlier views sees it, within this log depth plus its uncertainty,
EARLIER_VIEW_COUNT, COVERAGE_TOLERANCE = 8, 0.04
# and from at most this many times as far away.
MAX_DEPTH_RATIO = 2.0
# The tests read every second pixel.
STRIDE = 2


def classify_pixels(maps: ViewMaps) -> tuple[Bool[Tensor, "view height width"], Bool[Tensor, "view height width"]]:
    """Mark the valid pixels that are no floaters, and those of them that no earlier view covers."""
    rankings, (view_count, height, width) = rank_neighbors(maps), maps.depth.shape
    ranks = [rank for rank in VOTER_RANKS if rank < view_count - 1]

    def enlarge(mask: Tensor) -> Tensor:
        mask = mask.view(-(-height // STRIDE), -1).repeat_interleave(STRIDE, 0).repeat_interleave(STRIDE, 1)
        return mask[:height, :width]

    surface_mask = maps.valid_mask.clone()
    for index in range(view_count if ranks else 0):
        comparison = compare_with_neighbors(maps, index, rankings[index, ranks], STRIDE)
        agreement, conflict = compute_agreement(comparison, maps.uncertainty[index, ::STRIDE, ::STRIDE].flatten())
        surface_mask[index] &= enlarge(conflict.sum(0) <= MAX_CONFLICT_RATIO * (1 + agreement.sum(0)))

    seed_mask, maps = surface_mask.clone(), maps._replace(valid_mask=surface_mask)
    earlier_mask = torch.zeros_like(rankings[:, :1].sum(1), dtype=torch.bool)
    for index in list_in_spread_order(view_count):
        earlier_views = rankings[index][earlier_mask[rankings[index]]][:EARLIER_VIEW_COUNT]
        earlier_mask[index] = True
        if len(earlier_views):
            comparison = compare_with_neighbors(maps, index, earlier_views, STRIDE)
            depth, uncertainty = (
                values[index, ::STRIDE, ::STRIDE].flatten() for values in (maps.depth, maps.uncertainty)
            )
            covered_mask = comparison.visible_mask & (comparison.depth < MAX_DEPTH_RATIO * depth)
            covered_mask &= comparison.depth_error.abs() < COVERAGE_TOLERANCE + uncertainty
            seed_mask[index] &= ~enlarge(covered_mask.any(0))
    return surface_mask, seed_mask
