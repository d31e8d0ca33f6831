"""Images with their cameras, and the windows that data sets serve."""

from collections.abc import Sequence
from typing import Self

import attrs
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from core.errors import ContractError
from core.records.base import TensorRecord
from core.records.cameras import Cameras

MAX_CONTEXT_VIEWS = 16


@attrs.frozen(eq=False)
class Views(TensorRecord):
    """RGB images in [0, 1] and their cameras. They carry no labels, so an architecture cannot read any."""

    images: Float[Tensor, "batch view 3 height width"]
    cameras: Cameras

    def select(self, views: Sequence[int]) -> Self:
        """Keep the views at the indices `views`."""
        return self.map(lambda tensor: tensor[:, list(views)])

    def _check_sizes(self) -> None:
        size = (self.cameras.height, self.cameras.width)
        if self.images.shape[-2:] != size:
            raise ContractError(
                f"The images are {tuple(self.images.shape[-2:])} but their cameras are for {size}. "
                "Use Cameras.resized after resizing images."
            )

    def _check_values(self) -> None:
        self._require_range("images", 0, 1)


@attrs.frozen(eq=False)
class LabelledViews(TensorRecord):
    """Views with their optional ground truth.

    `depth` is planar z in world units; a pixel that is not finite and positive has no label.
    `normal` is in the world frame and faces the camera; a zero or NaN vector is no label.
    `mask` is false where a pixel is to be ignored.
    """

    views: Views
    depth: Float[Tensor, "batch view height width"] | None = None
    normal: Float[Tensor, "batch view 3 height width"] | None = None
    mask: Bool[Tensor, "batch view height width"] | None = None

    @property
    def valid_mask(self) -> Bool[Tensor, "batch view height width"]:
        """`mask`, or all true if that is None."""
        return torch.ones_like(self.views.images[:, :, 0], dtype=torch.bool) if self.mask is None else self.mask


@attrs.frozen(eq=False)
class Window(TensorRecord):
    """Context views to encode and target views to predict. `metric` says that the world is in metres."""

    separate_axes = ("context",)

    context: Views
    target: LabelledViews
    metric: Bool[Tensor, " batch"]
    # False where a transform dropped context.
    context_mask: Bool[Tensor, "batch context_view context_height context_width"] | None = None
    # A label, like the target's depth, for the losses alone.
    context_depth: Float[Tensor, "batch context_view context_height context_width"] | None = None

    def select_context(self, views: Sequence[int]) -> Self:
        """Keep the context views at the indices `views`, with their masks and labels."""
        maps = {name: getattr(self, name) for name in ("context_mask", "context_depth")}
        kept = {name: values[:, list(views)] for name, values in maps.items() if values is not None}
        return attrs.evolve(self, context=self.context.select(views), **kept)

    def without_dropped_context(self) -> Self:
        """Remove the context views that are masked in every batch item, since an architecture takes no mask."""
        if self.context_mask is None:
            return self
        kept = self.select_context(self.context_mask.any((0, 2, 3)).nonzero().flatten().tolist() or [0])
        return attrs.evolve(kept, context_mask=None) if kept.context_mask.all() else kept  # type: ignore[union-attr]
