"""Supervises rendered depth."""

from core.extension import Loss, LossOutput, masked_mean
from core.geometry import classify_depth_labels
from core.plugin import hookimpl
from core.records import Record


class DepthLoss(Loss):
    """Absolute error of log depth, where the true surface lies inside the volume."""

    name = "depth"
    needs = frozenset({"depth"})
    capturable = True

    def forward(self, record: Record) -> LossOutput:
        """Exclude surfaces outside the volume, which no density inside it can explain."""
        scene = record.require_scene()
        labels = classify_depth_labels(scene.truth, scene.state.bounds)
        error = (record.rendered("depth") / labels.depth).clamp_min(1e-3).log().abs()
        coverage = masked_mean(labels.inside.float(), labels.valid_mask)
        return LossOutput(
            {"depth": masked_mean(error, labels.inside & record.mask)}, metrics={"coverage": coverage}
        )


@hookimpl
def scene_state_losses() -> list[type[Loss]]:
    """Register the loss."""
    return [DepthLoss]
