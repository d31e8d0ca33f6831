"""The interface of a model, which is all that the trainer depends on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import attrs
from jaxtyping import Float
from PIL.Image import Image
from torch import Tensor, nn

from core.extension.dataset import Dataset
from core.extension.declarations import DeclaresNameSets
from core.plugin import Plugin
from core.records import Record, Window

Metrics = dict[str, float]


@attrs.frozen
class Evaluation:
    """The metrics of the model and its baselines by row, the model's metrics by scene, and a contact sheet."""

    rows: dict[str, Metrics]
    scenes: dict[str, Metrics] = attrs.field(factory=dict)
    picture: Image | None = None
    # Additional images by name, for the run's dashboards.
    images: dict[str, Image] = attrs.field(factory=dict)
    # The distinct (height, width) of the target images that were scored.
    image_sizes: Sequence[tuple[int, int]] = ()


class Model(DeclaresNameSets, Plugin, nn.Module, ABC):
    """Maps a window to a record, and defines its own evaluation."""

    kind = "model"
    name_set_attributes = ("supplies",)
    # The names that a loss may list in its `needs`.
    supplies: frozenset[str] = frozenset()
    # True if `forward` applies `Window.context_mask` itself. Dropped context pixels then keep their values.
    applies_context_mask: ClassVar[bool] = False

    def __init__(self, config: Any = None) -> None:
        super().__init__()
        self.config = config or self.Config()

    @abstractmethod
    def forward(self, window: Window, needs: Collection[str] = ()) -> Record:
        """Predict the targets of `window`. Of the record's optional parts, compute only those in `needs`."""

    @abstractmethod
    def evaluate(
        self, dataset: Dataset, split: str, indices: Sequence[int], advance: Callable[[], None]
    ) -> Evaluation:
        """Score the windows `indices` of `split` in a row named "model", calling `advance` after each.

        Other rows that depend on the weights have names that start with "model". The remaining rows are baselines.
        """

    def clipping_groups(self) -> list[list[nn.Parameter]]:
        """Return the parameter groups whose gradients are clipped separately. The first one's norm is logged."""
        return [list(self.parameters())]

    def statistics(self, record: Record) -> dict[str, Float[Tensor, ""]]:
        """Return additional metrics of `record` to log with the losses."""
        return {}
