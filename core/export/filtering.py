"""Selects the vertices or splats of an export by confidence and support."""

import attrs
import numpy as np
import torch
from jaxtyping import Bool, Float, Float64, UInt8

from core.errors import UserError
from core.records import SceneState
from core.records.rendering import Support
from core.rendering.renderer import list_measurements
from core.rendering.support import compute_point_support


@attrs.frozen
class EvidenceFilter:
    """Lower limits on the confidence, in [0, 1], and on the `Support` of exported points."""

    min_confidence: float
    min_support: int

    def validate(self, state: SceneState) -> None:
        """Raise `UserError` if a limit is out of range, or if `state` lacks the measurement that it limits."""
        limits = {"confidence": (self.min_confidence, 1), "support": (self.min_support, int(Support.TRIANGULATED))}
        for name, (limit, maximum) in limits.items():
            if not 0 <= limit <= maximum:
                raise UserError(f"`min_{name}` must be in [0, {maximum}], got {limit}.")
            if limit and name not in list_measurements(state):
                raise UserError(f"This state has no {name} to filter by. Omit --min-{name}.")

    def compute_mask(
        self,
        count: int,
        confidence: Float[np.ndarray, " point"] | None,
        support: UInt8[np.ndarray, " point"] | None,
    ) -> Bool[np.ndarray, " point"]:
        """Mark those of `count` points that meet both limits."""
        mask = np.ones(count, bool)
        for values, limit in ((confidence, self.min_confidence), (support, self.min_support)):
            if limit:
                mask &= np.zeros(count, bool) if values is None else values >= limit
        return mask

    def require_nonempty(self, count: int) -> None:
        """Raise `UserError` if the `count` of primitives that passed is 0."""
        if not count:
            raise UserError(
                f"No surface has confidence >= {self.min_confidence} and support >= {self.min_support}. "
                "Lower --min-confidence or --min-support, or try --whole."
            )


def measure_support(
    state: SceneState, points: Float64[np.ndarray, "point 3"], confidence: Float[np.ndarray, " point"] | None
) -> UInt8[np.ndarray, " point"] | None:
    """Return the `Support` of world `points` in a batch of one on the CPU, or None if `state` has none."""
    if confidence is None or "support" not in list_measurements(state):
        return None
    return compute_point_support(state, torch.from_numpy(points)[None], torch.from_numpy(confidence)[None])[
        0
    ].numpy()
