"""LPIPS (Zhang et al., 2018), version 0.1, on VGG-16."""

from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import torch
from jaxtyping import Float
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional

from core.errors import UserError
from core.extras import MissingExtra
from core.precision import full_precision

# torchvision's ImageNet weights, which LPIPS was calibrated on, as safetensors.
VGG_REPOSITORY = "timm/vgg16.tv_in1k"
# The convolutions of each stage, by their layer indices in that file.
STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# At least one pixel must remain after four pooling layers.
MIN_IMAGE_SIDE = 16


@full_precision
def lpips_distance(
    predicted: Float[Tensor, "view 3 height width"], true: Float[Tensor, "view 3 height width"]
) -> Float[Tensor, " view"]:
    """Return the LPIPS between `predicted` and `true`, with values in [0, 1]. It needs the `lpips` extra."""
    if min(true.shape[-2:]) < MIN_IMAGE_SIDE:
        raise UserError(
            f"LPIPS needs images of at least {MIN_IMAGE_SIDE} pixels a side, not {tuple(true.shape[-2:])}."
        )
    weights = load_lpips_weights(true.device)
    mean, std = (torch.tensor(v, device=true.device)[:, None, None] for v in (IMAGENET_MEAN, IMAGENET_STD))
    features = (torch.cat([predicted, true]).float() - mean) / std
    distance = features.new_zeros(len(true))
    for stage, layers in enumerate(STAGES):
        features = functional.max_pool2d(features, 2) if stage else features
        for layer in layers:
            kernel, bias = weights[f"features.{layer}.weight"], weights[f"features.{layer}.bias"]
            features = functional.conv2d(features, kernel, bias, padding=1).relu()
        predicted_features, true_features = functional.normalize(features, eps=1e-10).chunk(2)
        distance = distance + (
            (predicted_features - true_features).square().mean((2, 3))
            @ weights[f"lin{stage}.model.1.weight"].flatten()
        )
    return distance


@cache
def load_lpips_weights(device: torch.device) -> dict[str, Tensor]:
    """Return the VGG weights, downloaded once, and the linear weights from the lpips package, on `device`."""
    # Only the package's data is read, because importing it would require torchvision.
    try:
        from huggingface_hub import hf_hub_download

        calibration = Path(str(distribution("lpips").locate_file("lpips/weights/v0.1/vgg.pth")))
    except ImportError:
        raise MissingExtra("lpips and huggingface_hub", "lpips") from None
    try:
        path = hf_hub_download(VGG_REPOSITORY, "model.safetensors")
    except Exception as error:
        raise UserError(
            f"LPIPS needs {VGG_REPOSITORY} from Hugging Face, which cannot be fetched: {error}"
        ) from None
    with safe_open(path, "pt", str(device)) as file:
        names = file.keys()
        vgg = {name: file.get_tensor(name) for name in names if name.startswith("features.")}
    # The file predates torch's zip format, which weights_only requires. It is part of an installed package, and
    # is trusted as that package's code is.
    return vgg | dict(torch.load(calibration, device, weights_only=False))
