"""The states and renderings that diagnostics are computed on."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Self

import attrs
import torch
from jaxtyping import Float
from torch import Tensor

from core.extension.dataset import Dataset
from core.geometry.labels import get_valid_depth
from core.models.scene_model import SceneModel
from core.records import Cameras, LabelledViews, Rendering, SceneState, Window
from core.rendering.renderer import list_measurements, render


@attrs.frozen(eq=False)
class RenderedView:
    """A state's rendering at named cameras, without provenance, whose size grows with the context."""

    name: str
    state: SceneState
    cameras: Cameras

    @cached_property
    @torch.no_grad()
    def rendering(self) -> Rendering:
        """The measurements, which are rendered on first use."""
        return render(self.state, self.cameras, set(list_measurements(self.state)) - {"provenance"})


@attrs.frozen(eq=False)
class Sample(RenderedView):
    """A rendered view and its ground truth."""

    target: LabelledViews

    def compute_color_error(self) -> Float[Tensor, "batch view height width"]:
        """Return the mean absolute RGB error, or NaN where the target is masked."""
        error = (self.rendering.require("rgb") - self.target.views.images).abs().mean(2)
        return error.where(self.target.valid_mask, torch.nan)

    def compute_depth_error(self) -> Float[Tensor, "batch view height width"]:
        """Return the relative depth error, or NaN where the target has no depth."""
        depth, valid_mask = get_valid_depth(self.target)
        return (self.rendering.require("depth") / depth - 1).abs().where(valid_mask, torch.nan)


@attrs.frozen(eq=False)
class AuditContext:
    """States, their renderings at some of their own context views, and those at held-out views."""

    states: Sequence[SceneState]
    input_views: Sequence[RenderedView]
    samples: Sequence[Sample]
    # The largest magnitude that a residual may have, if it is known.
    residual_bound: float | None

    @property
    def image_sizes(self) -> list[tuple[int, int]]:
        """The distinct heights and widths of the rendered views."""
        return sorted({(view.cameras.height, view.cameras.width) for view in (*self.input_views, *self.samples)})

    @property
    def has_depth(self) -> bool:
        """True if a held-out view has a depth label."""
        return any(get_valid_depth(sample.target)[1].any() for sample in self.samples)

    def gather_pixels(self, *functions: Callable[[Sample], Tensor]) -> Float[Tensor, "function pixel"]:
        """Evaluate per-pixel `functions` on all held-out views, and keep the pixels where none is NaN."""
        values = torch.stack(
            [torch.cat([f(sample).double().flatten() for sample in self.samples]) for f in functions]
        )
        return values[:, ~values.isnan().any(0)].cpu()


@attrs.frozen(eq=False)
class RunContext(AuditContext):
    """A model and the windows that it is audited on. Each window has one state and one sample."""

    model: SceneModel
    dataset: Dataset
    split: str
    window_indices: Sequence[int]
    windows: Sequence[Window]

    @classmethod
    @torch.no_grad()
    def from_dataset(cls, model: SceneModel, dataset: Dataset, split: str, window_count: int) -> Self:
        """Encode up to `window_count` evenly spaced windows of `split`, with `model` put in evaluation mode."""
        model.eval()
        indices = dataset.spread(split, window_count)
        windows = [dataset.window(split, index).to(model.device) for index in indices]
        states, input_views, samples = [encode_window(model, window) for window in windows], [], []
        for index, window, state in zip(indices, windows, states, strict=True):
            name = dataset.scene_name(split, index)
            input_views.append(
                Sample(name, state, window.context.cameras, LabelledViews(window.context, mask=window.context_mask))
            )
            samples.append(Sample(name, state, window.target.views.cameras, window.target))
        bound = model.architecture.residual_bound
        return cls(states, input_views, samples, bound, model, dataset, split, indices, windows)


def encode_window(model: SceneModel, window: Window) -> SceneState:
    """Return the state from the training forward pass, which has access to the targets, so that a leak shows."""
    state: SceneState = model(window).require_scene().state
    return state
