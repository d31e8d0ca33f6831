"""A generated scene: rendering at arbitrary cameras, and exact ray and visibility queries."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import attrs
import numpy as np
import torch
from jaxtyping import Bool, Float, Float64
from torch import Tensor

from core.errors import UserError
from core.records import Cameras, LabelledViews, Views
from plugins.datasets.scenes.assets.textures import get_texture_bank
from plugins.datasets.scenes.rendering.geometry import Geometry
from plugins.datasets.scenes.rendering.lighting import Lighting
from plugins.datasets.scenes.rendering.rasterizer import rasterize
from plugins.datasets.scenes.rendering.ray_casting import compute_cluster_bounds, intersect_rays
from plugins.datasets.scenes.rendering.shading import shade

SAMPLES_PER_PIXEL = 5


def _get_single_batch_item(cameras: Cameras) -> tuple[np.ndarray, np.ndarray]:
    """Return the camera positions, and the matrices from world offsets to homogeneous pixels, in float64."""
    if len(cameras.intrinsics) != 1:
        raise UserError(f"`cameras` must have batch size 1, got {len(cameras.intrinsics)}.")
    poses, intrinsics = (
        tensor[0].double().numpy(force=True) for tensor in (cameras.camera_to_world, cameras.intrinsics)
    )
    return poses[:, :3, 3].copy(), intrinsics @ np.linalg.inv(poses[:, :3, :3])


@attrs.frozen(eq=False)
class Scene:
    """Triangles, materials and lights, in meters with z up. All methods return CPU tensors."""

    geometry: Geometry
    materials: np.ndarray
    lighting: Lighting

    def render_radiance(self, cameras: Cameras) -> LabelledViews:
        """Render anti-aliased linear radiance, not clipped to [0, 1], at `cameras` of batch size 1.

        Depth is the exact planar z at each pixel center, and +inf where the ray hits no surface. Normals are those
        of the triangles, in the world frame and facing the camera, and zero where depth is +inf.
        """
        positions, projections = _get_single_batch_item(cameras)
        count, height, width = cameras.count, cameras.height, cameras.width
        radiance, normals = np.empty((2, count, 3, height, width), np.float32)
        center_inverse_depths = np.empty((count, height, width), np.float32)
        arrays = self.geometry, self.materials, get_texture_bank(), self.lighting

        def render_view(view: int) -> None:
            buffers = rasterize(self.geometry, positions[view], projections[view], height, width, SAMPLES_PER_PIXEL)
            scratch = np.empty((2, SAMPLES_PER_PIXEL), np.int64)
            shade(
                arrays,
                positions[view],
                np.linalg.inv(projections[view]),
                *buffers,
                scratch,
                radiance[view],
                normals[view],
            )
            center_inverse_depths[view] = buffers[0][SAMPLES_PER_PIXEL // 2 :: SAMPLES_PER_PIXEL]

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(render_view, range(count)))
        images, inverse_depth, normal = (
            torch.from_numpy(array)[None] for array in (radiance, center_inverse_depths, normals)
        )
        return LabelledViews(Views(images, cameras.to("cpu")), 1 / inverse_depth, normal)

    def cast_rays(
        self, origins: Float[Tensor, "*#ray 3"], directions: Float[Tensor, "*#ray 3"]
    ) -> Float64[Tensor, "*ray"]:
        """Return the least t > 0 at which origin + t * direction is on a surface, or +inf.

        `origins` and `directions` are in the world frame and broadcast. For unit directions, t is in meters.
        """
        rays = torch.broadcast_tensors(origins.double(), directions.double())
        distances = np.empty(rays[0].shape[:-1])
        arrays = (ray.reshape(-1, 3).contiguous().numpy(force=True) for ray in rays)
        intersect_rays(self.geometry, self._cluster_bounds, *arrays, distances.reshape(-1))
        return torch.from_numpy(distances)

    def compute_visibility(
        self, points: Float[Tensor, "point 3"], cameras: Cameras, tolerance: float = 1e-4
    ) -> Bool[Tensor, "view point"]:
        """Return whether each world point is inside each camera's frustum with no surface in front of it.

        `cameras` has batch size 1. A surface within `tolerance` of a point, as a fraction of the point's distance
        from the camera, does not occlude it, so points on a surface can be visible.
        """
        positions, projections = map(torch.from_numpy, _get_single_batch_item(cameras))
        offsets = points.cpu().double() - positions[:, None]
        x, y, z = (offsets @ projections.mT).unbind(-1)
        in_frustum = (z > 0) & (x >= 0) & (x <= cameras.width * z) & (y >= 0) & (y <= cameras.height * z)
        distances = self.cast_rays(positions[:, None].expand_as(offsets)[in_frustum], offsets[in_frustum])
        return in_frustum.masked_scatter(in_frustum, distances >= 1 - tolerance)

    @cached_property
    def _cluster_bounds(self) -> np.ndarray:
        return compute_cluster_bounds(self.geometry)
