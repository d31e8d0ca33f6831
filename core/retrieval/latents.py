"""Conversions between video pixels, latents and tokens."""

import math

import attrs
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from core.errors import ContractError
from core.records import Cameras


def _divide_exactly(size: int, factor: int, description: str) -> int:
    if size % factor:
        raise ContractError(f"{description} must be a multiple of {factor}, got {size}.")
    return size // factor


@attrs.frozen(kw_only=True)
class LatentLayout:
    """A video codec's `spatial` and `temporal` compression, and a transformer's `patch` size, as in Wan."""

    spatial: int = 8
    temporal: int = 4
    patch: int = 2

    def pose_frames(self, frames: int) -> range:
        """Return the video frame index of each latent of a clip of `frames`: 0, then the last of each group."""
        _divide_exactly(frames - 1, self.temporal, "A clip's frame count minus one")
        return range(0, frames, self.temporal)

    def latent_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the (rows, columns) of the latent of a `height` x `width` pixel frame."""
        return _divide_exactly(height, self.spatial, "The height"), _divide_exactly(
            width, self.spatial, "The width"
        )

    def token_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the (rows, columns) of tokens of a `height` x `width` pixel frame."""
        rows, columns = self.latent_size(height, width)
        return _divide_exactly(rows, self.patch, "The latent height"), _divide_exactly(
            columns, self.patch, "The latent width"
        )

    def cameras(
        self, poses: Float[Tensor, "batch frame 4 4"], height: int, width: int, *, horizontal_degrees: float
    ) -> Cameras:
        """Return cameras at latent resolution, with a central principal point, for `height` x `width` pixel frames.

        `poses` are camera-to-world with OpenCV axes, and `horizontal_degrees` is the field of view.
        """
        focal = width / 2 / math.tan(math.radians(horizontal_degrees) / 2)
        intrinsics = poses.new_tensor([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]])
        cameras = Cameras(poses, intrinsics.expand(*poses.shape[:2], 3, 3), height, width)
        return cameras.resized(*self.latent_size(height, width))


def split_into_blocks(values: Tensor, size: int) -> Tensor:
    """Split the last two axes of `values` into `size` x `size` blocks, whose pixels are axes -3 and -1."""
    rows, columns = (_divide_exactly(side, size, "Each side of a pooled map") for side in values.shape[-2:])
    return values.unflatten(-1, (columns, size)).unflatten(-3, (rows, size))


def pool_depth(depth: Float[Tensor, "*batch height width"], factor: int) -> Float[Tensor, "*batch rows columns"]:
    """Return the minimum positive `depth` of each `factor` x `factor` block, or 0 if it has none.

    Pool target and context depth in the same way, or they fail the occlusion test.
    """
    min_depth = split_into_blocks(depth.where(depth > 0, torch.inf), factor).amin((-3, -1))
    return min_depth.where(min_depth.isfinite(), 0)


def pool_mask(mask: Bool[Tensor, "*batch height width"], factor: int) -> Bool[Tensor, "*batch rows columns"]:
    """Return whether `mask` is true anywhere in each `factor` x `factor` block."""
    return split_into_blocks(mask, factor).any(-1).any(-2)


def grid_slots(
    frames: int, height: int, width: int, *, grid: tuple[int, int], shared: bool = False
) -> Int[Tensor, "frame height width"]:
    """Return the memory slot index of each pixel of `frames` context frames of `height` x `width` pixels.

    `grid` is the (rows, columns) of slots. Each frame has its own grid, unless one is `shared` by all.
    """
    rows, columns = (
        torch.arange(size) * cell_count // size for size, cell_count in zip((height, width), grid, strict=True)
    )
    first_slot = torch.arange(frames) * (0 if shared else math.prod(grid))
    return first_slot[:, None, None] + rows[:, None] * grid[1] + columns
