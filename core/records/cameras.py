"""Calibrated pinhole cameras."""

from collections.abc import Sequence
from typing import Self

import attrs
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from core.errors import ContractError
from core.records.base import TensorRecord

# Admits matrices typed with three decimals.
ROTATION_TOLERANCE = 5e-3


def are_rotations(matrices: Float[Tensor, "*batch 3 3"]) -> Bool[Tensor, "*batch"]:
    """Return which of `matrices` are proper rotations, within `ROTATION_TOLERANCE`."""
    matrices = matrices.double()
    error = matrices.mT @ matrices - torch.eye(3, device=matrices.device)
    return (error.abs().amax((-2, -1)) < ROTATION_TOLERANCE) & (matrices.det() > 0)


@attrs.frozen(eq=False)
class Cameras(TensorRecord):
    """Cameras with OpenCV axes: x right, y down, z forward.

    `intrinsics` is in pixels, may have skew, and puts the first pixel's center at (0.5, 0.5).
    Give poses in float64 if the world's origin is far from the scene.
    """

    camera_to_world: Float[Tensor, "batch view 4 4"]
    intrinsics: Float[Tensor, "batch view 3 3"]
    height: int
    width: int

    @property
    def rotation(self) -> Float[Tensor, "batch view 3 3"]:
        """The camera's axes in the world, as columns."""
        return self.camera_to_world[..., :3, :3]

    @property
    def position(self) -> Float[Tensor, "batch view 3"]:
        """The camera's center in the world."""
        return self.camera_to_world[..., :3, 3]

    @property
    def count(self) -> int:
        """The number of views in each batch item."""
        return self.intrinsics.shape[1]

    @property
    def full_image_bounds(self) -> tuple[int, int, int, int]:
        """The left, top, right and bottom edges of the whole image, in pixels. A tile's cameras override it."""
        return 0, 0, self.width, self.height

    def select(self, views: Sequence[int]) -> Self:
        """Keep the views at the indices `views`."""
        return self.map(lambda tensor: tensor[:, list(views)])

    def resized(self, height: int, width: int) -> Self:
        """Return the cameras of the same images, resized to `height` x `width` pixels."""
        if (height, width) == (self.height, self.width):
            return self
        columns, rows, last = self.intrinsics.unbind(-2)
        intrinsics = torch.stack([columns * (width / self.width), rows * (height / self.height), last], -2)
        return attrs.evolve(self, intrinsics=intrinsics, height=height, width=width)

    def _check_sizes(self) -> None:
        if min(self.height, self.width, self.count) < 1:
            raise ContractError(
                f"Cameras need a view and a pixel, but got {self.count} of {self.height}x{self.width}."
            )

    def _check_values(self) -> None:
        self._require_range("camera_to_world")
        self._require_range("intrinsics")
        last_row = self.camera_to_world[..., 3, :]
        if (
            not are_rotations(self.rotation).all()
            or (last_row - last_row.new_tensor([0, 0, 0, 1])).abs().max() > 1e-4
        ):
            raise ContractError(
                "A camera's pose must be a rotation and a translation over the row (0, 0, 0, 1). "
                "Check for a scaled, mirrored or transposed matrix."
            )
        diagonal = self.intrinsics.diagonal(dim1=-2, dim2=-1)
        if self.intrinsics.tril(-1).any() or (diagonal <= 0).any() or (diagonal[..., 2] - 1).abs().max() > 1e-6:
            raise ContractError("Intrinsics must be [[fx, skew, cx], [0, fy, cy], [0, 0, 1]] with fx, fy > 0.")
