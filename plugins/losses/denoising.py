"""The main term of a flow-matching model."""

from core.extension import Loss, LossOutput, masked_mean
from core.plugin import hookimpl
from core.records import FlowRecord, Record


class DenoisingLoss(Loss):
    """Squared error of the velocity, times the schedule's weight and any weight maps."""

    name = "denoising"
    needs = frozenset({"flow"})
    is_main = True

    def forward(self, record: Record) -> LossOutput:
        """Also log the unweighted error, whose spikes are not hidden by the weights."""
        flow: FlowRecord = record.require("flow")
        weighted = error = (flow.velocity.float() - flow.true_velocity.float()).square().mean(2)
        if flow.weight is not None:
            weighted = weighted * flow.weight[:, None, None, None]
        if record.weight is not None:
            weighted = weighted * record.weight
        metrics = {"velocity_error": masked_mean(error.detach(), record.mask)}
        return LossOutput({"denoising": masked_mean(weighted, record.mask)}, metrics=metrics)


@hookimpl
def scene_state_losses() -> list[type[Loss]]:
    """Register the loss."""
    return [DenoisingLoss]
