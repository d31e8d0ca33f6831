"""Measures which context views each Gaussian is seen by. It has no parameters and takes no gradient."""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from core.geometry.projection import project
from core.inference.refinement.targets import TargetView
from core.states.gaussian.layout import FEATURES, Gaussians
from core.states.gaussian.projection import pack_cameras, project_gaussians
from core.states.gaussian.rasterization import build_tile_lists, rasterize_backward_fused

# Each Gaussian keeps this many views.
SLOT_COUNT = 3
# Below any blending weight. Divided by depth, it ranks the views that frame a Gaussian without blending it.
FRAMING_WEIGHT = 1e-20


@torch.no_grad()
def measure_provenance(
    gaussians: Gaussians, base_position: Float[Tensor, "3 gaussian"], views: Sequence[TargetView]
) -> tuple[Float[Tensor, "slot gaussian"], Int[Tensor, "slot gaussian"]]:
    """Return the shares and indices of the views in whose valid pixels each Gaussian has the most blending weight.

    A view counts only if it also frames the `base_position`. A Gaussian with no weight in any such view is
    assigned to the nearest one. Shares are multiples of 1/256 that sum to 1, or to 0 outside every frustum.
    """
    parameters, count = gaussians._replace(harmonics=gaussians.harmonics[:0]).pack(), base_position.shape[1]
    weights = base_position.new_zeros(SLOT_COUNT, count)
    indices = torch.zeros_like(weights, dtype=torch.int16)
    for view_index, view in enumerate(views):
        projections, size = project_gaussians(parameters, pack_cameras(view.cameras)[0, 0]), view.valid_mask.shape
        tiles = build_tile_lists(projections, *size)
        # The derivative of a masked channel's sum by a Gaussian's feature is its blending weight in the mask.
        composite, grad_output = projections.new_zeros(2, 5, *size)
        grad_output[0] = view.valid_mask
        weight = rasterize_backward_fused(projections, tiles, composite, grad_output)[:count, FEATURES]
        _, depth, visible = project(view.cameras, base_position.T[None])
        weight = weight.maximum(FRAMING_WEIGHT / (1 + depth[0, 0].abs())) * visible[0, 0]
        index = torch.full_like(indices[0], view_index)
        for slot in range(SLOT_COUNT):
            swap_mask = weight > weights[slot]
            weights[slot], weight = weight.where(swap_mask, weights[slot]), weights[slot].where(swap_mask, weight)
            indices[slot], index = index.where(swap_mask, indices[slot]), indices[slot].where(swap_mask, index)
    weights[1:] *= weights[1:] > FRAMING_WEIGHT
    shares = (256 * weights / weights.sum(0).clamp_min(1e-30)).floor() / 256
    shares[0] = (1 - shares[1:].sum(0)) * (weights[0] > 0)
    return shares, indices
