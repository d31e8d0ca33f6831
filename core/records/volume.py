"""The placement of a state's grid in the world."""

import math

import attrs
import torch
from jaxtyping import Float, Float64
from torch import Tensor

from core.errors import ContractError
from core.records.base import TensorRecord
from core.records.cameras import Cameras, are_rotations

MAX_VOXELS = 256**3


@attrs.frozen(eq=False)
class Volume(TensorRecord):
    """A box of cubic voxels: world = corner + voxel_size * rotation @ grid.

    Grid coordinates run from 0 to `shape` along x, y and z, with voxel centers at +0.5.
    The placement is float64, so a distant origin costs no precision.
    """

    rotation: Float64[Tensor, "batch 3 3"]
    corner: Float64[Tensor, "batch 3"]
    voxel_size: Float64[Tensor, " batch"]
    shape: tuple[int, int, int]

    def to_grid(self, points: Float[Tensor, "batch point 3"]) -> Float[Tensor, "batch point 3"]:
        """Convert world `points` to float32 grid coordinates."""
        offsets = points.double() - self.corner[:, None]
        return (offsets @ self.rotation / self.voxel_size[:, None, None]).float()

    def to_world(self, points: Float[Tensor, "batch point 3"]) -> Float64[Tensor, "batch point 3"]:
        """Convert grid coordinates `points` to float64 world coordinates."""
        return self.corner[:, None] + self.voxel_size[:, None, None] * points.double() @ self.rotation.mT

    def localize(self, cameras: Cameras) -> Cameras:
        """Express world `cameras` in grid coordinates, in float32. Their depths are then in voxels."""
        if len(cameras.intrinsics) != len(self.corner):
            raise ContractError(
                f"The cameras have batch size {len(cameras.intrinsics)} but the volume has {len(self.corner)}."
            )
        rotation = (self.rotation.mT[:, None] @ cameras.rotation.double()).float()
        upper = torch.cat([rotation, self.to_grid(cameras.position)[..., None]], -1)
        pose = torch.cat([upper, cameras.camera_to_world[..., 3:, :].float()], -2)
        return Cameras(pose, cameras.intrinsics.float(), cameras.height, cameras.width)

    def voxel_centres(self) -> Float[Tensor, "batch voxel 3"]:
        """Return every voxel's center in grid coordinates, with z running fastest."""
        axes = [torch.arange(size, device=self.corner.device) + 0.5 for size in self.shape]
        centers = torch.stack(torch.meshgrid(axes, indexing="ij"), -1)
        return centers.view(1, -1, 3).expand(len(self.corner), -1, -1)

    def _check_sizes(self) -> None:
        if min(self.shape) < 2:
            raise ContractError(f"A volume needs at least 2 voxels along each axis, but got {self.shape}.")
        if math.prod(self.shape) > MAX_VOXELS:
            raise ContractError(f"A volume holds {MAX_VOXELS:,} voxels at most, but got {self.shape}.")

    def _check_values(self) -> None:
        self._require_range("corner")
        self._require_range("voxel_size")
        if not are_rotations(self.rotation).all() or (self.voxel_size <= 0).any():
            raise ContractError("A volume needs a proper rotation and a positive voxel size.")
