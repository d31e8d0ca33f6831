"""The interfaces of context samplers and context transforms."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from torch import Tensor

from core.plugin import Plugin
from core.records import Cameras


class ContextSampler(Plugin, ABC):
    """Selects context frames from the earlier frames of a sequence. Its only source of randomness is `random`."""

    kind = "sampler"

    def __init__(self, config: Any = None) -> None:
        self.config = config or self.Config()

    @abstractmethod
    def choose(
        self, cameras: Cameras, targets: Sequence[int], count: int, progress: float, random: np.random.Generator
    ) -> list[int] | None:
        """Return the indices of `count` frames that precede all `targets`, or None to request another window.

        `cameras` is a complete sequence, and `progress` increases from 0 to 1 during training.
        """


class ContextTransform(Plugin, ABC):
    """Augments the context during training. Its only source of randomness is `random`."""

    kind = "transform"

    def __init__(self, config: Any = None) -> None:
        self.config = config or self.Config()

    @abstractmethod
    def __call__(
        self,
        context: Float[Tensor, "batch view channel height width"],
        mask: Bool[Tensor, "batch view height width"],
        random: np.random.Generator,
    ) -> tuple[Float[Tensor, "batch view channel height width"], Bool[Tensor, "batch view height width"]]:
        """Return the transformed `context`, and `mask` with the dropped pixels set to false."""
