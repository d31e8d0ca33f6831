"""Image, depth and normal metrics. A metric is omitted if no pixel has a label for it."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from core.extension.model import Metrics
from core.scoring.perceptual import lpips_distance

SSIM_WINDOW_SIZE = 11


def compute_psnr(mean_squared_error: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Return the PSNR, at most 100 dB, for the `mean_squared_error` of values in [0, 1]."""
    return -10 * mean_squared_error.clamp_min(1e-10).log10()


def compute_image_metrics(
    predicted: Float[Tensor, "view 3 height width"],
    true: Float[Tensor, "view 3 height width"],
    mask: Bool[Tensor, "view height width"],
    *,
    lpips: bool = False,
) -> Metrics:
    """Return the means over views of PSNR, SSIM and, if `lpips`, LPIPS of images in [0, 1], inside `mask`."""
    predicted = torch.where(mask[:, None], predicted.clamp(0, 1), true)
    pixel_counts = mask.sum((1, 2))
    if not pixel_counts.any():
        return {}
    error = (predicted - true).square().mean(1).sum((1, 2)) / pixel_counts
    metrics = {"psnr": compute_psnr(error[pixel_counts > 0]).mean().item()}
    border = SSIM_WINDOW_SIZE // 2
    inner_mask = mask[:, border:-border, border:-border]
    if inner_mask.any():
        maps = torch.stack([_compute_ssim_map(*pair) for pair in zip(predicted, true, strict=True)])
        similarity = (maps[:, border:-border, border:-border] * inner_mask).sum((1, 2)) / inner_mask.sum((1, 2))
        metrics["ssim"] = similarity.nanmean().item()
    if lpips:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        metrics["lpips"] = (
            lpips_distance(predicted[pixel_counts > 0].to(device), true[pixel_counts > 0].to(device)).mean().item()
        )
    return metrics


def _compute_ssim_map(
    predicted: Float[Tensor, "3 height width"], true: Float[Tensor, "3 height width"]
) -> Float[Tensor, "height width"]:
    # scikit-image is slow to import, and loading a model for inference imports this module.
    from skimage.metrics import structural_similarity

    _, similarity = structural_similarity(
        predicted.numpy(),
        true.numpy(),
        win_size=SSIM_WINDOW_SIZE,
        gaussian_weights=True,
        data_range=1,
        channel_axis=0,
        full=True,
    )
    return torch.from_numpy(similarity).mean(0)


def compute_depth_metrics(predicted: Float[Tensor, " pixel"], true: Float[Tensor, " pixel"]) -> Metrics:
    """Return AbsRel, the RMSE in world units, and the fraction of `predicted` within a factor of 1.25 of `true`."""
    if not len(true):
        return {}
    return {
        "abs_rel": ((predicted - true).abs() / true).mean().item(),
        "rmse": (predicted - true).square().mean().sqrt().item(),
        "delta_1.25": (torch.maximum(predicted / true, true / predicted) < 1.25).float().mean().item(),
    }


def compute_normal_metrics(predicted: Float[Tensor, "pixel 3"], true: Float[Tensor, "pixel 3"]) -> Metrics:
    """Return the mean angle between the unit normals `predicted` and `true`, in degrees."""
    if not len(true):
        return {}
    return {"normal_degrees": (predicted * true).sum(-1).clamp(-1, 1).acos().rad2deg().mean().item()}
