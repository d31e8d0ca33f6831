"""Supervises rendered opacity."""

import attrs

from core.extension import Loss, LossConfig, LossOutput, masked_mean
from core.geometry import classify_depth_labels
from core.plugin import hookimpl
from core.records import Record


@attrs.frozen(kw_only=True)
class OpacityConfig(LossConfig):
    """The options of the opacity loss."""

    weight: float = attrs.field(default=0.1, validator=attrs.validators.ge(0))


class OpacityLoss(Loss):
    """Opacity must be 1 where the true surface is inside the volume, and 0 where it is beyond."""

    name = "opacity"
    Config = OpacityConfig
    needs = frozenset({"opacity"})
    capturable = True

    def forward(self, record: Record) -> LossOutput:
        """Return the squared error of the opacity on rays whose depth is known."""
        scene = record.require_scene()
        labels = classify_depth_labels(scene.truth, scene.state.bounds)
        error = (record.rendered("opacity") - labels.inside.float()).square()
        return LossOutput({"opacity": masked_mean(error, (labels.inside | labels.beyond) & record.mask)})


@hookimpl
def scene_state_losses() -> list[type[Loss]]:
    """Register the loss."""
    return [OpacityLoss]
