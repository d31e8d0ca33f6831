"""The evidence of a Gaussian state: each Gaussian's base, and the bounded, gated change that optimization made."""

from typing import Any

import attrs
import torch
from jaxtyping import Float
from torch import Tensor

from core.records import StateEvidence

# The change of a field for a residual of 1 through an open gate. A position changes by its `position_unit`.
LOG_SCALE_UNIT, QUATERNION_UNIT, HARMONICS_UNIT = 1.0, 0.5, 0.25


@attrs.frozen(eq=False)
class GaussianEvidence(StateEvidence):
    """Evidence at Gaussians, in grid coordinates. The base has no view-dependent color.

    `position_unit` is the base's size plus its expected depth error, in voxels.
    """

    base_position: Float[Tensor, "batch 3 *site"]
    base_log_scale: Float[Tensor, "batch 3 *site"]
    base_quaternion: Float[Tensor, "batch 4 *site"]
    position_unit: Float[Tensor, " batch *site"]
    position_residual: Float[Tensor, "batch 3 *site"]
    log_scale_residual: Float[Tensor, "batch 3 *site"]
    quaternion_residual: Float[Tensor, "batch 4 *site"]
    harmonics_residual: Float[Tensor, "batch harmonic *site"]

    def compute_fields(self) -> dict[str, Any]:
        """Return the fields of `GaussianState`, other than density and color, as base + gate * residual."""
        gate = self.gate[:, None]
        return {
            "position": torch.addcmul(
                self.base_position, gate * self.position_unit[:, None], self.position_residual
            ),
            "log_scale": torch.addcmul(self.base_log_scale, gate, self.log_scale_residual, value=LOG_SCALE_UNIT),
            "quaternion": torch.addcmul(
                self.base_quaternion, gate, self.quaternion_residual, value=QUATERNION_UNIT
            ),
            "harmonics": HARMONICS_UNIT * gate * self.harmonics_residual,
        }

    def _check_values(self) -> None:
        super()._check_values()
        for name in ("base_position", "base_log_scale", "base_quaternion"):
            self._require_range(name)
        self._require_range("position_unit", 0)
