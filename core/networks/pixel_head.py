"""The per-pixel head for losses that have parameters."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from core.errors import UserError
from core.precision import full_precision


class PixelHead(nn.Module):
    """A per-pixel MLP with a zero-initialized output. It computes in float32, and detaches its inputs.

    It has `hidden` units, and takes `channels` feature channels and `extras` scalar maps.
    """

    def __init__(self, channels: int, extras: int, hidden: int) -> None:
        super().__init__()
        self.channels = channels
        self.hidden, self.output = nn.Linear(channels + extras, hidden), nn.Linear(hidden, 1)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    @full_precision
    def forward(
        self,
        values: Float[Tensor, "batch view channel height width"],
        *extras: Float[Tensor, "#batch #view _height _width"],
    ) -> Float[Tensor, "batch view height width"]:
        """Map the channels of `values`, and the broadcast `extras`, to one scalar per pixel."""
        if values.shape[2] != self.channels:
            raise UserError(
                f"The loss was built with channels={self.channels}, but the record has {values.shape[2]}. "
                "Set it in the loss's config."
            )
        inputs = torch.cat([values, *(extra.expand_as(values[:, :, 0])[:, :, None] for extra in extras)], 2)
        # The weights are cast too, in case the caller has converted the module to half precision.
        features = inputs.detach().float().movedim(2, -1)
        features = nn.functional.silu(
            nn.functional.linear(features, self.hidden.weight.float(), self.hidden.bias.float())
        )
        return nn.functional.linear(features, self.output.weight.float(), self.output.bias.float())[..., 0]
