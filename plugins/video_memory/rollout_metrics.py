"""Scores rollouts from one true frame: a replay of the true trajectory, and loops back to the first pose."""

from collections.abc import Sequence

import attrs
import numpy as np
import torch
from scipy.spatial.transform import Rotation

from core.config import DataConfig
from core.extension import Clip, Metrics
from core.records import Cameras, Views
from plugins.video_memory.flow_model import FlowModel
from plugins.video_memory.revisit_metrics import ANCHOR_COPY_ROW, MODEL_ROW, NO_CONTEXT_ROW, compare_frames
from plugins.video_memory.sampling import generate_chunk, roll_out

# The rightward yaw of each chunk, in degrees.
LOOPS = {"45 degree loop": (45, -45), "90 degree loop": (45, 45, -45, -45), "360 degree loop": (45,) * 8}
REPLAY_CHUNK_COUNT = 3


def build_panning_path(start: Cameras, yaws: Sequence[float], chunk_length: int) -> Cameras:
    """Return the cameras that follow `start`, panning by each of `yaws` (degrees) over `chunk_length` frames."""
    degrees = np.repeat(np.divide(yaws, chunk_length), chunk_length).cumsum()
    path = start.select([0] * len(degrees))
    poses = path.camera_to_world.clone()
    rotations = Rotation.from_euler("y", degrees[:, None], degrees=True).as_matrix()
    poses[..., :3, :3] = path.rotation @ torch.from_numpy(rotations).to(poses)
    return attrs.evolve(path, camera_to_world=poses)


def score_loops(model: FlowModel, start: Views, data: DataConfig) -> dict[str, Metrics]:
    """Compare the last frame of each loop with `start`. Copying the anchor would be exact, so it has no row."""
    rows, chunk_length = {}, data.target_views
    for name, yaws in LOOPS.items():
        path = build_panning_path(start.cameras, yaws, chunk_length)
        # Without context, the last chunk is independent of the earlier ones.
        last_cameras, masked_context = (
            path.select(range(path.count)[-chunk_length:]),
            start.select([0] * data.context_views),
        )
        predictions = {
            MODEL_ROW: roll_out(model, start, path, chunk=chunk_length, context_frames=data.context_views),
            NO_CONTEXT_ROW: generate_chunk(model, masked_context, last_cameras, use_context=False),
        }
        for row, frames in predictions.items():
            rows[f"{row}: {name}"] = compare_frames(frames[:, -1:], start.images, lpips=data.lpips)
    return rows


def score_replay(model: FlowModel, clip: Clip, data: DataConfig) -> dict[str, Metrics]:
    """Generate the chunk of `clip` and those before it from one frame, and compare each frame with the truth."""
    targets, chunk_length = clip.targets, len(clip.targets)
    span = chunk_length * targets.step
    first_target = targets.start - span * min(REPLAY_CHUNK_COUNT - 1, (targets.start - 1) // span)
    start = clip.read([max(0, first_target - targets.step)], data.image_size).views
    truth = clip.read(range(first_target, targets.stop, targets.step), data.image_size).views
    replays = {
        row: roll_out(
            model,
            start,
            truth.cameras,
            chunk=chunk_length,
            context_frames=data.context_views,
            use_context=row == MODEL_ROW,
        )
        for row in (MODEL_ROW, NO_CONTEXT_ROW)
    }
    replays[ANCHOR_COPY_ROW] = start.images.expand_as(truth.images)
    return {
        f"{row}: replay": compare_frames(frames, truth.images, lpips=data.lpips) for row, frames in replays.items()
    }
