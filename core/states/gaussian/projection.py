"""Projects 3D Gaussians to image ellipses with a color each: the torch reference, and dispatch to the kernels."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd.function import once_differentiable

from core.devices import get_cached_constant
from core.geometry.quaternions import quaternion_to_matrix
from core.kernels import can_fuse
from core.records import Cameras
from core.states.gaussian.harmonics import compute_basis
from core.states.gaussian.layout import PROJECTION_SIZE, Gaussians, from_blocks
from core.states.gaussian.projection_kernel import (
    LOG_MIN_ALPHA,
    LOW_PASS_VARIANCE,
    NEAR_DEPTH,
    project_backward_kernel,
    project_kernel,
)

Parameters = Float[Tensor, "block channel lane"]
Projections = Float[Tensor, "gaussian 12"]
# The matrix from a world offset to a homogeneous pixel, row by row, then the center, the width and the height, and
# the lowest and highest pixel coordinates at which the projection is linearized.
PackedCamera = Float[Tensor, " 18"]

# Those limits lie this fraction of the image's size outside it.
JACOBIAN_MARGIN = 0.15


def pack_cameras(cameras: Cameras) -> Float[Tensor, "batch view 18"]:
    """Return each of `cameras` as a `PackedCamera`."""
    matrices = (cameras.intrinsics @ cameras.rotation.mT).flatten(-2)
    left, top, right, bottom = cameras.full_image_bounds
    x_margin, y_margin = JACOBIAN_MARGIN * (right - left), JACOBIAN_MARGIN * (bottom - top)
    limits = (cameras.width, cameras.height, left - x_margin, top - y_margin, right + x_margin, bottom + y_margin)
    return torch.cat(
        [matrices, cameras.position, get_cached_constant(limits, matrices).expand(*matrices.shape[:2], -1)], -1
    )


def project_gaussians(parameters: Parameters, camera: PackedCamera) -> Projections:
    """Return the projections of `parameters` in `camera`. The harmonics' direction has no gradient."""
    if can_fuse(parameters) and not camera.requires_grad:
        projections: Tensor = _Projection.apply(parameters, camera)
        return projections
    return project_gaussians_reference(parameters, camera)


def project_gaussians_reference(parameters: Parameters, camera: PackedCamera) -> Projections:
    """Compute `project_gaussians` with the local affine approximation of EWA splatting."""
    gaussians = Gaussians.from_channels(from_blocks(parameters))
    matrix, offset, size = camera[:9].view(3, 3), gaussians.position - camera[9:12, None], camera[12:14, None]
    homogeneous = matrix @ offset
    front_mask = homogeneous[2] > NEAR_DEPTH
    inverse_depth = 1 / homogeneous[2].where(front_mask, 1)
    center = homogeneous[:2] * inverse_depth
    clamped_center = center.clamp(camera[14:16, None], camera[16:, None])
    jacobian = (matrix[:2] - clamped_center.T[..., None] * matrix[2]) * inverse_depth[:, None, None]
    axes = jacobian @ (quaternion_to_matrix(gaussians.quaternion.T) * gaussians.log_scale.T.exp()[:, None])
    xx, xy, _, yy = (axes @ axes.mT).flatten(1).T
    # The sum of squared minors is the determinant before the filter, without its cancellation.
    determinant = axes[:, 0].cross(axes[:, 1], 1).square().sum(1) + LOW_PASS_VARIANCE * (
        xx + yy + LOW_PASS_VARIANCE
    )
    xx, yy = xx + LOW_PASS_VARIANCE, yy + LOW_PASS_VARIANCE

    with torch.no_grad():
        squared_radius = 2 * (gaussians.opacity_logit.clamp(max=0) - LOG_MIN_ALPHA).clamp_min(0)
        extent = (squared_radius * torch.stack([xx, yy])).sqrt()
        extent *= front_mask & ((center + extent > 0) & (center - extent < size)).all(0)
        basis = compute_basis(offset / offset.norm(dim=0).clamp_min(1e-12), len(gaussians.harmonics) // 3)
    color = gaussians.color + (gaussians.harmonics.view(len(basis), 3, len(xx)) * basis[:, None]).sum(0)
    conic = torch.stack([yy, -xy, xx]) / determinant
    columns = [center, conic, gaussians.opacity_logit.sigmoid(), extent, color.clamp_min(0), inverse_depth[None]]
    return torch.cat(columns).T.where(extent[0, :, None] > 0, 0)


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, parameters: Tensor, camera: Tensor) -> Tensor:
        projections = parameters.new_empty(parameters[:, 0].numel(), PROJECTION_SIZE)
        project_kernel(len(projections), parameters, camera, projections)
        context.save_for_backward(parameters, camera, projections)
        return projections

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        parameters = context.saved_tensors[0]
        grad_parameters, active_mask = (
            parameters.new_zeros(parameters.shape),
            parameters.new_empty(len(grad_output)),
        )
        project_backward_kernel(len(grad_output), *context.saved_tensors, grad_output, grad_parameters, active_mask)
        return grad_parameters, None
