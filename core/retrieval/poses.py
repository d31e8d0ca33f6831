"""Poses as video world models store them: 12-number RT vectors, and Unreal Engine JSON."""

import json
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float, Float64
from scipy.spatial.transform import Rotation
from torch import Tensor

from core.errors import ContractError, UserError
from core.precision import full_precision
from core.records import are_rotations

# "opencv" is x right, y down, z forward. "unreal" is left-handed: x forward, y right, z up.
Axes = Literal["opencv", "unreal"]

_OPTICAL_TO_UNREAL = ((0, 0, 1), (1, 0, 0), (0, -1, 0))


def _split_rt(
    rt: Float[Tensor, "*batch 12"],
) -> tuple[Float64[Tensor, "*batch 3 1"], Float64[Tensor, "*batch 3 3"]]:
    if rt.shape[-1] != 12:
        raise ContractError(f"An RT vector must have 12 numbers, got shape {tuple(rt.shape)}.")
    position, rotation = rt[..., :3, None].double(), rt[..., 3:].double().unflatten(-1, (3, 3))
    if not (are_rotations(rotation).all() and position.isfinite().all()):
        raise ContractError(
            "An RT vector must be a finite position followed by a row-major rotation. All zeros is a missing pose."
        )
    return position, rotation


@full_precision
def rt_to_poses(
    rt: Float[Tensor, "*batch 12"], *, axes: Axes, units_per_metre: float
) -> Float64[Tensor, "*batch 4 4"]:
    """Convert the camera-to-world vectors `rt` to 4x4 poses in meters with OpenCV camera axes.

    `axes` and `units_per_metre` describe `rt`. Unreal's world y axis is mirrored to make the frame right-handed.
    """
    position, rotation = _split_rt(rt)
    if axes == "unreal":
        mirror = rotation.new_tensor([[1], [-1], [1]])
        position, rotation = mirror * position, mirror * rotation @ rotation.new_tensor(_OPTICAL_TO_UNREAL)
    elif axes != "opencv":
        raise ContractError(f"axes must be 'opencv' or 'unreal', got {axes!r}.")
    upper_rows = torch.cat([rotation, position / units_per_metre], -1)
    return torch.cat([upper_rows, upper_rows.new_tensor([0, 0, 0, 1]).expand_as(upper_rows[..., :1, :])], -2)


def poses_to_rt(poses: Float[Tensor, "*batch 4 4"]) -> Float[Tensor, "*batch 12"]:
    """Flatten camera-to-world `poses` to RT vectors with the same axes and units."""
    return torch.cat([poses[..., :3, 3], poses[..., :3, :3].flatten(-2)], -1)


@full_precision
def relative_rt(
    rt: Float[Tensor, "*batch 12"], reference: Float[Tensor, "*#batch 12"]
) -> Float64[Tensor, "*batch 12"]:
    """Return the transforms from the cameras of `rt` to the camera of `reference`. Both are camera-to-world."""
    (position, rotation), (reference_position, reference_rotation) = _split_rt(rt), _split_rt(reference)
    return torch.cat(
        [
            (reference_rotation.mT @ (position - reference_position))[..., 0],
            (reference_rotation.mT @ rotation).flatten(-2),
        ],
        -1,
    )


def read_unreal_rt(
    path: str | Path, *, angles: Literal["roll_pitch_yaw", "pitch_roll_yaw"] | None = None
) -> Float64[Tensor, "frame 12"]:
    """Read the poses in `path` as RT vectors in frame order, with Unreal's axes and the file's units (usually cm).

    Published loaders disagree on the order of the first two angles, so `angles` is required unless both are zero.
    """
    try:
        document = json.loads(Path(path).read_bytes())
        frames = {int(key): pose for key, pose in document.get("CineCameraActor", document).items()}
        if missing_frames := set(range(len(frames))) - frames.keys():
            raise UserError(f"{path} has no pose for frame {min(missing_frames)}.")
        rows = [[*frames[frame]["position"], *frames[frame]["rotation"]] for frame in range(len(frames))]
        values = np.array(rows, np.float64).reshape(len(rows), 6)
        position, degrees = np.hsplit(np.asarray_chkfinite(values), 2)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} must map frame numbers to a position and a rotation of 3 numbers: {error!r}."
        ) from None
    if angles is None and degrees[:, :2].any():
        raise UserError(
            f"{path} has pitch or roll. Set `angles` (in a run, data.options.angles) to "
            "roll_pitch_yaw or pitch_roll_yaw."
        )
    roll_pitch_yaw = degrees[:, [1, 0, 2]] if angles == "pitch_roll_yaw" else degrees
    rotation = Rotation.from_euler("xyz", roll_pitch_yaw, degrees=True).as_matrix()
    return torch.from_numpy(np.hstack([position, rotation.reshape(-1, 9)]))
