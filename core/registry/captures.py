"""Opens a capture, or a list of cameras, with the reader plugin that recognizes it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from core.captures.capture import Capture, stack_poses
from core.captures.conventions import parse_convention
from core.captures.frame import Frame
from core.captures.transforms import CONVENTION, read_cameras
from core.errors import UserError
from core.extension.dataset import ReaderLookup
from core.records import Cameras
from core.registry.lookup import Registry

MAX_COMPARED_CAMERAS = 256


def open_capture(
    path: str | Path, *, pose_convention: str | None = None, registry: ReaderLookup | None = None
) -> Capture:
    """Read the capture at `path` without decoding its images.

    `pose_convention`, such as `opencv-c2w`, overrides the format's interpretation of the stored matrices.
    The world frame and its units stay those of the file.
    """
    path = Path(path)
    if not path.exists():
        raise UserError(f"The capture {path} does not exist.")
    reader = (registry or Registry()).find_reader(path)
    if reader is None:
        raise UserError(
            f"No reader recognises {path} as one capture. Expected a transforms.json, a COLMAP model or an LLFF "
            "poses_bounds.npy with its images, one Hypersim scene, or one RealEstate10K camera file."
        )
    capture = reader().read(path)
    return capture.reinterpret_poses(parse_convention(pose_convention)) if pose_convention else capture


def open_cameras(
    path: str | Path,
    *,
    pose_convention: str | None = None,
    state_convention: str | None = None,
    state_cameras: Cameras | None = None,
    registry: ReaderLookup | None = None,
) -> list[Frame]:
    """Read the cameras of any capture, of a transforms.json without images, or of a nerfstudio camera path.

    `pose_convention` is as in `open_capture`. `state_convention` is the one that a state was encoded with, and
    `state_cameras` are its context cameras. A file that evidently shares that convention is refused without it.
    """
    path = Path(path)
    file = path / "transforms.json" if path.is_dir() else path
    if file.suffix.lower() == ".json" and file.is_file():
        capture = Capture(file, tuple(read_cameras(file)), convention=CONVENTION)
    else:
        capture = open_capture(path, registry=registry)
    if pose_convention:
        return list(capture.reinterpret_poses(parse_convention(pose_convention)).frames)
    if (
        state_convention
        and state_cameras
        and (convention := parse_convention(state_convention)) != capture.convention
    ):
        alternative = capture.reinterpret_poses(convention)
        if _measure_distance(alternative.frames, state_cameras) < _measure_distance(capture.frames, state_cameras):
            raise UserError(
                f"The state was encoded with --pose-convention {convention.name}, and the cameras in {path} seem "
                f"to share it. Add --pose-convention {convention.name}, or --pose-convention "
                f"{capture.convention.name} if they follow their file format."
            )
    return list(capture.frames)


def _measure_distance(frames: Sequence[Frame], cameras: Cameras) -> float:
    """Return the median pose distance from `frames` to the nearest of `cameras`."""
    poses, references = (
        stack[:: -(-len(stack) // MAX_COMPARED_CAMERAS), :3]
        for stack in (stack_poses(frames), cameras.camera_to_world[0].double().cpu().numpy())
    )
    scale = np.linalg.norm(np.ptp(references[..., 3], axis=0)) or 1
    differences = (poses[:, None] - references) / np.array([1, 1, 1, scale])
    return float(np.median(np.linalg.norm(differences, axis=(2, 3)).min(1)))
