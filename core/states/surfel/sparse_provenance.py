"""Splits surfels by source view, so that sparse provenance renders in time proportional to the surfels alone."""

import attrs
import torch
from jaxtyping import Float, Int
from torch import Tensor

from core.states.surfel.accumulation import FEATURES_PER_PASS
from core.states.surfel.projection import Surfels


@attrs.frozen(eq=False)
class ProvenanceGroup:
    """The surfels that have provenance in a few consecutive views, and that provenance."""

    surfels: Surfels
    provenance: Float[Tensor, "view surfel"]


def split_by_source_view(
    surfels: Surfels,
    weights: Float[Tensor, "slot surfel"],
    view_indices: Int[Tensor, "slot surfel"],
    view_count: int,
) -> list[ProvenanceGroup]:
    """Return groups that together cover `view_count` views in order. A surfel appears once for each slot."""
    group_indices, order = (view_indices.flatten() // FEATURES_PER_PASS).sort(stable=True)
    first_views, groups = range(0, view_count, FEATURES_PER_PASS), []
    counts = torch.bincount(group_indices, minlength=len(first_views)).tolist()
    for first_view, entries in zip(first_views, order.split(counts), strict=True):
        views = torch.arange(first_view, min(first_view + FEATURES_PER_PASS, view_count), device=entries.device)
        provenance = weights.flatten()[entries] * (view_indices.flatten()[entries] == views[:, None])
        groups.append(ProvenanceGroup(surfels.select(entries % weights.shape[1]), provenance))
    return groups
