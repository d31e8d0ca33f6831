"""The records of video frames and video windows."""

from collections.abc import Sequence
from typing import Self

import attrs
from jaxtyping import Bool, Float
from torch import Tensor

from core.records.base import TensorRecord
from core.records.views import Views, Window


@attrs.frozen(eq=False)
class VideoFrames(TensorRecord):
    """Posed frames, with optional planar `depth` in pose units and `dynamic` masks of moving objects."""

    views: Views
    depth: Float[Tensor, "batch view height width"] | None = None
    dynamic: Bool[Tensor, "batch view height width"] | None = None


@attrs.frozen(eq=False, kw_only=True)
class VideoWindow(Window):
    """A window with the optional inputs of the retrieval losses. The masks are labels, not model inputs."""

    dynamic: Bool[Tensor, "batch view height width"] | None = None
    context_dynamic: Bool[Tensor, "batch context_view context_height context_width"] | None = None
    # Cached latents, each encoded from a single frame.
    latents: Float[Tensor, "batch channel view rows columns"] | None = None
    context_latents: Float[Tensor, "batch channel context_view rows columns"] | None = None

    def select_context(self, views: Sequence[int]) -> Self:
        """Keep the context views with the indices `views`, with their dynamic masks and latents."""
        base_window = attrs.evolve(self, context_dynamic=None, context_latents=None)
        return attrs.evolve(
            Window.select_context(base_window, views),
            context_dynamic=None if self.context_dynamic is None else self.context_dynamic[:, list(views)],
            context_latents=None if self.context_latents is None else self.context_latents[:, :, list(views)],
        )
