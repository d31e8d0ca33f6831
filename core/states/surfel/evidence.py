"""The evidence of a surfel state, which also bounds how far completion may move and resize each surfel."""

import attrs
import torch
from jaxtyping import Float
from torch import Tensor

from core.records import StateEvidence

# A residual of 1 through an open gate changes a log distance or a log radius by this amount.
LOG_RESIDUAL_SCALE = 0.5


@attrs.frozen(eq=False)
class SurfelEvidence(StateEvidence):
    """Evidence at surfels. Completion may also resize each surfel, and move it along its source ray.

    `base_distance` is measured from the source camera. Lengths are in voxels, and positions in grid coordinates.
    """

    base_position: Float[Tensor, "batch 3 *site"]
    base_distance: Float[Tensor, " batch *site"]
    base_radius: Float[Tensor, " batch *site"]
    distance_residual: Float[Tensor, " batch *site"]
    radius_residual: Float[Tensor, " batch *site"]

    def compute_position(self, sight: Float[Tensor, "batch 3 surfel"]) -> Float[Tensor, "batch 3 surfel"]:
        """Scale each surfel's distance along its unit source ray `sight` by the gated residual."""
        offset = self.base_distance * (LOG_RESIDUAL_SCALE * self.gate * self.distance_residual).expm1()
        return torch.addcmul(self.base_position, sight, offset[:, None])

    def compute_radius(self) -> Float[Tensor, "batch surfel"]:
        """Keep each surfel's angular size in its source view as it moves, and scale that by the gated residual."""
        log_scale = LOG_RESIDUAL_SCALE * self.gate * (self.distance_residual + self.radius_residual)
        return self.base_radius * log_scale.exp()

    def _check_values(self) -> None:
        super()._check_values()
        self._require_range("base_position")
        for name in ("base_distance", "base_radius"):
            self._require_range(name, 0)
