"""The local geometry of depth maps: normals, and the angle that each pixel covers."""

import torch
from jaxtyping import Float
from torch import Tensor

from core.records import Cameras


def normalize_vectors(vectors: Float[Tensor, "batch 3 *size"]) -> Float[Tensor, "batch 3 *size"]:
    """Scale `vectors` to unit length, with a finite gradient at zero."""
    return vectors * (vectors.square().sum(1, keepdim=True) + 1e-20).rsqrt()


def compute_surface_normals(
    points: Float[Tensor, "image 3 height width"], log_depth: Float[Tensor, "image height width"]
) -> Float[Tensor, "image 3 height width"]:
    """Return unit normals of `points` that face the camera, weighting neighbors of similar `log_depth`."""
    tangents = []
    for axis in (-2, -1):
        weights = (log_depth.detach().diff(dim=axis).square() + 1e-4).reciprocal()
        differences = points.diff(dim=axis) * weights[:, None]
        border = torch.zeros_like(differences.narrow(axis, 0, 1))
        tangents.append(
            normalize_vectors(torch.cat([border, differences], axis) + torch.cat([differences, border], axis))
        )
    (a, b, c), (x, y, z) = (tangent.unbind(1) for tangent in tangents)
    return normalize_vectors(torch.stack([b * z - c * y, c * x - a * z, a * y - b * x], 1))


def compute_pixel_angles(
    cameras: Cameras, directions: Float[Tensor, "image 3 height width"]
) -> Float[Tensor, "image height width"]:
    """Return the square root of each pixel's solid angle, given its ray `directions` of unit planar depth."""
    squared_focal_length = cameras.intrinsics[..., 0, 0] * cameras.intrinsics[..., 1, 1]
    return squared_focal_length.reshape(-1, 1, 1).rsqrt() * directions.square().sum(1) ** -0.75
