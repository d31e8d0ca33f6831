"""The interface of an architecture."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from jaxtyping import Bool
from torch import Tensor, nn

from core.plugin import Plugin
from core.records import SceneState, Views, Volume
from core.records.depth_maps import DepthMaps


class Architecture(Plugin, nn.Module, ABC):
    """Encodes context views into a state. It receives no target view, depth or label."""

    kind = "architecture"
    # True if its states store an expected relative depth error, which a loss can then train.
    stores_uncertainty: ClassVar[bool] = False
    # True if it implements `estimate_depth`, so that a whole capture can be encoded view by view.
    estimates_depth: ClassVar[bool] = False
    # The names that a loss may list in its `needs` to read the auxiliary outputs from `Record.shared`.
    supplies: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, config: Any = None) -> None:
        super().__init__()
        self.config = config or self.Config()

    @property
    def residual_bound(self) -> float | None:
        """The maximum magnitude of a residual, which the audit enforces."""
        return getattr(self.config, "residual_bound", None)

    @abstractmethod
    def forward(self, context: Views, volume: Volume) -> SceneState:
        """Encode `context` in `volume`, which was fitted to it. `volume.localize` gives cameras in voxels."""

    def encode_with_auxiliary_outputs(
        self, context: Views, volume: Volume
    ) -> tuple[SceneState, Mapping[str, Tensor]]:
        """Return the state of `forward` and intermediate tensors, for a loss that needs a name in `supplies`."""
        return self(context, volume), {}

    def estimate_depth(
        self,
        views: Views,
        *,
        valid_mask: Bool[Tensor, "1 view height width"] | None = None,
        advance: Callable[[], object] | None = None,
    ) -> DepthMaps:
        """Estimate the depth of every view of a capture, in the units of its cameras.

        `views` is a batch of one with any number of views. Pixels where `valid_mask` is false are not matched.
        `advance` is called once for each view, as the work progresses.
        """
        raise NotImplementedError(f"The architecture '{self.name}' does not estimate per-view depth.")
