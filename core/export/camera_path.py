"""Builds a smooth camera path along a state's context views."""

import numpy as np
import torch
from jaxtyping import Float, Integer
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation, Slerp

from core.errors import UserError
from core.export.view_selection import embed_poses, estimate_depth_range, select_farthest_points
from core.geometry.resizing import compute_size_with_area
from core.records import Cameras, SceneState

FRAMES_PER_SECOND = 24
# Path lengths are distances between the vectors of `embed_poses`, which approximate image motion in radians.
DEFAULT_SPEED = 0.5
MIN_DEFAULT_SECONDS, MAX_DEFAULT_SECONDS, MAX_SECONDS = 2, 30, 3600
MAX_DEFAULT_PIXELS, MAX_SIDE = 1920 * 1080, 4096
SMOOTHING_SIGMA = 0.15
MAX_KEYFRAMES, KEYFRAME_SPACING = 200, 0.25
# Views are in capture order if the path through them in file order is at most this much longer than a short one.
MAX_ORDERED_LENGTH_RATIO = 1.5
# The length of the lateral path of a state whose views all have one pose.
SINGLE_VIEW_LENGTH = 0.1


def build_flythrough_cameras(
    state: SceneState, *, size: tuple[int, int] | None = None, seconds: float | None = None
) -> Cameras:
    """Return one camera for each video frame, at constant speed along the context views of a batch of one.

    `size` is (height, width) in pixels. It defaults to the context cameras' size, reduced to `MAX_DEFAULT_PIXELS`.
    `seconds` is the duration at `FRAMES_PER_SECOND`. By default it is proportional to the path's length.
    """
    if seconds is not None and not 0 < seconds <= MAX_SECONDS:
        raise UserError(f"`seconds` must be in (0, {MAX_SECONDS}], got {seconds}.")
    context = state.require_context_cameras().to("cpu")
    intrinsics, height, width = _build_intrinsics(context, size)
    median_depth = estimate_depth_range(state).median
    embeddings = embed_poses(context, median_depth)
    indices = order_keyframes(embeddings)
    poses, distances = (
        context.camera_to_world[0, indices].double().numpy(),
        _accumulate_distances(embeddings[indices]),
    )
    if distances[-1] < SINGLE_VIEW_LENGTH / 10:
        poses, distances = poses[[0, 0]], np.array([0, SINGLE_VIEW_LENGTH])
        poses[:, :3, 3] += np.outer([-0.5, 0.5], poses[0, :3, 0]) * SINGLE_VIEW_LENGTH * median_depth
    if seconds is None:
        seconds = np.clip(distances[-1] / DEFAULT_SPEED, MIN_DEFAULT_SECONDS, MAX_DEFAULT_SECONDS)
    path = _interpolate_poses(poses, distances, max(2, round(seconds * FRAMES_PER_SECOND)))
    return Cameras(torch.from_numpy(path)[None], intrinsics.expand(1, len(path), 3, 3), height, width)


def order_keyframes(embeddings: Float[np.ndarray, "view channel"]) -> Integer[np.ndarray, " keyframe"]:
    """Return every view in file order if that is a continuous path, else a short path through spaced views."""
    sample = np.array(select_farthest_points(embeddings, MAX_KEYFRAMES))
    short_length = _accumulate_distances(embeddings[sample[_solve_shortest_path(embeddings[sample])]])[-1]
    if _accumulate_distances(embeddings[sample])[-1] <= MAX_ORDERED_LENGTH_RATIO * short_length:
        return np.arange(len(embeddings))
    spacing = min(KEYFRAME_SPACING, cdist(embeddings[sample], embeddings[sample]).max() / 4)
    keyframes = np.array(select_farthest_points(embeddings, MAX_KEYFRAMES, spacing))
    return np.asarray(keyframes[_solve_shortest_path(embeddings[keyframes])])


def _accumulate_distances(points: Float[np.ndarray, "point channel"]) -> Float[np.ndarray, " point"]:
    return np.concatenate([[0], np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum()])


def _solve_shortest_path(points: Float[np.ndarray, "point channel"]) -> Integer[np.ndarray, " point"]:
    """Approximate the shortest open path through `points`, by nearest neighbors and 2-opt."""
    count = len(points)
    # A node at zero distance from every point turns the open path into a closed tour.
    distances = np.pad(cdist(points, points), (0, 1))
    order = [count]
    while len(order) <= count:
        order.append(int(np.where(np.isin(np.arange(count + 1), order), np.inf, distances[order[-1]]).argmin()))
    tour = np.array([*order, count])
    while True:
        starts, ends = tour[:-1], tour[1:]
        lengths = distances[starts, ends]
        gains = lengths[:, None] + lengths - distances[np.ix_(starts, starts)] - distances[np.ix_(ends, ends)]
        first, last = np.unravel_index(np.triu(gains, 1).argmax(), gains.shape)
        if first >= last or gains[first, last] < 1e-9:
            return tour[1:-1]
        tour[first + 1 : last + 1] = tour[last:first:-1]


def _interpolate_poses(
    poses: Float[np.ndarray, "keyframe 4 4"], distances: Float[np.ndarray, " keyframe"], frame_count: int
) -> Float[np.ndarray, "frame 4 4"]:
    """Resample `poses` by arc length and low-pass filter them. The path starts and stops at the end poses."""
    distances, indices = np.unique(distances, return_index=True)
    poses, length = poses[indices], distances[-1]
    sigma = min(SMOOTHING_SIGMA, length / 10)
    times = np.linspace(-2.5 * sigma, length + 2.5 * sigma, frame_count)
    filter_sigma, times = sigma / (times[1] - times[0]), times.clip(0, length)
    rotations = Slerp(distances, Rotation.from_matrix(poses[:, :3, :3]))(times).as_matrix()
    positions = np.stack([np.interp(times, distances, values) for values in poses[:, :3, 3].T], 1)
    path = np.tile(np.eye(4), (frame_count, 1, 1))
    rotations, path[:, :3, 3] = (
        gaussian_filter1d(values, filter_sigma, axis=0, mode="nearest") for values in (rotations, positions)
    )
    path[:, :3, :3] = Rotation.from_matrix(rotations).as_matrix()
    return path


def _build_intrinsics(context: Cameras, size: tuple[int, int] | None) -> tuple[torch.Tensor, int, int]:
    """Scale and crop the context lens of median focal length to `size`, whose sides H.264 needs to be even."""
    if size is None:
        pixel_count = min(context.height * context.width, MAX_DEFAULT_PIXELS)
        height, width = compute_size_with_area(context.height, context.width, pixel_count)
        size = height + height % 2, width + width % 2
    elif any(side % 2 or not 2 <= side <= MAX_SIDE for side in size):
        raise UserError(
            f"The video's width and height must be even and in [2, {MAX_SIDE}], got {size[1]}x{size[0]}."
        )
    height, width = size
    scale = max(height / context.height, width / context.width)
    intrinsics = context.intrinsics[0, context.intrinsics[0, :, 0, 0].median(0).indices].double()
    transform = intrinsics.new_tensor(
        [
            [scale, 0, (width - scale * context.width) / 2],
            [0, scale, (height - scale * context.height) / 2],
            [0, 0, 1],
        ]
    )
    return transform @ intrinsics, height, width
