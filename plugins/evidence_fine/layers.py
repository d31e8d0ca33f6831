"""The layers of the 2D networks. Feature maps are channels-last in memory, where convolutions are fastest."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from core.precision import full_precision

Features = Float[Tensor, "_image _channel _height _width"]


class Head(nn.Linear):
    """A zero-initialized float32 output layer over the channel axis."""

    def reset_parameters(self) -> None:
        """Initialize to zero."""
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    @full_precision
    def forward(self, features: Float[Tensor, "image channel *size"]) -> Float[Tensor, "image output *size"]:
        """Apply the activation and the linear layer."""
        return super().forward(functional.silu(features.movedim(1, -1)).float()).movedim(-1, 1)


class Stem(nn.Linear):
    """A pointwise input layer that converts channels-first inputs to channels-last features."""

    def forward(self, inputs: Float[Tensor, "image input *size"]) -> Float[Tensor, "image channel *size"]:
        """Use a batched matrix product, which needs no transposed copy of `inputs`."""
        features = torch.baddbmm(self.bias, inputs.flatten(2).mT, self.weight.T.expand(len(inputs), -1, -1))
        return features.unflatten(1, inputs.shape[2:]).movedim(-1, 1)


class UNet(nn.Module):
    """Two residual convolutions around a U-Net of the remaining `widths`, at half the resolution."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        width, *coarser_widths = widths
        self.before, self.after = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.coarser = None
        if coarser_widths:
            self.coarser = nn.Sequential(
                nn.Conv2d(width, coarser_widths[0], 3, stride=2, padding=1),
                UNet(coarser_widths),
                nn.Conv2d(coarser_widths[0], width, 1),
            )

    def forward(self, features: Features) -> Features:
        """Refine feature maps of any size."""
        features = features + self.before(functional.silu(features))
        if self.coarser is not None:
            features = features + upsample_features(self.coarser(features), features.shape[-2:])
        refined: Tensor = features + self.after(functional.silu(features))
        return refined


@full_precision
def upsample_features(features: Features, size: Sequence[int]) -> Features:
    """Resize bilinearly, in the precision of `features`."""
    return functional.interpolate(features, size, mode="bilinear")


def to_channels_last(features: Features) -> Features:
    """Return `features` with the channels last in memory."""
    return features.contiguous(memory_format=torch.channels_last)
