"""Resizing and blurring of images, with matching camera intrinsics."""

import math

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from core.precision import full_precision
from core.records import Views


def resize_images(
    images: Float[Tensor, "batch view channel old_height old_width"], height: int, width: int
) -> Float[Tensor, "batch view channel height width"]:
    """Resize `images` to `height` x `width` pixels, bilinearly with antialiasing."""
    if images.shape[-2:] == (height, width):
        return images
    resized = functional.interpolate(images.flatten(0, 1), (height, width), mode="bilinear", antialias=True)
    return resized.unflatten(0, images.shape[:2])


def compute_size_with_area(height: int, width: int, pixels: int) -> tuple[int, int]:
    """Scale (`height`, `width`) to an area of about `pixels`. Each side is at least 8."""
    factor = math.sqrt(pixels / (height * width))
    return max(8, round(height * factor)), max(8, round(width * factor))


@full_precision
def resize_to_area(views: Views, pixels: int) -> Views:
    """Resize the images and cameras of `views` to an area of about `pixels`. The images become float32."""
    size = compute_size_with_area(views.cameras.height, views.cameras.width, pixels)
    return Views(resize_images(views.images.float(), *size), views.cameras.resized(*size))


def build_gaussian_matrix(size: int, sigma: float, like: Tensor) -> Float[Tensor, "size size"]:
    """Return the Gaussian filter of one axis as a matrix, which is faster than a convolution at small sizes."""
    index = torch.arange(size, dtype=like.dtype, device=like.device)
    exponent = -0.5 * ((index[:, None] - index) / sigma).square()
    # Truncating the tails avoids slow subnormal numbers in the products.
    return exponent.masked_fill(exponent < -8, -torch.inf).softmax(-1)


@full_precision
def apply_gaussian_blur(
    images: Float[Tensor, "*batch height width"], sigma: float
) -> Float[Tensor, "*batch height width"]:
    """Blur `images` with a Gaussian whose standard deviation is `sigma` pixels."""
    height, width = images.shape[-2:]
    return build_gaussian_matrix(height, sigma, images) @ (images @ build_gaussian_matrix(width, sigma, images).T)
