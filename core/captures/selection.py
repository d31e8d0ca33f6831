"""Selects a capture's context views."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from core.captures.capture import Capture, ExcludedFrame, stack_poses
from core.captures.files import to_posix_path
from core.captures.frame import Frame
from core.errors import UserError, format_suggestion

SELECTED_VIEW_COUNT = 8
# Views whose optical axis differs from the central view's by more than this overlap it too little.
MAX_ANGLE_DEGREES = 30


def find_frames(capture: Capture, views: Sequence[int | str]) -> list[Frame]:
    """Return the frames of `capture` that `views` names, each by number, path or file name."""
    if not views:
        raise UserError("`views` must name at least one frame.")
    index = defaultdict(list)
    for frame in capture.frames:
        for key in _get_keys(frame):
            index[key].append(frame)
    for view in views:
        if len(index[view]) > 1:
            numbers = [frame.number for frame in index[view]]
            raise UserError(f"'{view}' names frames {numbers} of {capture.path}. Use a number.")
        if not index[view]:
            raise UserError(_describe_missing_frame(capture, view))
    frames = [index[view][0] for view in views]
    if len(set(frames)) < len(frames):
        raise UserError("A view is given twice, and would count as evidence for itself. List each once.")
    return frames


def _get_keys(frame: Frame | ExcludedFrame) -> set[int | str | None]:
    return {frame.number, frame.name, to_posix_path(frame.name).name}


def _describe_missing_frame(capture: Capture, view: int | str) -> str:
    if excluded := next((frame for frame in capture.excluded if view in _get_keys(frame)), None):
        return f"Frame '{view}' of {capture.path} cannot be used: {excluded}."
    known = [str(frame.number) if isinstance(view, int) else frame.name for frame in capture.frames]
    return f"{capture.path} has no frame '{view}' with an image. {format_suggestion(str(view), known)}"


def embed_poses(poses: np.ndarray) -> np.ndarray:
    """Return a vector for each of `poses`, such that nearby vectors mean similar positions and optical axes.

    The distances are invariant to the world's origin, orientation and unit.
    """
    positions = poses[:, :3, 3] - poses[:, :3, 3].mean(0)
    return np.hstack([positions / (np.sqrt(np.square(positions).sum(1).mean()) or 1), 2 * poses[:, :3, 2]])


def compute_embedding_distances(embeddings: np.ndarray, query: np.ndarray) -> np.ndarray:
    """Return distances to `query`, rounded so that ties on a regular path break alike in any world frame."""
    return np.asarray(np.linalg.norm(embeddings - query, axis=1).round(4))


def select_context_frames(frames: Sequence[Frame]) -> list[Frame]:
    """Select up to `SELECTED_VIEW_COUNT` of `frames` that face one direction, by farthest-point sampling."""
    if len(frames) <= SELECTED_VIEW_COUNT:
        return list(frames)
    poses = stack_poses(frames)
    embeddings, optical_axes = embed_poses(poses), poses[:, :3, 2]
    central_index = int(np.argmin(compute_embedding_distances(embeddings, embeddings.mean(0))))
    distances = compute_embedding_distances(embeddings, embeddings[central_index])

    faces_away = optical_axes @ optical_axes[central_index] < np.cos(np.radians(MAX_ANGLE_DEGREES))
    max_candidate_count = max(SELECTED_VIEW_COUNT * 4, len(poses) // 8)
    candidate_count = np.clip(np.sum(~faces_away), SELECTED_VIEW_COUNT, max_candidate_count)
    candidates = np.lexsort((distances, faces_away))[:candidate_count]
    selected, distances = [central_index], distances[candidates]
    while len(selected) < SELECTED_VIEW_COUNT:
        selected.append(int(candidates[np.argmax(np.where(np.isin(candidates, selected), -1, distances))]))
        distances = np.minimum(
            distances, compute_embedding_distances(embeddings[candidates], embeddings[selected[-1]])
        )
    return [frames[index] for index in sorted(selected)]
