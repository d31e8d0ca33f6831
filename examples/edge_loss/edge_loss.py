"""A loss on image gradients, which penalizes blur more than squared error does."""

import attrs
import torch

import core


@attrs.frozen(kw_only=True)
class EdgeConfig(core.LossConfig):
    """The distance between the compared pixels. Set it with `--set losses.edge.distance=2`."""

    distance: int = attrs.field(default=1, validator=attrs.validators.ge(1))


class EdgeLoss(core.Loss):
    """Absolute error of the differences between nearby pixels."""

    name = "edge"
    Config = EdgeConfig

    def forward(self, record: core.Record) -> core.LossOutput:
        """Compare the finite differences along x and y, where both pixels are unmasked."""
        error = torch.where(record.mask[:, :, None], record.prediction.float() - record.target, 0)
        distance, mask = self.config.distance, record.mask
        error_x = (error[..., distance:] - error[..., :-distance]).abs().mean(2)
        error_y = (error[..., distance:, :] - error[..., :-distance, :]).abs().mean(2)
        terms = {
            "x": core.masked_mean(error_x, mask[..., distance:] & mask[..., :-distance]),
            "y": core.masked_mean(error_y, mask[..., distance:, :] & mask[..., :-distance, :]),
        }
        return core.LossOutput(terms)


@core.hookimpl
def scene_state_losses() -> list[type[core.Loss]]:
    """Register the loss."""
    return [EdgeLoss]
