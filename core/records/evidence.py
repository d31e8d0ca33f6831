"""The decomposition of a state into what the context views support and what completion added."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs
import torch
from jaxtyping import Float, Int
from torch import Tensor

from core.errors import ContractError
from core.records.base import TOLERANCE, TensorRecord
from core.records.color import shift_color_logits

# The minimum distance of a base color from 0 and 1, whose infinite logits no residual could change.
COLOR_MARGIN = 0.002


def compute_gate(confidence: Float[Tensor, "*shape"], floor: float) -> Float[Tensor, "*shape"]:
    """Return the completion gate, which falls from 1 at `confidence` 0 to `floor` at `confidence` 1."""
    return floor + (1 - floor) * (1 - confidence)


def bound_residual(values: Float[Tensor, "*shape"], bound: float) -> Float[Tensor, "*shape"]:
    """Limit `values` smoothly to (-`bound`, `bound`), with unit slope at zero."""
    return bound * (values / bound).tanh()


@attrs.frozen(eq=False)
class StateEvidence(TensorRecord):
    """The parts of `state = base + gate * residual`, site by site. A site is a voxel or a surfel.

    `confidence` is cross-view support, and `unknown_probability` is its complement.
    `provenance` sums to 1 over the context views, or to 0 where no view sees the site.
    If `provenance_indices` is given, provenance is sparse: it has a few slots at each site, and those are the
    views that the slots refer to. The residuals are stored before gating.
    """

    confidence: Float[Tensor, " batch *site"]
    unknown_probability: Float[Tensor, " batch *site"]
    provenance: Float[Tensor, "batch source *site"]
    base_density_logits: Float[Tensor, " batch *site"]
    base_color: Float[Tensor, "batch 3 *site"]
    density_residual: Float[Tensor, " batch *site"]
    color_logit_residual: Float[Tensor, "batch 3 *site"]
    gate: Float[Tensor, " batch *site"]
    provenance_indices: Int[Tensor, "batch source *site"] | None = attrs.field(default=None, kw_only=True)

    @classmethod
    def derive_fields(cls, fields: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return the complement of the confidence."""
        return {"unknown_probability": 1 - fields["confidence"]}

    def get_view_provenance(self, view_indices: Sequence[int]) -> Float[Tensor, "batch view *site"]:
        """Return the provenance of the context views at `view_indices`, from dense or sparse storage."""
        if self.provenance_indices is None:
            return self.provenance[:, list(view_indices)]
        return torch.stack(
            [(self.provenance * (self.provenance_indices == index)).sum(1) for index in view_indices], 1
        )

    def get_dominant_view(self) -> Int[Tensor, " batch *site"]:
        """Return the index of the context view with the most provenance at each site."""
        slots = self.provenance.max(1, keepdim=True).indices
        return (slots if self.provenance_indices is None else self.provenance_indices.gather(1, slots).long())[:, 0]

    def compute_density_logits(self) -> Float[Tensor, " batch *site"]:
        """Add the gated residual to the base density."""
        return self.base_density_logits + self.gate * self.density_residual

    def compute_color(self) -> Float[Tensor, "batch 3 *site"]:
        """Add the gated residual to the logit of the base color."""
        return shift_color_logits(self.base_color, self.gate[:, None] * self.color_logit_residual)

    def get_residuals(self) -> dict[str, Tensor]:
        """Return every learned field by name."""
        return {name: values for name, values in self.named_tensors() if name.endswith("_residual")}

    def without_residuals(self) -> Self:
        """Return a copy whose residuals are zero."""
        return attrs.evolve(
            self, **{name: torch.zeros_like(values) for name, values in self.get_residuals().items()}
        )

    def residual_energy(self) -> Float[Tensor, " batch *site"]:
        """Return the sum over the residual fields of their mean square across channels, before gating."""
        squares = [values.square() for values in self.get_residuals().values()]
        first, *others = (square.mean(1) if square.ndim > self.gate.ndim else square for square in squares)
        return sum(others, first)

    def _check_values(self) -> None:
        for name in ("confidence", "unknown_probability", "provenance", "base_color", "gate"):
            self._require_range(name, 0, 1)
        for name in ("base_density_logits", *self.get_residuals()):
            self._require_range(name)
        if (self.confidence + self.unknown_probability - 1).abs().max() > TOLERANCE:
            raise ContractError("StateEvidence.unknown_probability must be 1 - confidence.")
        total = self.provenance.sum(1)
        invalid_mask = torch.minimum(total.abs(), (total - 1).abs()) > TOLERANCE
        if invalid_mask.any():
            raise ContractError(
                "StateEvidence.provenance must sum to 1 over views, or to 0 where no view sees the site, "
                f"but one site sums to {total[invalid_mask][0].item():g}."
            )
        if ((total < 0.5) & (self.confidence > 0)).any():
            raise ContractError("StateEvidence.confidence must be 0 where no view has provenance.")
        if self.provenance_indices is not None and self.provenance_indices.min() < 0:
            raise ContractError("StateEvidence.provenance_indices must not be negative.")
