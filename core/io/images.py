"""Converts tensors to 8-bit images."""

import cv2
import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor


def _to_uint8(values: Float[Tensor, "*shape"]) -> Tensor:
    return (values.detach().nan_to_num().clamp(0, 1) * 255).round().to("cpu", torch.uint8).contiguous()


def _apply_color_map(values: Float[Tensor, "height width"], color_map: int) -> Image.Image:
    return Image.fromarray(cv2.cvtColor(cv2.applyColorMap(_to_uint8(values).numpy(), color_map), cv2.COLOR_BGR2RGB))


def to_pil_image(image: Float[Tensor, "3 height width"]) -> Image.Image:
    """Quantize the RGB `image`, with values in [0, 1], to 8 bits."""
    return Image.fromarray(_to_uint8(image.movedim(0, -1)).numpy())


def colorize_depth(depth: Float[Tensor, "height width"], far: float) -> Image.Image:
    """Map `depth` to colors from red at 0 to blue at `far`. Pixels without depth are black."""
    image = _apply_color_map(1 - depth / far, cv2.COLORMAP_TURBO)
    image.paste("black", mask=Image.fromarray((depth <= 0).cpu().numpy()))
    return image


def colorize_fraction(
    fraction: Float[Tensor, "height width"], over: Float[Tensor, "3 height width"] | None = None
) -> Image.Image:
    """Map `fraction` to colors from purple at 0 to yellow at 1, optionally blended with `over` in grayscale."""
    image = _apply_color_map(fraction, cv2.COLORMAP_VIRIDIS)
    return image if over is None else Image.blend(image, to_pil_image(over).convert("L").convert("RGB"), 0.3)


def colorize_normal(normal: Float[Tensor, "3 height width"], camera_rotation: Float[Tensor, "3 3"]) -> Image.Image:
    """Map the world-frame `normal` to colors in the camera frame: red is right, green is up, blue is backward."""
    camera_normal = torch.einsum("wc,whv->chv", camera_rotation.float(), normal)
    return to_pil_image((1 + camera_normal * normal.new_tensor([1, -1, -1])[:, None, None]) / 2)
