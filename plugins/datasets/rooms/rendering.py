"""Renders a room's radiance, depth and normals."""

import torch
from jaxtyping import Bool
from torch import Tensor

from core.geometry import compute_unprojection_matrices
from core.kernels import as_array, sync_thread_count
from core.records import Cameras, LabelledViews, Views
from plugins.datasets.rooms.furnishing import Room
from plugins.datasets.rooms.ray_tracing import trace_pixels

# A pixel whose radiance differs from a neighbor's by more than this is supersampled at the offsets below.
EDGE_THRESHOLD = 0.08
SUBPIXEL_OFFSETS = ((0.14, 0.38), (0.38, -0.14), (-0.14, -0.38), (-0.38, 0.14))


def render_room(room: Room, cameras: Cameras, *, antialias: bool = False) -> LabelledViews:
    """Return unclipped radiance with exact depth and normals, for `cameras` of batch size 1 inside `room`.

    `antialias` supersamples the radiance at edges. Depth and normals are always those at pixel centers.
    """
    matrices = compute_unprojection_matrices(cameras)[0]

    def trace_samples(
        pixel_mask: Bool[Tensor, "view height width"], offset: tuple[float, float]
    ) -> tuple[Tensor, ...]:
        images, normals = torch.zeros(2, cameras.count, 3, cameras.height, cameras.width)
        depths = torch.zeros(pixel_mask.shape)
        shifted = matrices @ matrices.new_tensor([[1, 0, offset[0]], [0, 1, offset[1]], [0, 0, 1]])
        sync_thread_count()
        trace_pixels(*room, *map(as_array, (cameras.position[0], shifted, pixel_mask, images, depths, normals)))
        return images, depths, normals

    all_pixels = torch.ones(cameras.count, cameras.height, cameras.width, dtype=torch.bool)
    images, depths, normals = trace_samples(all_pixels, (0, 0))
    if antialias:
        edge_mask = torch.zeros_like(all_pixels)
        for axis in (-2, -1):
            is_step = images.diff(dim=axis).abs().amax(1) > EDGE_THRESHOLD
            for start in (0, 1):
                edge_mask.narrow(axis, start, is_step.shape[axis]).logical_or_(is_step)
        total = sum((trace_samples(edge_mask, offset)[0] for offset in SUBPIXEL_OFFSETS), images)
        images = total / (1 + len(SUBPIXEL_OFFSETS) * edge_mask[:, None])
    return LabelledViews(Views(images[None], cameras), depths[None], normals[None])
