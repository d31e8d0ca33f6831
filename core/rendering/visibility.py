"""Shadow maps of a state: the depth that it renders at its own context cameras. All lengths are in voxels."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int64
from torch import Tensor
from torch.nn import functional

from core.geometry.projection import compute_frustum_mask
from core.geometry.resizing import compute_size_with_area
from core.records import Cameras, SceneState

SHADOW_MAP_PIXELS = 192 * 256
# A rendered view is tested against its nearest context views, and against a fixed set that spans the capture.
NEAREST_VIEW_COUNT, KEYFRAME_COUNT = 8, 16

# States are immutable, so their shadow maps stay valid until they are garbage collected.
_shadow_maps: WeakKeyDictionary[SceneState, dict[int, Tensor]] = WeakKeyDictionary()


class DepthTest(NamedTuple):
    """The points that lie in one view's frustum, their planar depth, and the view's depth range around each."""

    indices: Int64[Tensor, " framed"]
    depth: Float[Tensor, " framed"]
    min_surface_depth: Float[Tensor, " framed"]
    max_surface_depth: Float[Tensor, " framed"]


class ShadowMaps:
    """Depth tests against the context views of one batch item. Each map is rendered when it is first needed."""

    def __init__(self, state: SceneState, batch_index: int) -> None:
        cameras = state.volume.localize(state.require_context_cameras())
        if cameras.height * cameras.width > SHADOW_MAP_PIXELS:
            cameras = cameras.resized(*compute_size_with_area(cameras.height, cameras.width, SHADOW_MAP_PIXELS))
        self._state, self._cameras, self._batch_index = state, cameras, batch_index
        self._maps = _shadow_maps.setdefault(state, {})
        self._projections = cameras.intrinsics[batch_index] @ cameras.rotation[batch_index].mT
        self.positions = cameras.position[batch_index]
        # The angle that one pixel of each map subtends, in radians.
        self.pixel_angles = cameras.intrinsics[batch_index, :, 0, 0].reciprocal()
        self._pose_scale = (self.positions - self.positions.mean(0)).norm(dim=1).mean().clamp_min(1e-6)
        self._pose_features = self._compute_pose_features(cameras)

    def select_keyframes(self, count: int) -> list[int]:
        """Return up to `count` view indices by farthest-point sampling of the poses."""
        indices = [0]
        distance = torch.full_like(self.positions[:, 0], torch.inf)
        while len(indices) < min(count, len(distance)):
            distance = distance.minimum((self._pose_features - self._pose_features[indices[-1]]).norm(dim=1))
            distance[indices[-1]] = -1
            indices.append(int(distance.argmax()))
        return indices

    def select_views(self, cameras: Cameras, view_index: int) -> list[int]:
        """Return the indices of the context views to test one view of `cameras` against, nearest first."""
        distance = (self._pose_features - self._compute_pose_features(cameras)[view_index]).norm(dim=1)
        order, keyframes = distance.argsort(stable=True).tolist(), self.select_keyframes(KEYFRAME_COUNT)
        return [index for rank, index in enumerate(order) if rank < NEAREST_VIEW_COUNT or index in keyframes]

    def test_depth(self, view_index: int, points: Float[Tensor, "3 point"]) -> DepthTest:
        """Project `points` into a context view, and look up its depth for those in its frustum."""
        height, width = self._cameras.height, self._cameras.width
        x, y, z = self._projections[view_index] @ (points - self.positions[view_index, :, None])
        indices = compute_frustum_mask(x, y, z, height, width).nonzero()[:, 0]
        x, y, z = x[indices], y[indices], z[indices]
        if not len(indices):
            return DepthTest(indices, z, z, z)
        cells = (y / z + 0.5).long() * (width + 1) + (x / z + 0.5).long()
        min_depth, max_depth = self._get_depth_range(view_index)[self._batch_index]
        return DepthTest(indices, z, min_depth[cells], max_depth[cells])

    def _get_depth_range(self, view_index: int) -> Float[Tensor, "batch 2 cell"]:
        """Return the minimum and maximum depth of the four pixels around each pixel corner."""
        if view_index not in self._maps:
            camera = self._cameras.select([view_index])
            depth = self._state.render_measurements(camera, {"depth"})["depth"]
            depth = depth.where(depth > 0, torch.inf).unflatten(-1, (camera.height, camera.width))
            extremes = [sign * functional.max_pool2d(sign * depth, 2, stride=1, padding=1) for sign in (-1, 1)]
            self._maps[view_index] = torch.cat(extremes, 1).flatten(2)
        return self._maps[view_index]

    def _compute_pose_features(self, cameras: Cameras) -> Float[Tensor, "view 6"]:
        position, rotation = cameras.position[self._batch_index], cameras.rotation[self._batch_index]
        return torch.cat([position / self._pose_scale, rotation[:, :, 2]], 1)
