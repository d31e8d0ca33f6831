"""The interface of a loss."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import attrs
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from core.extension.declarations import DeclaresNameSets
from core.plugin import Plugin
from core.precision import full_precision
from core.records import Record

GRADIENT_DESTINATIONS = frozenset({"model", "head"})


@attrs.frozen(kw_only=True)
class LossConfig:
    """The base config of a loss. `weight` multiplies the sum of its terms."""

    weight: float = attrs.field(default=1.0, validator=attrs.validators.ge(0))


@attrs.frozen(eq=False)
class LossOutput:
    """`terms` are the unweighted scalars to minimize. `metrics` are only logged."""

    terms: Mapping[str, Float[Tensor, ""]]
    metrics: Mapping[str, Float[Tensor, ""]] = attrs.field(factory=dict, kw_only=True)
    # Per-pixel weights of the main term.
    weight_map: Float[Tensor, "batch view height width"] | None = attrs.field(default=None, kw_only=True)
    # The tensors named in `Loss.provides`.
    shared: Mapping[str, Tensor] = attrs.field(factory=dict, kw_only=True)


class Loss(DeclaresNameSets, Plugin, nn.Module, ABC):
    """Computes loss terms from a record. A head must be built in `__init__` to be optimized and saved."""

    kind = "loss"
    name_set_attributes = ("needs", "provides", "trains")
    Config: ClassVar[type[Any]] = LossConfig
    # The inputs that the model or another loss must supply: fields of `Record`, measurements or shared tensors.
    needs: frozenset[str] = frozenset()
    # The keys of `LossOutput.shared`.
    provides: ClassVar[frozenset[str]] = frozenset()
    # The parameters that receive the gradient: the "model", the loss's own "head", both or neither.
    trains: frozenset[str] = frozenset({"model"})
    # The main term runs last and applies `Record.weight`.
    is_main: ClassVar[bool] = False

    def __init__(self, config: Any = None) -> None:
        super().__init__()
        self.config = config or self.Config()

    @full_precision
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run `forward` with autocast disabled."""
        return super().__call__(*args, **kwargs)

    @abstractmethod
    def forward(self, record: Record) -> LossOutput:
        """Return the named terms and metrics of `record`."""


def masked_mean(values: Float[Tensor, "*shape"], mask: Bool[Tensor, "*shape"]) -> Float[Tensor, ""]:
    """Return the mean of `values` where `mask` is true, or 0 if it is true nowhere.

    Replace NaN labels before computing `values`: masking excludes them from the mean, but not from the gradient.
    """
    return torch.where(mask, values, 0).sum() / mask.sum().clamp_min(1)
