"""Method B: a frame that revisits an earlier pose must match the context frame at that pose."""

import attrs
from attrs.validators import ge, le

from core.extension import Loss, LossConfig, LossOutput, masked_mean
from core.plugin import hookimpl
from core.records import Record
from core.retrieval import (
    CorrespondenceModel,
    ReprojectionConfig,
    find_retrievable_pixels,
    find_revisits,
    get_record_cameras,
)


@attrs.frozen(kw_only=True)
class AnchorConfig(LossConfig):
    """A revisit is a target within `distance` (in pose units) and `degrees` of a context frame, its anchor."""

    distance: float = attrs.field(default=0.5, validator=ge(0))
    degrees: float = attrs.field(default=10.0, validator=[ge(0), le(180)])
    reprojection: ReprojectionConfig = ReprojectionConfig()


class AnchorConsistency(Loss):
    """Squared error between revisiting frames and their warped anchor frames, times the schedule's weight."""

    name = "anchor_consistency"
    Config = AnchorConfig
    needs = frozenset({"context"})

    def forward(self, record: Record) -> LossOutput:
        """Exclude revisits that cannot be warped, since a misaligned anchor penalizes a correct prediction."""
        revisits = find_revisits(
            *get_record_cameras(record), distance=self.config.distance, degrees=self.config.degrees
        )
        anchor = find_retrievable_pixels(record, self.config.reprojection, revisits)
        error, valid_mask = record.squared_error(anchor.expected)
        if record.flow and record.flow.weight is not None and not record.flow.weights_main_term_only:
            error = error * record.flow.weight[:, None, None, None]
        loss_mask = valid_mask & anchor.covered & (anchor.level > CorrespondenceModel.FRUSTUM)[..., None, None]
        metrics = {
            "revisiting_frames": revisits.any(-1).float().mean(),
            "compared_pixels": loss_mask.float().mean(),
        }
        return LossOutput({self.name: masked_mean(error, loss_mask)}, metrics=metrics)


@hookimpl
def scene_state_losses() -> list[type[Loss]]:
    """Register the loss."""
    return [AnchorConsistency]
