"""Pose conventions: the camera axes and the direction of a stored 4x4 matrix."""

from itertools import product

import attrs
import numpy as np
import torch

from core.errors import UserError, format_suggestion
from core.records import are_rotations

# For each axis system: the signs of OpenCV's x, y and z in it, and a description.
AXES = {
    "OpenCV": ((1, 1, 1), "x right, y down, z forward"),
    "OpenGL": ((1, -1, -1), "x right, y up, z back"),
    "PyTorch3D": ((-1, -1, 1), "x left, y up, z forward"),
}


@attrs.frozen
class Convention:
    """The interpretation of a stored 4x4 matrix. The default is the convention of `Cameras`."""

    axes: str = "OpenCV"
    world_to_camera: bool = False

    def __str__(self) -> str:
        direction = "world-to-camera" if self.world_to_camera else "camera-to-world"
        return f"{direction} with {self.axes} axes ({AXES[self.axes][1]})"

    @property
    def name(self) -> str:
        """The value of `--pose-convention` that selects this convention."""
        return f"{self.axes.lower()}-{'w2c' if self.world_to_camera else 'c2w'}"

    def read(self, stored: np.ndarray) -> np.ndarray:
        """Convert `stored` matrices to camera-to-world with OpenCV axes."""
        return np.asarray((np.linalg.inv(stored) if self.world_to_camera else stored) * self._signs)

    def write(self, camera_to_world: np.ndarray) -> np.ndarray:
        """Convert `camera_to_world` matrices with OpenCV axes to this convention: the inverse of `read`."""
        flipped = camera_to_world * self._signs
        return np.asarray(np.linalg.inv(flipped) if self.world_to_camera else flipped)

    @property
    def _signs(self) -> tuple[int, ...]:
        return (*AXES[self.axes][0], 1)


CONVENTIONS = tuple(Convention(axes, inverted) for inverted, axes in product((False, True), AXES))


def parse_convention(name: str) -> Convention:
    """Return the convention whose `name` is given, such as `opencv-c2w`."""
    conventions = {convention.name: convention for convention in CONVENTIONS}
    if name not in conventions:
        raise UserError(f"Unknown pose_convention '{name}'. {format_suggestion(name, conventions)}")
    return conventions[name]


def are_poses(matrices: np.ndarray) -> np.ndarray:
    """Return which 3x4 or 4x4 `matrices` are finite and have a proper rotation as their 3x3 block."""
    return np.asarray(
        np.isfinite(matrices).all((-2, -1)) & are_rotations(torch.tensor(matrices[..., :3, :3])).numpy()
    )


def to_homogeneous(matrices: np.ndarray) -> np.ndarray:
    """Append the row (0, 0, 0, 1) to 3x4 `matrices`."""
    return np.concatenate([matrices, np.broadcast_to((0.0, 0, 0, 1), (*matrices.shape[:-2], 1, 4))], -2)
