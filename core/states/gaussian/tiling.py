"""Sorts projected Gaussians by depth and lists those that overlap each tile of the image."""

from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from core.devices import get_cached_constant
from core.kernels import as_array, inlined, serial_kernel
from core.kernels.vectors import clamp
from core.states.gaussian.layout import CENTER, EXTENT, INVERSE_DEPTH

# A CPU tile is a band of this many rows across the whole image. Other devices use square tiles.
BAND_HEIGHT, TILE_SIZE = 16, 8

_ZERO, _HALF = np.float32(0), np.float32(0.5)


class TileLists(NamedTuple):
    """Tile `t` overlaps the Gaussians `indices[starts[t] : starts[t + 1]]`, nearest first. Tiles are row-major."""

    starts: Int[Tensor, " tile"]
    indices: Int[Tensor, " pair"]


def build_square_tile_lists(projections: Float[Tensor, "gaussian 12"], height: int, width: int) -> TileLists:
    """List the Gaussians of each `TILE_SIZE` square of an image, on any device."""
    projections = projections.detach()
    order = projections[:, INVERSE_DEPTH].argsort(descending=True, stable=True)
    center, extent = projections[order, CENTER : CENTER + 2], projections[order, EXTENT : EXTENT + 2]
    column_count, row_count = -(-width // TILE_SIZE), -(-height // TILE_SIZE)
    limit = get_cached_constant((column_count, row_count), center)
    first = ((center - extent) / TILE_SIZE).nan_to_num(0).clamp_min(0).minimum(limit).long()
    sizes = ((center + extent) / TILE_SIZE).nan_to_num(0).clamp_min(0).minimum(limit).ceil().long() - first
    counts = sizes.prod(1) * (extent[:, 0] > 0)
    ranks = torch.repeat_interleave(counts)
    offsets = torch.arange(len(ranks), device=ranks.device) - (counts.cumsum(0) - counts)[ranks]
    first, box_width = first[ranks], sizes[ranks, 0]
    tiles = (first[:, 1] + offsets // box_width) * column_count + first[:, 0] + offsets % box_width
    tiles, permutation = tiles.int().sort(stable=True)
    all_tiles = torch.arange(row_count * column_count + 1, dtype=torch.int32, device=tiles.device)
    return TileLists(torch.searchsorted(tiles, all_tiles, out_int32=True), order[ranks[permutation]].int())


def build_band_lists(projections: Float[Tensor, "gaussian 12"], height: int) -> TileLists:
    """List the Gaussians of each band of `BAND_HEIGHT` rows, on the CPU."""
    keys, band_ranges, starts = _compute_sort_keys(as_array(projections), height)
    keys.sort()
    return TileLists(torch.from_numpy(starts), torch.from_numpy(_fill_bands(keys, band_ranges, starts)))


@inlined
def get_pixel_range(center: Any, extent: Any, low: int, high: int) -> tuple[Any, Any]:
    """Return the half-open range of pixels in [`low`, `high`) whose centers are within `extent` of `center`."""
    first = clamp(center - extent + _HALF, np.float32(low), np.float32(high))
    return np.int64(first), np.int64(clamp(center + extent + _HALF, first, np.float32(high)))


@serial_kernel
def _compute_sort_keys(projections: Any, height: int) -> tuple[Any, ...]:
    """Return keys that sort the visible Gaussians by depth and then index, their bands, and each band's start."""
    bits, count = projections.view(np.uint32), 0
    keys, band_ranges = np.empty(len(projections), np.uint64), np.empty((len(projections), 2), np.uint16)
    count_changes = np.zeros(-(-height // BAND_HEIGHT) + 2, np.int64)
    for index in range(len(projections)):
        if projections[index, EXTENT] > _ZERO:
            top, bottom = get_pixel_range(projections[index, CENTER + 1], projections[index, EXTENT + 1], 0, height)
            first_band, stop_band = top // BAND_HEIGHT, (bottom + BAND_HEIGHT - 1) // BAND_HEIGHT
            # The bits of a positive float sort as the float does.
            keys[count] = np.uint64(0xFFFFFFFF - bits[index, INVERSE_DEPTH]) << np.uint64(32) | np.uint64(index)
            band_ranges[index, 0], band_ranges[index, 1] = first_band, stop_band
            count_changes[first_band + 1] += 1
            count_changes[stop_band + 1] -= 1
            count += 1
    return keys[:count], band_ranges, count_changes[:-1].cumsum().cumsum()


@serial_kernel
def _fill_bands(keys: Any, band_ranges: Any, starts: Any) -> Any:
    indices, cursors = np.empty(starts[-1], np.int32), starts.copy()
    for key in keys:
        index = key & np.uint64(0xFFFFFFFF)
        for band in range(band_ranges[index, 0], band_ranges[index, 1]):
            indices[cursors[band]] = index
            cursors[band] += 1
    return indices
