"""The memory layouts that the Gaussian kernels share.

*Parameters* are (block, channel, lane): a block holds `SIMD_WIDTH` Gaussians, so each channel is one vector load.
*Projections* are (gaussian, 12): three float4 for each Gaussian, so the rasterizer reads one short run of memory.
"""

from typing import NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from core.kernels.simd import SIMD_WIDTH

# The first parameter channel of each field. The harmonics are ordered by coefficient, then by color channel.
POSITION, LOG_SCALE, QUATERNION, OPACITY_LOGIT, COLOR, HARMONICS = 0, 3, 6, 10, 11, 14

# The columns of a projection: the center in pixels, the inverse covariance [[a, b], [b, c]], the opacity, the
# half-sizes of the bounding box (0 if the Gaussian is culled), and four features, which are RGB and inverse depth.
CENTER, CONIC, OPACITY, EXTENT, FEATURES, INVERSE_DEPTH, PROJECTION_SIZE = 0, 2, 5, 6, 8, 11, 12
# The bounding box has no gradient, so the rasterizer's backward pass returns two statistics in its columns: the sum
# over pixels of the absolute gradient of the Gaussian's exponent, and the sum of its blending weights.
ABSOLUTE_GRADIENT, BLEND_WEIGHT = EXTENT, EXTENT + 1

# Pads the last block. A Gaussian with this logit is culled.
TRANSPARENT_LOGIT = -20.0


class Gaussians(NamedTuple):
    """The fields of some Gaussians. `harmonics` holds the coefficients above degree 0."""

    position: Float[Tensor, "3 gaussian"]
    log_scale: Float[Tensor, "3 gaussian"]
    quaternion: Float[Tensor, "4 gaussian"]
    opacity_logit: Float[Tensor, "1 gaussian"]
    color: Float[Tensor, "3 gaussian"]
    harmonics: Float[Tensor, "harmonic gaussian"]

    @classmethod
    def from_channels(cls, channels: Float[Tensor, "channel gaussian"]) -> Self:
        """Split concatenated fields."""
        return cls(*channels.tensor_split([LOG_SCALE, QUATERNION, OPACITY_LOGIT, COLOR, HARMONICS]))

    def select(self, indices: Tensor | slice) -> Self:
        """Keep the Gaussians at `indices`."""
        return type(self)(*(field[:, indices] for field in self))

    def pack(self) -> Float[Tensor, "block channel lane"]:
        """Return the parameters, padded to whole blocks with transparent Gaussians."""
        padding = self.position.new_zeros(HARMONICS + len(self.harmonics), -self.position.shape[1] % SIMD_WIDTH)
        padding[QUATERNION], padding[OPACITY_LOGIT] = 1, TRANSPARENT_LOGIT
        return to_blocks(torch.cat([torch.cat(self), padding], 1))


def to_blocks(channels: Float[Tensor, "channel gaussian"]) -> Float[Tensor, "block channel lane"]:
    """Convert `channels` to the block layout, padded with zeros."""
    if padding := -channels.shape[1] % SIMD_WIDTH:
        channels = functional.pad(channels, (0, padding))
    return channels.unflatten(1, (channels.shape[1] // SIMD_WIDTH, SIMD_WIDTH)).transpose(0, 1).contiguous()


def from_blocks(blocks: Float[Tensor, "block channel lane"]) -> Float[Tensor, "channel gaussian"]:
    """Invert `to_blocks`, keeping the padding."""
    return blocks.transpose(0, 1).flatten(1)
