"""Read the trajectories that are on disk, and count the frames that are skipped."""

import math
import os
from collections import Counter
from pathlib import Path

import numpy as np

from core.captures import Capture, are_poses, to_homogeneous
from core.errors import UserError
from plugins.datasets.hypersim.frames import HypersimFrame, Trajectory, read_hdf5_array
from plugins.datasets.hypersim.layout import CAMERA_TABLE, ENCODINGS, POSE_COMPONENTS, get_frame_path, get_pose_path
from plugins.datasets.hypersim.metadata import read_camera_parameters, read_scene_listings, read_scene_scale
from plugins.datasets.hypersim.pinhole import CONVENTION, PinholeCamera, factor_camera

SCALE_TOLERANCE = 0.01
INVALID_POSE_CAUSE = "frames whose pose is not a rotation"


class SceneCollection:
    """A Hypersim root directory and its two official tables. Callers enforce the evaluation boundary."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.listings = read_scene_listings(root)
        self._camera_parameters = read_camera_parameters(root)

    def get_pinhole_camera(self, scene: str) -> PinholeCamera:
        """Return the pinhole camera that is equivalent to the scene's."""
        if scene not in self._camera_parameters:
            raise UserError(f"{self.root / CAMERA_TABLE} has no row for {scene}.")
        try:
            return factor_camera(self._camera_parameters[scene])
        except ValueError as error:
            raise UserError(f"{self.root / CAMERA_TABLE}, scene {scene}: {error}") from None

    def list_frames_on_disk(self, scene: str, camera: str, modality: str) -> list[int]:
        """Return the numbers of a trajectory's public frames that have a file for `modality`."""
        directory = (self.root / scene / get_frame_path(camera, 0, modality)).parent
        names = set(os.listdir(directory)) if directory.is_dir() else set()  # noqa: PTH208 - Path objects are slow.
        public_numbers = self.listings[scene].trajectories[camera]
        return [n for n in public_numbers if get_frame_path(camera, n, modality).rpartition("/")[2] in names]

    def read_capture(self, scene: str, camera: str, encoding: str | None, skipped: Counter[str]) -> Capture | None:
        """Read one trajectory's cameras, or return None if it has no usable frame.

        Without an `encoding`, the one with the most files is used. Unusable frames are counted in `skipped`.
        """
        directory, public_count = self.root / scene, len(self.listings[scene].trajectories[camera])
        # Encodings differ in brightness, so a trajectory never mixes them.
        encodings = [encoding] if encoding else ENCODINGS
        numbers_by_encoding = {name: self.list_frames_on_disk(scene, camera, name) for name in encodings}
        encoding, numbers = max(numbers_by_encoding.items(), key=lambda item: len(item[1]))
        if len(numbers) < public_count:
            skipped["frames without a preview image"] += public_count - len(numbers)
        if not numbers:
            return None
        if not all((directory / get_pose_path(camera, component)).is_file() for component in POSE_COMPONENTS):
            skipped["frames without pose files"] += len(numbers)
            return None
        pinhole, table_scale = self.get_pinhole_camera(scene), self._camera_parameters[scene].meters_per_unit
        scene_scale = read_scene_scale(directory) or table_scale
        if not math.isclose(scene_scale, table_scale, rel_tol=SCALE_TOLERANCE):
            skipped[f"frames of {scene}, whose unit is {scene_scale:g} m or {table_scale:g} m"] += len(numbers)
            return None

        poses = _read_poses(directory, camera, numbers[-1], pinhole, scene_scale)
        valid_mask = are_poses(poses)
        valid_numbers = [number for number in numbers if valid_mask[number]]
        if len(valid_numbers) < len(numbers):
            skipped[INVALID_POSE_CAUSE] += len(numbers) - len(valid_numbers)
        trajectory = Trajectory(directory, camera, encoding, pinhole, valid_numbers)
        frames = tuple(
            HypersimFrame(n, get_frame_path(camera, n, encoding), poses[n], pinhole.lens, trajectory=trajectory)
            for n in valid_numbers
        )
        return Capture(directory, frames, metric=True, convention=CONVENTION) if frames else None


def _read_poses(
    scene_directory: Path, camera: str, last_number: int, pinhole: PinholeCamera, meters_per_unit: float
) -> np.ndarray:
    """Return camera-to-world matrices in meters, indexed by frame number: withheld frames keep their rows."""
    positions_path = scene_directory / get_pose_path(camera, "positions")
    positions = read_hdf5_array(positions_path, (None, 3))
    orientations = read_hdf5_array(scene_directory / get_pose_path(camera, "orientations"), (len(positions), 3, 3))
    if last_number >= len(positions):
        raise UserError(f"{positions_path} has {len(positions)} poses, so frame {last_number} has none.")
    rotations, translations = orientations @ pinhole.pinhole_to_stored, meters_per_unit * positions[..., None]
    return to_homogeneous(np.concatenate([rotations, translations], -1))
