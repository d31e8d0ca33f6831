"""Learns the log error of a prediction, without a gradient to the prediction."""

from typing import Literal

import attrs
from attrs.validators import ge, gt, le
from jaxtyping import Bool, Float
from torch import Tensor

from core.extension import Loss, LossConfig, LossOutput, masked_mean
from core.geometry import classify_depth_labels
from core.networks import PixelHead
from core.plugin import hookimpl
from core.records import Record


@attrs.frozen(kw_only=True)
class UncertaintyConfig(LossConfig):
    """The error to predict, and the source of the estimate."""

    # The record's channels: 3 for RGB, 16 for Wan's latents.
    channels: int = attrs.field(default=3, validator=ge(1))
    hidden: int = attrs.field(default=32, validator=ge(1))
    # "model" uses `Record.model_log_error` instead of a head, and trains the parameters that computed it.
    source: Literal["head", "model"] = "head"
    # "prediction" is squared error, "depth" is relative depth error, and any other name is a shared map.
    error: str = "prediction"
    # The log error is clamped to [-limit, limit].
    limit: float = attrs.field(default=15.0, validator=[gt(0), le(80)])


class RetrievalUncertainty(Loss):
    """mean(exp(-um) * error + um), whose optimum is um = log error. Its value can be negative."""

    name = "retrieval_uncertainty"
    Config = UncertaintyConfig
    provides = frozenset({"log_error"})
    trains = frozenset({"head"})
    capturable = True

    def __init__(self, config: UncertaintyConfig | None = None) -> None:
        super().__init__(config)
        self.needs = frozenset({self.config.error} - {"prediction"})
        if self.config.source == "model":
            self.needs, self.trains = self.needs | {"model_log_error"}, frozenset({"model"})
        else:
            self.head = PixelHead(self.config.channels, 2, self.config.hidden)

    def forward(self, record: Record) -> LossOutput:
        """Share the predicted map as "log_error"."""
        error, valid_mask = self._compute_error(record)
        error, log_error = error.detach().where(valid_mask, 0), self._predict_log_error(record)
        term = masked_mean((-log_error).exp() * error + log_error, valid_mask)
        metrics = {"mean_log_error": masked_mean(log_error.detach(), valid_mask)}
        return LossOutput({self.name: term}, metrics=metrics, shared={"log_error": log_error})

    def _predict_log_error(self, record: Record) -> Float[Tensor, "batch view height width"]:
        if self.config.source == "model":
            raw = record.require("model_log_error").float()
        else:
            sigma = record.flow.sigma if record.flow else record.prediction.new_ones(len(record.prediction))
            sigma = sigma.float()[:, None, None, None]
            # The error of x0 is sigma squared times the velocity's, so log(sigma) is an input too.
            raw = self.head(record.prediction, sigma, sigma.clamp_min(1e-3).log())
        clamped: Tensor = raw.clamp(-self.config.limit, self.config.limit)
        return clamped

    def _compute_error(
        self, record: Record
    ) -> tuple[Float[Tensor, "batch view height width"], Bool[Tensor, "batch view height width"]]:
        if self.config.error == "prediction":
            return record.squared_error()
        if self.config.error == "depth":
            scene = record.require_scene()
            labels = classify_depth_labels(scene.truth, scene.state.bounds)
            return (record.rendered("depth") / labels.depth - 1).abs(), labels.valid_mask & record.mask
        error = record.shared[self.config.error].float()
        return error, record.mask & error.isfinite()


@hookimpl
def scene_state_losses() -> list[type[Loss]]:
    """Register the loss."""
    return [RetrievalUncertainty]
