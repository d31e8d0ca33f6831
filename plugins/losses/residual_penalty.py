"""Penalizes completion at sites of high confidence."""

import attrs
import torch

from core.extension import Loss, LossConfig, LossOutput
from core.plugin import hookimpl
from core.records import Record


@attrs.frozen(kw_only=True)
class ResidualPenaltyConfig(LossConfig):
    """The options of the residual penalty loss."""

    weight: float = attrs.field(default=0.01, validator=attrs.validators.ge(0))


class ResidualPenaltyLoss(Loss):
    """Residual energy, weighted by squared confidence. It is zero for a state without evidence."""

    name = "residual_penalty"
    Config = ResidualPenaltyConfig
    needs = frozenset({"scene"})
    capturable = True

    def forward(self, record: Record) -> LossOutput:
        """Average over the confident sites, so that empty space does not dilute the penalty."""
        evidence = record.require_scene().state.evidence
        if evidence is None:
            return LossOutput({"residual_penalty": record.prediction.new_zeros((), dtype=torch.float32)})
        weight = evidence.confidence.detach().square().flatten(1)
        energy = (weight * evidence.residual_energy().flatten(1)).sum(1) / weight.sum(1).clamp_min(1)
        return LossOutput({"residual_penalty": energy.mean()})


@hookimpl
def scene_state_losses() -> list[type[Loss]]:
    """Register the loss."""
    return [ResidualPenaltyLoss]
