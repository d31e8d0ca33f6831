"""Method A, as precision weighting: more weight where the predicted error is low."""

from core.extension import Loss, LossOutput
from core.plugin import hookimpl
from core.records import Record
from plugins.losses.weighting import ReweightConfig, compute_exponential_weights


class ReweightPrecision(Loss):
    """Weights the main term by exp(-um), which emphasizes pixels with a low predicted error."""

    name = "reweight_precision"
    Config = ReweightConfig
    needs = frozenset({"log_error"})
    trains = frozenset()

    def forward(self, record: Record) -> LossOutput:
        """Supply a weight map and no term."""
        return LossOutput(
            {}, weight_map=compute_exponential_weights(-record.shared["log_error"], record.mask, self.config)
        )


@hookimpl
def scene_state_losses() -> list[type[Loss]]:
    """Register the loss."""
    return [ReweightPrecision]
