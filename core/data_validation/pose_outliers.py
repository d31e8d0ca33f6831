"""Attributes violated constraints to the views whose poses cause them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from core.data_validation.constraints import Constraint

# A view is an outlier if at least this fraction, and this much, of the weight of its pairs or triplets is violated.
MIN_VIOLATED_FRACTION, MIN_VIOLATED_WEIGHT = 0.4, 25
# A view that satisfies all its triplets belongs to a consistent part of the capture. Where such parts meet with a
# misalignment, about half of its pairs cross the seam, and leaving it out would repair nothing.
MIN_VIOLATED_FRACTION_AT_SEAM = 0.75
# One partner's matches may be a repeated pattern. They exclude a view only from a capture this small, which one
# wrong view would ruin.
MAX_VIEWS_FOR_ONE_PARTNER = 8
# Two groups of views contradict each other if only violated pairs join them, at least this many and this heavy.
MIN_GROUP_PAIRS, MIN_GROUP_WEIGHT = 3, 150
# A camera is isolated if it is this many times as far from the median position as all nearer cameras and the scene.
MAX_DISTANCE_RATIO = 5
# Without a scene depth, one step away from a tripod looks the same, so the ratio must be larger.
MAX_DISTANCE_RATIO_WITHOUT_DEPTH = 30


def _compute_median_error(constraints: Sequence[Constraint]) -> float:
    return float(np.median([constraint.error for constraint in constraints]))


def _sum_weights(constraints: Sequence[Constraint], view_count: int | None = None) -> int:
    return sum(constraint.weight for constraint in constraints if view_count in (None, len(constraint.views)))


def find_contradicted_groups(view_count: int, pairs: Sequence[Constraint]) -> dict[int, float]:
    """Return the views, with their error, of each self-consistent group of `pairs` that a larger one contradicts.

    Such a group arises where a tracker restarts in another coordinate frame.
    """
    if sum(pair.is_violated for pair in pairs) < MIN_GROUP_PAIRS:
        return {}
    # Importing SciPy takes 0.2 s, which a clean capture need not pay.
    from scipy.sparse import coo_array, csgraph

    edges = np.array([pair.views for pair in pairs if not pair.is_violated], int).reshape(-1, 2)
    graph = coo_array((np.ones(len(edges)), edges.T), (view_count, view_count))
    _, labels = csgraph.connected_components(graph, directed=False)
    sizes, conflicts = np.bincount(labels), defaultdict(list)
    for pair in pairs:
        smaller, larger = sorted(labels[list(pair.views)], key=lambda label: (sizes[label], -label))
        if smaller != larger and sizes[smaller] > 1:
            conflicts[smaller].append(pair)
    return {
        int(view): _compute_median_error(violated)
        for label, violated in conflicts.items()
        if len(violated) >= MIN_GROUP_PAIRS and _sum_weights(violated) >= MIN_GROUP_WEIGHT
        for view in np.flatnonzero(labels == label)
    }


def find_contradicted_views(constraints: Sequence[Constraint]) -> dict[int, float]:
    """Return a greedy hitting set of the violated `constraints`: each view, with its median error."""
    constraints_by_view = defaultdict(list)
    for constraint in constraints:
        for view in constraint.views:
            constraints_by_view[view].append(constraint)
    outliers: dict[int, float] = {}

    def list_constraints(view: int) -> list[Constraint]:
        return [c for c in constraints_by_view[view] if not any(member in outliers for member in c.views)]

    def is_confirmed(view: int, suspect: int, view_count: int) -> bool:
        """Whether `view` satisfies constraints of `view_count` views that do not involve `suspect`."""
        satisfied = [c for c in list_constraints(view) if not c.is_violated and suspect not in c.views]
        return _sum_weights(satisfied, view_count) >= MIN_VIOLATED_WEIGHT

    def list_violations(view: int) -> list[Constraint]:
        """Return the violated constraints of `view` if it is their likeliest cause, and otherwise none."""
        remaining = list_constraints(view)
        violated = [constraint for constraint in remaining if constraint.is_violated]
        satisfies_triplets = _sum_weights(remaining, 3) >= MIN_VIOLATED_WEIGHT and not _sum_weights(violated, 3)
        min_fraction = MIN_VIOLATED_FRACTION_AT_SEAM if satisfies_triplets else MIN_VIOLATED_FRACTION
        for count in (2, 3):
            min_weight = max(MIN_VIOLATED_WEIGHT, min_fraction * _sum_weights(remaining, count))
            if _sum_weights(violated, count) >= min_weight:
                # Another view that is in every violation explains them equally well, unless others confirm it.
                rivals = set.intersection(*(set(constraint.views) for constraint in violated)) - {view}
                if rivals and len(constraints_by_view) > MAX_VIEWS_FOR_ONE_PARTNER:
                    continue
                if all(
                    is_confirmed(other, view, count) and not is_confirmed(view, other, count) for other in rivals
                ):
                    return violated
        return []

    suspects = {view: violated for view in constraints_by_view if (violated := list_violations(view))}
    while suspects:
        view = max(suspects, key=lambda view: _sum_weights(suspects[view]))
        outliers[view] = _compute_median_error(suspects.pop(view))
        for neighbor in sorted({member for c in constraints_by_view[view] for member in c.views}):
            suspects.pop(neighbor, None)
            if violated := list_violations(neighbor):
                suspects[neighbor] = violated
    return outliers


def find_isolated_views(
    positions: Mapping[int, np.ndarray], depths: Mapping[tuple[int, int], float]
) -> dict[int, float]:
    """Return the views whose camera is far from the majority and that no match confirms, with their distance.

    `positions` holds the camera centers by view. `depths` holds, for each consistent pair that has parallax, the
    median depth from its nearer camera.
    """
    indices, centers = np.array(list(positions)), np.stack(list(positions.values()))
    distances = np.linalg.norm(centers - np.median(centers, axis=0), axis=1)
    order = np.argsort(distances)
    inner_views = set(indices[order[: len(order) // 2 + 1]].tolist())
    scene_depth = np.median([depth for pair, depth in depths.items() if inner_views.issuperset(pair)] or [0])
    # A wrong position can fit the matches by putting the whole scene far away, which confirms nothing.
    max_depth = MAX_DISTANCE_RATIO * scene_depth or np.inf
    confirmed_views = {view for pair, depth in depths.items() if depth <= max_depth for view in pair}
    radii = np.maximum(distances[order], scene_depth)
    max_ratio = MAX_DISTANCE_RATIO if scene_depth else MAX_DISTANCE_RATIO_WITHOUT_DEPTH
    for rank in range(len(inner_views), len(order)):
        if radii[rank] > max_ratio * radii[rank - 1] > 0:
            return {int(indices[i]): float(distances[i]) for i in order[rank:] if indices[i] not in confirmed_views}
    return {}
