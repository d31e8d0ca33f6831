"""The main term: the squared error of the prediction."""

import attrs

from core.extension import Loss, LossConfig, LossOutput, masked_mean
from core.plugin import hookimpl
from core.records import Record
from core.scoring import compute_psnr

# The logarithmic loss flattens below this squared error, which is 37 dB.
MIN_SQUARED_ERROR = 2e-4


@attrs.frozen(kw_only=True)
class ColorConfig(LossConfig):
    """The options of the color loss."""

    weight: float = attrs.field(default=10.0, validator=attrs.validators.ge(0))
    # Take the logarithm of each view's error, as PSNR does, so that difficult views do not dominate.
    logarithmic: bool = False


class ColorLoss(Loss):
    """Squared error of the prediction, times any weight maps."""

    name = "color"
    Config = ColorConfig
    is_main = True
    capturable = True

    def forward(self, record: Record) -> LossOutput:
        """Compare RGB or latents over the pixels that are unmasked and finite."""
        error, valid_mask = record.squared_error()
        weighted = error if record.weight is None else error * record.weight
        term = masked_mean(weighted, valid_mask)
        if self.config.logarithmic:
            pixel_count = valid_mask.sum((2, 3))
            view_error = weighted.where(valid_mask, 0).sum((2, 3)) / pixel_count.clamp_min(1)
            term = masked_mean((view_error / MIN_SQUARED_ERROR).log1p(), pixel_count > 0)
        return LossOutput({"color": term}, metrics={"psnr": compute_psnr(masked_mean(error.detach(), valid_mask))})


@hookimpl
def scene_state_losses() -> list[type[Loss]]:
    """Register the loss."""
    return [ColorLoss]
