"""The per-pixel measurements that the renderer reads from a state."""

from enum import IntEnum

import attrs
from jaxtyping import Float, UInt8
from torch import Tensor

from core.errors import ContractError
from core.records.base import TensorRecord


class Support(IntEnum):
    """How much of a surface point the context views determine."""

    # No view sees it.
    UNOBSERVED = 0
    # A view sees it, but its depth rests on the prior.
    OBSERVED = 1
    # Two or more views see it and agree on it.
    TRIANGULATED = 2


# 8-bit RGB for each `Support` value. The colors stay distinct under the common color vision deficiencies.
SUPPORT_COLORS = ((213, 48, 62), (240, 200, 60), (30, 130, 200))


@attrs.frozen(eq=False)
class Rendering(TensorRecord):
    """Per-pixel measurements in the cameras' world frame and units. Those that were not requested are None.

    `opacity` is the fraction of a ray that terminates on a surface. The remainder terminates on a background that
    has no confidence, such as a dense state's far boundary or a surfel state's backdrop layer.
    `depth` is planar z, and 0 for a ray that misses a dense state's volume.
    `uncertainty` is the expected relative error of that depth. `support` holds `Support` values.
    """

    rgb: Float[Tensor, "batch view 3 height width"] | None = None
    depth: Float[Tensor, "batch view height width"] | None = None
    normal: Float[Tensor, "batch view 3 height width"] | None = None
    point: Float[Tensor, "batch view 3 height width"] | None = None
    opacity: Float[Tensor, "batch view height width"] | None = None
    confidence: Float[Tensor, "batch view height width"] | None = None
    provenance: Float[Tensor, "batch view source height width"] | None = None
    uncertainty: Float[Tensor, "batch view height width"] | None = None
    support: UInt8[Tensor, "batch view height width"] | None = None

    def require(self, measurement: str) -> Tensor:
        """Return the field named `measurement`, or raise `ContractError` if it was not rendered."""
        values: Tensor | None = getattr(self, measurement)
        if values is None:
            raise ContractError(
                f"No {measurement} was rendered. Add '{measurement}' to the measurements, or to the loss's needs."
            )
        return values

    def _check_values(self) -> None:
        for name in ("rgb", "opacity", "confidence", "provenance"):
            self._require_range(name, 0, 1)
        self._require_range("depth", 0)
        self._require_range("uncertainty", 0)
        self._require_range("normal", -1, 1)
        self._require_range("point")
        self._require_range("support", 0, Support.TRIANGULATED)


MEASUREMENTS: tuple[str, ...] = tuple(attrs.fields_dict(Rendering))
