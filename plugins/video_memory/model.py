"""The `video_memory` plugin: the flow model with its presets and evaluation."""

from collections.abc import Callable, Sequence

from core.extension import Dataset, Evaluation, Model
from core.plugin import hookimpl
from plugins.video_memory.config import PRESETS
from plugins.video_memory.flow_model import FlowModel


class VideoMemory(FlowModel):
    """Pose-conditioned flow matching on a Wan transformer, with past frames as clean context."""

    name = "video_memory"
    presets = PRESETS

    def evaluate(
        self, dataset: Dataset, split: str, indices: Sequence[int], advance: Callable[[], None]
    ) -> Evaluation:
        """Score revisits, replay and loop closure against two baselines: no context, and a copy of the anchor."""
        # Imported here to keep matplotlib out of plugin discovery.
        from plugins.video_memory.evaluation import evaluate_video

        return evaluate_video(self, dataset, split, indices, advance)


@hookimpl
def scene_state_models() -> list[type[Model]]:
    """Register the model."""
    return [VideoMemory]
