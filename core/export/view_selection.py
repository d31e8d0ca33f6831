"""Measures the depth range of a set of cameras, and selects and compares their poses."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float

from core.records import Cameras, SceneState
from core.rendering.renderer import render

# The side, in pixels, of the renderings from which a depth range is estimated.
PROBE_SIZE = 24
MAX_PROBED_VIEWS = 16


class DepthRange(NamedTuple):
    """The 2nd, 50th and 98th percentiles of planar depth, in world units."""

    near: float
    median: float
    far: float


def select_first_item(state: SceneState) -> SceneState:
    """Return the first batch item of `state` on the CPU, without gradients."""
    return state.map(lambda tensor: tensor[:1].detach().cpu())


def select_probed_indices(view_count: int) -> range:
    """Return at most `MAX_PROBED_VIEWS` evenly spaced indices below `view_count`."""
    return range(0, view_count, -(-view_count // MAX_PROBED_VIEWS))


@torch.no_grad()
def estimate_depth_range(state: SceneState, cameras: Iterable[Cameras] | None = None) -> DepthRange:
    """Return the depth range of the opaque pixels of `cameras`, by default a subset of the context cameras."""
    if cameras is None:
        context = state.require_context_cameras()
        cameras = (context.select([index]) for index in select_probed_indices(context.count))
    renderings = [render(state, camera.resized(PROBE_SIZE, PROBE_SIZE), ["depth", "opacity"]) for camera in cameras]
    depth, opacity = (torch.cat([r.require(name).flatten() for r in renderings]) for name in ("depth", "opacity"))
    opaque_mask = (depth > 0) & (opacity > 0.5)
    depth = depth[opaque_mask if opaque_mask.any() else depth > 0]
    if not len(depth):
        return DepthRange(*[state.volume.voxel_size[0].item() * max(state.volume.shape)] * 3)
    return DepthRange(*np.quantile(depth.cpu().numpy(), [0.02, 0.5, 0.98]).tolist())


def embed_poses(cameras: Cameras, median_depth: float) -> Float[np.ndarray, "view 12"]:
    """Return a vector for each view. Distances approximate the image motion between views, in radians."""
    poses = cameras.camera_to_world[0].double().cpu().numpy()
    positions = (poses[:, :3, 3] - poses[0, :3, 3]) / median_depth
    # The Frobenius distance between two rotation matrices is sqrt(2) times a small angle between them.
    return np.hstack([positions, poses[:, :3, :3].reshape(-1, 9) / np.sqrt(2)])


def select_farthest_points(
    embeddings: Float[np.ndarray, "view channel"], max_count: int, min_distance: float = 0
) -> list[int]:
    """Return the sorted indices of at most `max_count` rows that are more than `min_distance` apart."""
    indices, distances = [0], np.full(len(embeddings), np.inf)
    while len(indices) < max_count:
        distances = np.minimum(distances, np.linalg.norm(embeddings - embeddings[indices[-1]], axis=1))
        if distances.max() <= min_distance:
            break
        indices.append(int(distances.argmax()))
    return sorted(indices)


def estimate_up_direction(cameras: Cameras) -> Float[np.ndarray, "3"]:
    """Return the unit world vector that points up in the images of `cameras`."""
    rotations = cameras.rotation[0].double().cpu().numpy()
    x_axes, mean_up = rotations[:, :, 0], -rotations[:, :, 1].mean(0)
    # Cameras pitch but seldom roll, so up is orthogonal to their x axes. Ridge regression towards the mean up
    # vector resolves parallel x axes.
    up = np.linalg.solve(x_axes.T @ x_axes / len(x_axes) + 0.02 * np.eye(3), mean_up)
    return up / norm if (norm := np.linalg.norm(up)) > 1e-6 else -rotations[0, :, 1]
