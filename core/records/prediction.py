"""The record that a model passes to the losses, and its optional parts."""

from collections.abc import Mapping
from typing import Any

import attrs
from jaxtyping import Bool, Float, Int
from torch import Tensor

from core.errors import ContractError
from core.records.base import TensorRecord
from core.records.cameras import Cameras
from core.records.rendering import Rendering
from core.records.state import SceneState
from core.records.views import LabelledViews


@attrs.frozen(eq=False)
class SceneRecord(TensorRecord):
    """A state, its rendering from the target cameras, and the ground truth."""

    state: SceneState
    rendering: Rendering
    truth: LabelledViews


@attrs.frozen(eq=False)
class FlowRecord(TensorRecord):
    """A flow-matching step, where noisy = (1 - sigma) * clean + sigma * noise and velocity = noise - clean."""

    sigma: Float[Tensor, " batch"]
    velocity: Float[Tensor, "batch view channel height width"]
    true_velocity: Float[Tensor, "batch view channel height width"]
    # The schedule's training weight.
    weight: Float[Tensor, " batch"] | None = None
    # If true, `weight` applies to the main term alone, and not to other errors of the prediction.
    weights_main_term_only: bool = False


@attrs.frozen(eq=False, kw_only=True)
class GeometryRecord(TensorRecord):
    """Optional scene geometry. Depth is planar, in the units of the poses, and invalid unless it is positive."""

    # The depth assumed for frames that have none. It must not be derived from the targets.
    typical_depth: Float[Tensor, " batch"] | None = None
    depth: Float[Tensor, "batch view height width"] | None = None
    context_depth: Float[Tensor, "batch context_view context_height context_width"] | None = None
    # False for frames whose depth is ignored.
    trusted: Bool[Tensor, "batch view"] | None = None
    context_trusted: Bool[Tensor, "batch context_view"] | None = None
    # True on moving objects.
    dynamic: Bool[Tensor, "batch view height width"] | None = None
    context_dynamic: Bool[Tensor, "batch context_view context_height context_width"] | None = None


@attrs.frozen(eq=False)
class FeatureRecord(TensorRecord):
    """Hidden features of any one layer of the model, pooled over each frame."""

    target: Float[Tensor, "batch view feature"]
    context: Float[Tensor, "batch context_view feature"]


@attrs.frozen(eq=False)
class AttentionRecord(TensorRecord):
    """The attention `weights` of each target token over memory slots, and each context pixel's slot index or -1."""

    weights: Float[Tensor, "batch view token_row token_column slot"]
    slots: Int[Tensor, "batch context_view context_height context_width"]


@attrs.frozen(eq=False)
class Record(TensorRecord):
    """A prediction and its target, in RGB or in latents. A loss names the optional fields in its `needs`.

    `context_mask` is false where context was dropped. `model_log_error` is the model's own estimate of its error.
    `weight` is the product of the weight maps that losses have supplied for the main term.
    `shared` holds what earlier losses of the same step provide, by name.
    """

    separate_axes = ("context_cameras",)

    prediction: Float[Tensor, "batch view channel height width"]
    target: Float[Tensor, "batch view channel height width"]
    mask: Bool[Tensor, "batch view height width"]
    cameras: Cameras | None = None
    context: Float[Tensor, "batch context_view channel context_height context_width"] | None = None
    context_cameras: Cameras | None = None
    scene: SceneRecord | None = None
    context_mask: Bool[Tensor, "batch context_view context_height context_width"] | None = None
    flow: FlowRecord | None = None
    geometry: GeometryRecord | None = None
    features: FeatureRecord | None = None
    attention: AttentionRecord | None = None
    model_log_error: Float[Tensor, "batch view height width"] | None = None
    weight: Float[Tensor, "batch view height width"] | None = None
    shared: Mapping[str, Tensor] = attrs.field(factory=dict)

    def require(self, field: str) -> Any:
        """Return the optional `field`. Raise `ContractError` if it is None."""
        if (value := getattr(self, field)) is None:
            raise ContractError(f"This record has no {field}. Supply it, and add '{field}' to the loss's needs.")
        return value

    def require_scene(self) -> SceneRecord:
        """Return `scene`, which is supplied to a loss that needs "scene" or a rendered measurement."""
        scene: SceneRecord = self.require("scene")
        return scene

    def rendered(self, measurement: str) -> Tensor:
        """Return the rendered `measurement`, which the loss must list in its `needs`."""
        return self.require_scene().rendering.require(measurement)

    def squared_error(
        self, target: Float[Tensor, "batch view channel height width"] | None = None
    ) -> tuple[Float[Tensor, "batch view height width"], Bool[Tensor, "batch view height width"]]:
        """Return the float32 squared error to `target`, averaged over channels, and its valid mask."""
        target = self.target if target is None else target
        valid_mask = self.mask & target.isfinite().all(2)
        return (self.prediction.float() - target.float().where(valid_mask[:, :, None], 0)).square().mean(
            2
        ), valid_mask

    def _check_axes(self) -> None:
        geometry = self.geometry if isinstance(self.geometry, GeometryRecord) else GeometryRecord()
        for prefix, frames in (("", self.target), ("context_", self.context)):
            for owner, name, pooling in (
                (geometry, f"{prefix}depth", "core.pool_depth({}, {})"),
                (geometry, f"{prefix}dynamic", "core.retrieval.pool_mask({}, {})"),
                (self, f"{prefix}mask", "~core.retrieval.pool_mask(~{}, {})"),
            ):
                _validate_map_size(name, getattr(owner, name), frames, pooling)
        super()._check_axes()

    def _check_sizes(self) -> None:
        if (
            self.context is not None
            and self.context_cameras
            and self.context_cameras.count != self.context.shape[1]
        ):
            raise ContractError(
                f"`context` has {self.context.shape[1]} frames, but {self.context_cameras.count} cameras."
            )


def _validate_map_size(name: str, values: Any, frames: Any, pooling: str) -> None:
    """Raise `ContractError` if the map `values` has the video's resolution or frame rate instead of the latents'.

    `pooling` is the template of the expression that pools it. Other mismatches are left to the axis check.
    """
    if not (isinstance(values, Tensor) and isinstance(frames, Tensor) and values.ndim == 4 and frames.ndim == 5):
        return
    batch_size, frame_count, _, height, width = frames.shape
    fixes = []
    if values.shape[1] > frame_count:
        fixes.append("Select one map for each latent frame with core.LatentLayout().pose_frames.")
    if values.shape[2:] != (height, width):
        factor = values.shape[3] // width
        is_poolable = values.shape[2:] == (factor * height, factor * width)
        prefix = "Pool it with" if is_poolable else "Resize it to a multiple of that size, and pool it with"
        fixes.append(f"{prefix} {pooling.format(name, factor if is_poolable else 'factor')}.")
    if fixes:
        expected_shape = (batch_size, frame_count, height, width)
        raise ContractError(
            f"{name} must have shape {expected_shape}, got {tuple(values.shape)}. {' '.join(fixes)}"
        )
