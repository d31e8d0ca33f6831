"""Separates depth measurements from the sentinel values that mark sky and missing data."""

import numpy as np

# The largest uint16 and float16 values.
SATURATED_VALUES = (65535, 65504)
MIN_SENTINEL_VALUE = 1e9
# A maximum that is this many times the next largest value is a far-plane marker, not a surface.
MIN_SENTINEL_GAP = 20
# No surface is this many times as far as the nearest tenth of the same image.
MAX_DEPTH_RATIO = 1e4


def remove_depth_sentinels(stored_depth: np.ndarray) -> np.ndarray:
    """Return `stored_depth`, in the file's own unit, with 0 in place of every value that is not a measurement."""
    valid_mask = (stored_depth > 0) & (stored_depth < MIN_SENTINEL_VALUE) & ~np.isin(stored_depth, SATURATED_VALUES)
    if (values := stored_depth[valid_mask]).size:
        maximum, smaller_values = values.max(), values[values < values.max()]
        if smaller_values.size and maximum > MIN_SENTINEL_GAP * smaller_values.max():
            valid_mask &= stored_depth < maximum
        valid_mask &= stored_depth < MAX_DEPTH_RATIO * np.quantile(values, 0.1)
    return np.where(valid_mask, stored_depth, np.float32(0))
