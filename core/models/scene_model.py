"""The adapter from an architecture to a model."""

from collections.abc import Callable, Collection, Mapping, Sequence

import attrs
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from core.config.schema import VolumeConfig
from core.devices import get_cached_constant
from core.errors import ContractError
from core.extension.architecture import Architecture
from core.extension.dataset import Dataset
from core.extension.model import Evaluation, Model
from core.records import (
    MAX_CONTEXT_VIEWS,
    MEASUREMENTS,
    GeometryRecord,
    Record,
    SceneRecord,
    SceneState,
    Views,
    Window,
)
from core.rendering.renderer import list_measurements, render
from core.scoring.windows import evaluate_scenes
from core.stereo.volume_fitting import fit_volume


class SceneModel(Model):
    """Fits a volume to the context views, encodes them with `architecture`, and renders the targets."""

    supplies = frozenset({"scene", "context", *MEASUREMENTS} - {"uncertainty"})
    capturable = True
    # True if the weights were loaded from a run that trained the expected depth error against depth labels.
    has_calibrated_uncertainty = False

    def __init__(self, architecture: Architecture, volume: VolumeConfig | None = None) -> None:
        super().__init__(volume or VolumeConfig())
        self.architecture = architecture
        self.supplies = self.supplies.union(architecture.supplies)
        if architecture.stores_uncertainty:
            self.supplies = self.supplies | {"uncertainty", "model_log_error"}

    @property
    def device(self) -> torch.device:
        """The device of the architecture's parameters."""
        return next(self.parameters(), torch.empty(0)).device

    def encode(self, context: Views, *, metric: bool = False) -> SceneState:
        """Validate the views `context` and encode them into a state. `metric` declares poses in meters."""
        context = context.validate().to(self.device)
        return self._encode(context, torch.full((len(context.images),), metric, device=self.device))[0]

    def forward(self, window: Window, needs: Collection[str] = ()) -> Record:
        """Encode only the context views of `window`, then render its targets."""
        window = window.without_dropped_context()
        state, auxiliary_outputs = self._encode(window.context, window.metric, needs)
        record = build_record(state, window, needs)
        return attrs.evolve(record, shared=auxiliary_outputs) if auxiliary_outputs else record

    def evaluate(
        self, dataset: Dataset, split: str, indices: Sequence[int], advance: Callable[[], None]
    ) -> Evaluation:
        """Score the renderings, and as baselines the nearest context view and a constant depth."""

        def predict(window: Window) -> Record:
            record: Record = self(window.to(self.device), ("depth", "normal"))
            advance()
            return record.to("cpu")

        return evaluate_scenes(predict, dataset, split, indices)

    def statistics(self, record: Record) -> dict[str, Float[Tensor, ""]]:
        """Return the state's mean evidence, unknown probability, gate and residual energy."""
        evidence = record.require_scene().state.evidence
        if evidence is None:
            return {}
        return {
            "state/mean_evidence": evidence.confidence.mean(),
            "state/unknown_probability": evidence.unknown_probability.mean(),
            "state/gate": evidence.gate.mean(),
            "state/residual_energy": evidence.residual_energy().mean(),
        }

    def _encode(
        self, context: Views, metric: Bool[Tensor, " batch"], needs: Collection[str] = ()
    ) -> tuple[SceneState, Mapping[str, Tensor]]:
        if context.cameras.count > MAX_CONTEXT_VIEWS:
            raise ContractError(
                f"A state is built from 1 to {MAX_CONTEXT_VIEWS} views, not {context.cameras.count}."
            )
        volume = fit_volume(context, metric, self.config)
        if any(name in needs for name in self.architecture.supplies):
            state, auxiliary_outputs = self.architecture.encode_with_auxiliary_outputs(context, volume)
        else:
            state, auxiliary_outputs = self.architecture(context, volume), {}
        return attrs.evolve(state, context_cameras=context.cameras), auxiliary_outputs


def build_record(state: SceneState, window: Window, needs: Collection[str]) -> Record:
    """Render the targets of `window` from `state`, with RGB and the measurements in `needs`."""
    target = window.target
    requested = {"rgb", *needs, *(["uncertainty"] * ("model_log_error" in needs))}
    rendering = render(
        state, target.views.cameras, [name for name in list_measurements(state) if name in requested]
    )
    return Record(
        prediction=rendering.require("rgb"),
        target=target.views.images,
        mask=target.valid_mask,
        cameras=target.views.cameras,
        context=window.context.images,
        context_cameras=window.context.cameras,
        scene=SceneRecord(state, rendering, target),
        context_mask=window.context_mask,
        geometry=_build_geometry_record(state, window) if "context" in needs else None,
        model_log_error=None if rendering.uncertainty is None else rendering.uncertainty.log(),
    )


def _build_geometry_record(state: SceneState, window: Window) -> GeometryRecord:
    """Include the depth labels of `window`, if any, which exclude occluded correspondences."""
    volume = state.volume
    center = volume.to_world(get_cached_constant(volume.shape, volume.corner).expand(len(volume.corner), 1, 3) / 2)
    distance = (center - window.context.cameras.position).norm(dim=-1).mean(1)
    return GeometryRecord(
        typical_depth=distance.float(), depth=window.target.depth, context_depth=window.context_depth
    )
