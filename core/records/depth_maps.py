"""Per-view depth estimates."""

import attrs
from jaxtyping import Float
from torch import Tensor

from core.errors import ContractError
from core.records.base import TensorRecord


@attrs.frozen(eq=False)
class DepthMaps(TensorRecord):
    """One depth map for each view. The maps cover the whole image, at any resolution.

    `depth` is the network's estimate and `base_depth` is the parameter-free plane sweep's. Both are planar z in the
    units of the cameras, finite and positive; the sky is very far. `confidence`, in [0, 1], is the parameter-free
    cross-view support of `base_depth`. `uncertainty` is the expected relative error of `depth`.
    """

    depth: Float[Tensor, "batch view height width"]
    base_depth: Float[Tensor, "batch view height width"]
    confidence: Float[Tensor, "batch view height width"]
    uncertainty: Float[Tensor, "batch view height width"]

    def _check_values(self) -> None:
        self._require_range("confidence", 0, 1)
        for name in ("depth", "base_depth", "uncertainty"):
            self._require_range(name, 0)
            if (getattr(self, name) <= 0).any():
                raise ContractError(f"DepthMaps.{name} must be positive.")
