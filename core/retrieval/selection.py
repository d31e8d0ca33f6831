"""Selects the context frames of a chunk from the earlier frames of a sequence."""

from collections.abc import Sequence

import numpy as np

from core.records import Cameras
from core.retrieval.covisibility import TYPICAL_DEPTH, frustum_overlap


def add_by_overlap(
    selected: Sequence[int],
    target_cameras: Cameras,
    past_cameras: Cameras,
    count: int,
    typical_depth: float = TYPICAL_DEPTH,
) -> list[int]:
    """Extend the `selected` indices into `past_cameras` to at most `count`, by overlap with `target_cameras`.

    Each step serves the target with the least coverage, so the frames differ. `typical_depth` is in pose units.
    """
    selected, overlap = (
        list(selected),
        frustum_overlap(target_cameras, past_cameras, typical_depth)[0].cpu().numpy(),
    )
    coverage = overlap[:, selected].sum(1)
    overlap[:, selected] = 0
    while len(selected) < count and overlap.any():
        least_covered_target = np.argmin(np.where(overlap.any(1), coverage, np.inf))
        selected.append(int(np.argmax(overlap[least_covered_target])))
        coverage += overlap[:, selected[-1]]
        overlap[:, selected[-1]] = 0
    return selected


def fill_by_recency(selected: Sequence[int], past_count: int, count: int) -> list[int]:
    """Pad `selected` to `count` sorted indices with the latest of `past_count` frames, repeating if too few."""
    recent_frames = [frame for frame in range(past_count - 1, -1, -1)[: 2 * count] if frame not in selected]
    return sorted(np.resize([*selected, *recent_frames], count).tolist())


def retrieve_context_frames(target_cameras: Cameras, past_cameras: Cameras, count: int) -> list[int]:
    """Return `count` indices into `past_cameras`: the latest frame, and those that best cover the targets."""
    return fill_by_recency(
        add_by_overlap([past_cameras.count - 1], target_cameras, past_cameras, count), past_cameras.count, count
    )
