"""Interpolation of images and grids whose samples are centered at +0.5, with border padding."""

from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from core.devices import get_cached_constant


def sample_grid(
    grid: Float[Tensor, "batch channel x y z"], points: Float[Tensor, "batch point 3"]
) -> Float[Tensor, "batch channel point"]:
    """Interpolate `grid` trilinearly at (x, y, z) `points` in grid coordinates."""
    normalized = (points * get_cached_constant(tuple(2 / size for size in grid.shape[2:]), points) - 1).flip(-1)
    values = functional.grid_sample(grid, normalized[:, None, None], padding_mode="border", align_corners=False)
    return values[:, :, 0, 0]


def sample_images(
    images: Float[Tensor, "batch view channel height width"], uv: Float[Tensor, "batch view point 2"]
) -> Float[Tensor, "batch view channel point"]:
    """Interpolate `images` bilinearly at `uv`, which is (column / width, row / height)."""
    normalized = (2 * uv - 1).flatten(0, 1)[:, None]
    values = functional.grid_sample(images.flatten(0, 1), normalized, padding_mode="border", align_corners=False)
    return values[:, :, 0].unflatten(0, images.shape[:2])
