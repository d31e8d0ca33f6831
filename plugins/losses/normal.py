"""Supervises rendered normals."""

import attrs

from core.extension import Loss, LossConfig, LossOutput, masked_mean
from core.geometry import classify_depth_labels, get_valid_normals
from core.plugin import hookimpl
from core.records import Record


@attrs.frozen(kw_only=True)
class NormalConfig(LossConfig):
    """The options of the normal loss."""

    weight: float = attrs.field(default=0.15, validator=attrs.validators.ge(0))


class NormalLoss(Loss):
    """One minus the cosine between rendered and true normals."""

    name = "normal"
    Config = NormalConfig
    needs = frozenset({"normal"})
    capturable = True

    def forward(self, record: Record) -> LossOutput:
        """Compare the pixels that have a normal, unless their surface is known to lie outside the volume."""
        scene = record.require_scene()
        normal, has_normal = get_valid_normals(scene.truth)
        depth = classify_depth_labels(scene.truth, scene.state.bounds)
        valid_mask = has_normal & (depth.inside | ~depth.valid_mask)
        cosine = (record.rendered("normal") * normal).sum(2)
        return LossOutput({"normal": masked_mean(1 - cosine, valid_mask & record.mask)})


@hookimpl
def scene_state_losses() -> list[type[Loss]]:
    """Register the loss."""
    return [NormalLoss]
