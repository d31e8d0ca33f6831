"""Interpolates the context views' exposures at a new camera."""

from jaxtyping import Float
from torch import Tensor

from core.records import Cameras

# A context view's weight falls as this power of its distance in position and orientation.
DISTANCE_POWER = 4
# This many voxels, about the depth of a scene, count as much as one radian.
POSITION_SCALE = 12.0


def interpolate_exposure(
    exposure: Float[Tensor, "batch source 3"], context_cameras: Cameras, cameras: Cameras
) -> Float[Tensor, "batch view 3"]:
    """Return the inverse-distance mean of `exposure` at each of `cameras`. All cameras are in grid coordinates."""
    offset = (cameras.position[:, :, None] - context_cameras.position[:, None]) / POSITION_SCALE
    turn = cameras.rotation[:, :, None, :, 2] - context_cameras.rotation[:, None, :, :, 2]
    squared_distance = offset.square().sum(-1) + turn.square().sum(-1)
    return (-DISTANCE_POWER / 2 * (squared_distance + 1e-8).log()).softmax(-1) @ exposure
