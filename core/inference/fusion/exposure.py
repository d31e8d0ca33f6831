"""Estimates each view's exposure and white balance from the surfaces that it shares with its neighbors."""

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy import sparse
from scipy.sparse.linalg import spsolve
from torch import Tensor

from core.inference.fusion.consistency import ViewMaps, compare_with_neighbors, compute_agreement, read_pixels

# Pairs are compared at about this many pixels, and need this many that agree in depth.
SAMPLE_COUNT, MIN_SAMPLE_COUNT = 4096, 32
# Colors outside this range may be clipped, or are mostly noise.
COLOR_RANGE = (0.04, 0.96)
# Draws each view towards no change, relative to a fully overlapping pair. It stops drift along a long path.
PRIOR_WEIGHT = 0.02


def estimate_exposure(maps: ViewMaps, neighbors: Int[Tensor, "view neighbor"]) -> Float[Tensor, "view 3"]:
    """Return the shift of each view's RGB logits from the common exposure, by least squares over pairs."""
    view_count, neighbor_count = neighbors.shape
    if not neighbor_count:
        return maps.depth.new_zeros(view_count, 3)
    stride, differences, weights = max(1, round((maps.depth[0].numel() / SAMPLE_COUNT) ** 0.5)), [], []
    for index in range(view_count):
        comparison, pixels = (
            compare_with_neighbors(maps, index, neighbors[index], stride),
            np.s_[..., ::stride, ::stride],
        )
        color = maps.images[index][pixels].flatten(1)
        mask = compute_agreement(comparison, maps.uncertainty[index][pixels].flatten())[0]
        other_color = read_pixels(maps.images, neighbors[index], comparison.pixel_indices)
        mean_color = (color + other_color) / 2
        mask = (mask & maps.valid_mask[index][pixels].flatten())[:, None] & (
            mean_color.clamp(*COLOR_RANGE) == mean_color
        )
        difference = (color.logit(0.01) - other_color.logit(0.01)).where(mask, torch.nan)
        differences.append(difference.nanmedian(-1).values.nan_to_num())
        weights.append((mask.sum(-1).amin(-1) - MIN_SAMPLE_COUNT).clamp_min(0) / mask.shape[-1])
    identity = sparse.eye_array(view_count, format="csr")
    incidence = identity[np.arange(view_count).repeat(neighbor_count)] - identity[neighbors.flatten().cpu().numpy()]
    weighted = incidence.T @ sparse.diags_array(torch.cat(weights).double().cpu().numpy())
    shifts = spsolve(
        (weighted @ incidence + PRIOR_WEIGHT * identity).tocsc(), weighted @ torch.cat(differences).cpu().numpy()
    )
    return torch.from_numpy(shifts).to(maps.depth)
