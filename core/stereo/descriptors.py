"""A parameter-free, multi-scale descriptor of each pixel's neighborhood."""

import torch
from jaxtyping import Float
from torch import Tensor

from core.geometry.resizing import apply_gaussian_blur
from core.precision import full_precision

# Contrast well below this counts as textureless, so that normalization does not amplify sensor noise.
MIN_CONTRAST = 0.005
# In pixels. Larger values cause foreground fattening on textureless backgrounds.
FINE_SIGMA, COARSE_SIGMA = 0.7, 1.5


@full_precision
def compute_descriptors(
    images: Float[Tensor, "batch view 3 height width"],
) -> Float[Tensor, "batch view 9 height width"]:
    """Return unit vectors of band-pass responses and gradients at two scales, for RGB `images` in [0, 1].

    A constant last component makes two textureless patches match each other, but not a textured one.
    """
    blurred = apply_gaussian_blur(images, FINE_SIGMA)
    gray, blurred_gray = images.mean(2), blurred.mean(2)
    responses = [
        *(blurred - apply_gaussian_blur(images, COARSE_SIGMA)).unbind(2),
        2 * (gray - blurred_gray),
        *(2 * gradient for gradient in torch.gradient(gray, dim=(-2, -1))),
        *(3 * gradient for gradient in torch.gradient(blurred_gray, dim=(-2, -1))),
        torch.full_like(gray, MIN_CONTRAST),
    ]
    descriptors = torch.stack(responses, 2)
    return descriptors * descriptors.square().sum(2, keepdim=True).rsqrt()
