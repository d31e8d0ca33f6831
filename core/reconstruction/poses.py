"""Estimates the poses and lenses of unposed images, in an upright world frame."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import attrs
import numpy as np
import torch
from scipy.spatial.transform import Rotation

from core.captures import ExcludedFrame, Frame, build_lens, frame_cameras, stack_poses, to_homogeneous
from core.errors import UserError
from core.export.view_selection import estimate_up_direction
from core.io.pycolmap_process import run_pycolmap_process
from core.progress import progress_bar
from core.reconstruction.defaults import MIN_IMAGE_COUNT
from core.reconstruction.photographs import UnposedImage

NOT_POSED = "not posed"
CAPTURE_ADVICE = (
    "Move the camera between photographs instead of turning it, in steps of at most 15 degrees around the subject, "
    "so that consecutive ones overlap by 70% or more. Keep the scene still, the zoom fixed and the images sharp, "
    "and include textured surfaces."
)
# Each thread of feature extraction holds an image pyramid.
MAX_THREADS = 8
# The inlier threshold as a fraction of the longest image side, and its limits in pixels.
RELATIVE_MAX_ERROR, MAX_ERROR_RANGE = 1 / 256, (2.0, 4.0)


def estimate_poses(images: Sequence[UnposedImage]) -> tuple[list[Frame], list[ExcludedFrame]]:
    """Return the frames of the largest model of `images`, and the images that it lacks.

    The files of `images` share one temporary directory, which also receives COLMAP's files. In the world frame +y
    is up, the origin is the median scene point, and the unit is the median distance of the cameras from it.
    """
    if len(images) < MIN_IMAGE_COUNT:
        raise UserError(
            f"Pose estimation needs at least {MIN_IMAGE_COUNT} readable, distinct images, got {len(images)}. "
            f"{CAPTURE_ADVICE}"
        )
    directory = images[0].path.parent
    (directory / "request.json").write_text(json.dumps(_build_request(images)))
    with _show_process_progress() as on_output:
        run_pycolmap_process("Pose estimation", ["-m", f"{__package__}.sfm_process", directory], on_output)
    model = json.loads((directory / "result.json").read_bytes())

    frames, excluded = [], []
    for number, image in enumerate(images):
        if (entry := model["images"].get(image.path.name)) is None:
            excluded.append(ExcludedFrame(image.name, NOT_POSED))
            continue
        focal_length, cx, cy, k1 = entry["parameters"]
        lens = build_lens((focal_length, focal_length, cx, cy), *image.size, (k1, 0.0, 0.0, 0.0))
        pose = to_homogeneous(np.array(entry["camera_to_world"]))
        frames.append(Frame(number, image.name, pose, lens, image.path))
    if len(frames) < MIN_IMAGE_COUNT:
        raise UserError(
            f"Only {len(frames)} of {len(images)} images could be posed: they have too little overlap, parallax or "
            f"texture. {CAPTURE_ADVICE}"
        )
    return _normalize_world(frames, np.array(model["center"])), excluded


def _build_request(images: Sequence[UnposedImage]) -> dict[str, Any]:
    names_by_camera = defaultdict(list)
    for image in images:
        names_by_camera[image.camera_key, image.size, image.focal_length].append(image.path.name)
    cameras = [
        {"names": names, "parameters": f"{focal_length},{width / 2},{height / 2},0" if focal_length else ""}
        for (_, (height, width), focal_length), names in names_by_camera.items()
    ]
    longest_side = max(max(image.size) for image in images)
    return {
        "names": [image.path.name for image in images],
        "cameras": cameras,
        "thread_count": min(torch.get_num_threads(), MAX_THREADS),
        "max_error": float(np.clip(RELATIVE_MAX_ERROR * longest_side, *MAX_ERROR_RANGE)),
    }


@contextmanager
def _show_process_progress() -> Iterator[Callable[[str], None]]:
    """Yield a function that shows the progress lines of `sfm_process` as one bar for each description."""
    current_description, current_done, bar = None, 0, None

    def update(line: str) -> None:
        nonlocal current_description, current_done, bar
        if not line.startswith("progress "):
            return
        _, done, total, description = line.split(maxsplit=3)
        if bar is None or description != current_description:
            stack.close()
            bar = stack.enter_context(progress_bar(description, int(total)))
            current_description, current_done = description, 0
        bar.advance(int(done) - current_done)
        current_done = int(done)

    with ExitStack() as stack:
        yield update


def _normalize_world(frames: Sequence[Frame], center: np.ndarray) -> list[Frame]:
    poses = stack_poses(frames)
    up_direction = estimate_up_direction(frame_cameras(frames, (1, 1)))
    poses[:, :3, 3] -= center
    poses[:, :3, 3] /= np.median(np.linalg.norm(poses[:, :3, 3], axis=1))
    poses[:, :3] = Rotation.align_vectors([0, 1, 0], up_direction)[0].as_matrix() @ poses[:, :3]
    return [attrs.evolve(frame, camera_to_world=pose) for frame, pose in zip(frames, poses, strict=True)]
