"""Increases the weight of the pixels that the context shows."""

from typing import Literal

import attrs

from core.extension import Loss, LossConfig, LossOutput, masked_mean
from core.plugin import hookimpl
from core.records import Record
from core.retrieval import CorrespondenceModel, ReprojectionConfig, reprojection_confidence
from plugins.losses.weighting import compute_sample_mean


@attrs.frozen(kw_only=True)
class ReprojectionWeightConfig(LossConfig):
    """`weight` is the maximum additional weight. Uncovered pixels have weight 1 before normalization."""

    # "failed" weights covered pixels by 1 - confidence, and "covered" weights them equally.
    stress: Literal["failed", "covered"] = "failed"
    normalise: bool = True
    reprojection: ReprojectionConfig = ReprojectionConfig()


class ReprojectionWeight(Loss):
    """Weights the main term by 1 + weight * coverage * (1 - confidence)."""

    name = "reprojection_weight"
    Config = ReprojectionWeightConfig
    needs = frozenset({"context"})
    trains = frozenset()

    def forward(self, record: Record) -> LossOutput:
        """Return a weight map, and log the coverage, the confidence and the fraction of frames at each level."""
        reprojection = reprojection_confidence(record, self.config.reprojection)
        emphasis = (
            reprojection.coverage * (1 - reprojection.confidence)
            if self.config.stress == "failed"
            else reprojection.coverage
        )
        weights = 1 + self.config.weight * emphasis
        metrics = {
            "coverage": masked_mean(reprojection.coverage, record.mask),
            "confidence": masked_mean(reprojection.confidence, reprojection.coverage > 0),
            **{
                f"{level.name.lower()}_frames": (reprojection.level == level).float().mean()
                for level in CorrespondenceModel
            },
        }
        return LossOutput(
            {},
            metrics=metrics,
            weight_map=weights / compute_sample_mean(weights, record.mask) if self.config.normalise else weights,
        )


@hookimpl
def scene_state_losses() -> list[type[Loss]]:
    """Register the loss."""
    return [ReprojectionWeight]
