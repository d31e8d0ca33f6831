"""Supervises the state's depth in the context views."""

import attrs
import torch

from core.extension import Loss, LossConfig, LossOutput, masked_mean
from core.geometry import compute_gradient_error
from core.plugin import hookimpl
from core.records import Record


@attrs.frozen(kw_only=True)
class ContextDepthConfig(LossConfig):
    """The options of the context depth loss."""

    # The weight of the error's differences between nearby pixels. A surface's constant error cancels in them, so
    # edges and slopes are learned much faster.
    shape: float = attrs.field(default=8.0, validator=attrs.validators.ge(0))


class ContextDepthLoss(Loss):
    """Absolute error of log depth in the context views, and of its gradient. It is zero without labels."""

    name = "context_depth"
    Config = ContextDepthConfig
    needs = frozenset({"scene", "context"})
    capturable = True

    def forward(self, record: Record) -> LossOutput:
        """Compare the pixels that have both depths."""
        true_depth = record.geometry.context_depth if record.geometry else None
        if true_depth is None:
            zero = record.prediction.new_zeros((), dtype=torch.float32)
            return LossOutput({self.name: zero, "shape": zero})
        cameras = record.require("context_cameras").resized(*true_depth.shape[-2:])
        depth = record.require_scene().state.compute_source_view_depth(cameras)
        valid_mask = true_depth.isfinite() & (true_depth > 0) & (depth > 0)
        error = (depth.where(valid_mask, 1) / true_depth.float().where(valid_mask, 1)).log()
        shape = self.config.shape * compute_gradient_error(error, valid_mask.float())
        return LossOutput({self.name: masked_mean(error.abs(), valid_mask), "shape": shape})


@hookimpl
def scene_state_losses() -> list[type[Loss]]:
    """Register the loss."""
    return [ContextDepthLoss]
