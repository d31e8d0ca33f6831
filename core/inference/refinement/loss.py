"""The loss of refinement: its definition, and its gradient in closed form, which is what each step computes."""

import torch
from jaxtyping import Float
from torch import Tensor

from core.inference.refinement.ssim import compute_ssim_gradient, compute_ssim_map
from core.inference.refinement.targets import TargetView
from core.states.gaussian.rasterization import Composite

# The weights of the terms, beside the color error's 1.
SSIM_WEIGHT, DEPTH_WEIGHT, COVERAGE_WEIGHT = 0.2, 0.6, 0.06
# Color errors are quadratic below this, and linear above.
COLOR_SCALE = 0.02
# Errors of log depth are quadratic below the first value, and level off above the second.
DEPTH_SCALES = (0.01, 0.3)
# The depth term counts half at this expected relative error.
UNCERTAINTY_SCALE = 0.1
# Inverse depths are offset by this fraction of the view's mean, so that the sky's errors stay bounded.
INVERSE_DEPTH_OFFSET = 0.1
MIN_COVERAGE = 1e-3


def compute_loss(composite: Composite, view: TargetView) -> Float[Tensor, ""]:
    """Return the sum over valid pixels of the color error, -SSIM, the depth error and the missing coverage."""
    image, target, _ = _prepare_images(composite, view)
    log_ratio, weight, *_ = _compare_depths(composite, view)
    small, large = DEPTH_SCALES
    depth_error = large * ((log_ratio.square() + small**2).sqrt() / large).atan()
    return (
        ((image - target).square() + COLOR_SCALE**2).sqrt().sum()
        - SSIM_WEIGHT * compute_ssim_map(image, target).sum()
        + (weight.detach() * depth_error).sum()
        + COVERAGE_WEIGHT * ((1 - composite[4]) * view.valid_mask).sum()
    )


def compute_loss_gradient(composite: Composite, view: TargetView) -> Composite:
    """Return the gradient of `compute_loss` with respect to `composite`."""
    gradient, mask = torch.empty_like(composite), view.valid_mask.float()
    image, target, background = _prepare_images(composite, view)
    error, grad_image = image - target, compute_ssim_gradient(image, target).mul_(-SSIM_WEIGHT)
    torch.mul(grad_image.addcdiv_(error, error.square().add_(COLOR_SCALE**2).sqrt_()), mask, out=gradient[:3])

    log_ratio, weight, offset, coverage, shifted = _compare_depths(composite, view)
    square = log_ratio.square().add_(DEPTH_SCALES[0] ** 2)
    slope = log_ratio.mul_(weight).div_(square.sqrt().mul_(square / DEPTH_SCALES[1] ** 2 + 1))
    torch.div(slope, shifted, out=gradient[3])
    grad_background = (background.view(1, 3) @ gradient[:3].flatten(1)).view_as(mask)
    gradient[4] = offset * gradient[3] - slope / coverage - grad_background - COVERAGE_WEIGHT * mask
    return gradient


def _prepare_images(composite: Composite, view: TargetView) -> tuple[Tensor, Tensor, Tensor]:
    """Return the masked rendering over the view's mean color, the masked image, and that color."""
    mask = view.valid_mask.float()
    target = view.image * mask
    background = target[:, ::8, ::8].mean((1, 2), keepdim=True)
    return torch.addcmul(composite[:3], background, 1 - composite[4]) * mask, target, background


def _compare_depths(composite: Composite, view: TargetView) -> tuple[Tensor, ...]:
    """Return the log ratio of offset inverse depths, its weight, the offset, and the ratio's two rendered parts."""
    inverse_depth, coverage = view.depth.reciprocal(), composite[4] + MIN_COVERAGE
    offset = INVERSE_DEPTH_OFFSET * inverse_depth.mean()
    shifted = torch.addcmul(composite[3], coverage, offset)
    weight = (
        DEPTH_WEIGHT * UNCERTAINTY_SCALE * composite[4] * view.surface_mask / (view.uncertainty + UNCERTAINTY_SCALE)
    )
    return (shifted / (coverage * (inverse_depth + offset))).log(), weight, offset, coverage, shifted
