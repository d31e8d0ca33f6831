"""The 3D U-Net that refines voxel features."""

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from core.precision import full_precision


class Convolution(nn.Conv3d):
    """A 3x3x3 convolution that keeps the size of its input."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, padding=1)

    def forward(self, features: Float[Tensor, "batch channel x y z"]) -> Float[Tensor, "batch channel x y z"]:
        """Convolve with zero padding."""
        return self._convolve_on_cpu(features.float()) if features.is_cpu else super().forward(features)

    # In bf16, oneDNN gives wrong weight gradients for some small grids, and is very slow without AVX-512.
    @full_precision
    def _convolve_on_cpu(
        self, features: Float[Tensor, "batch channel x y z"]
    ) -> Float[Tensor, "batch channel x y z"]:
        if len(features) > 1:
            return super().forward(features)
        # For a small batch of one, torch bypasses oneDNN and is ten times slower, so run two overlapping halves.
        size = features.shape[2]
        half = (size + 1) // 2
        padded = functional.pad(features.movedim(1, -1), (0, 0, 0, 0, 0, 0, 1, 1 + size % 2))
        halves = torch.cat([padded[:, : half + 2], padded[:, half:]]).movedim(-1, 1)
        convolved = functional.conv3d(halves, self.weight, self.bias, padding=(0, 1, 1))
        return convolved.movedim(1, -1).flatten(0, 1)[None, :size].movedim(-1, 1)


class RefinementBlock(nn.Module):
    """Two residual convolutions around the remaining blocks, which run at half the resolution."""

    def __init__(self, channels: int, inner_channels: int, blocks: int) -> None:
        super().__init__()
        self.before = Convolution(channels)
        self.coarser = None
        if blocks > 1:
            self.coarser = nn.Sequential(
                nn.Conv3d(channels, inner_channels, 2, stride=2),
                RefinementBlock(inner_channels, inner_channels, blocks - 1),
                nn.Conv3d(inner_channels, channels, 1),
            )
        self.after = Convolution(channels)

    def forward(self, features: Float[Tensor, "batch channel x y z"]) -> Float[Tensor, "batch channel x y z"]:
        """Refine a grid of any shape."""
        features = features + self.before(functional.silu(features))
        if self.coarser is not None:
            x, y, z = features.shape[2:]
            padded = (
                functional.pad(features, (0, z % 2, 0, y % 2, 0, x % 2)) if x % 2 or y % 2 or z % 2 else features
            )
            features = features + functional.interpolate(self.coarser(padded), scale_factor=2)[..., :x, :y, :z]
        refined: Tensor = features + self.after(functional.silu(features))
        return refined


class Refiner(nn.Module):
    """Maps `inputs` channels per voxel to one density and three color outputs, which are zero at initialization."""

    def __init__(self, inputs: int, channels: int, blocks: int) -> None:
        super().__init__()
        self.stem = nn.Linear(inputs, channels)
        self.blocks = RefinementBlock(channels, 2 * channels, blocks)
        self.head = nn.Linear(channels, 4)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(
        self, inputs: Float[Tensor, "batch input voxel"], shape: tuple[int, int, int]
    ) -> tuple[Float[Tensor, "batch x y z"], Float[Tensor, "batch 3 x y z"]]:
        """Return the float32 density and color outputs on a grid of `shape`."""
        # The stem's output is channels-last, the fastest layout for 3D convolutions.
        features = self.blocks(self.stem(inputs.mT).unflatten(1, shape).movedim(-1, 1))
        outputs = full_precision(self.head)(functional.silu(features).movedim(1, -1).float()).movedim(-1, 1)
        return outputs[:, 0], outputs[:, 1:]
