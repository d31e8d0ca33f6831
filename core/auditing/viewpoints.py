"""Proposes new viewpoints beside the input cameras, at which to measure support."""

import math
from collections.abc import Sequence

import attrs
import torch
from jaxtyping import Float64
from scipy.spatial.transform import Rotation
from torch import Tensor

from core.auditing.context import RenderedView
from core.geometry.resizing import compute_size_with_area
from core.records.rendering import Support

ORBIT_DEGREES = 15
VIEWPOINT_COUNT, VIEWPOINT_PIXELS = 12, 192 * 256
# The subject is usually the nearer part of an image, so a camera orbits about this quantile of its depth.
PIVOT_QUANTILE = 0.25
# A viewpoint with more unobserved pixels than this is taken to be behind a surface, such as the ground.
MAX_UNOBSERVED_FRACTION = 0.9
# The rotation axis, in OpenCV camera axes, that moves a camera in each direction around a point in front of it.
ORBIT_AXES = {"to the left of": (0, 1, 0), "to the right of": (0, -1, 0), "above": (-1, 0, 0), "below": (1, 0, 0)}


@attrs.frozen(eq=False)
class Viewpoint(RenderedView):
    """A camera that has no image. Its name describes its position relative to an input frame."""


def compute_orbit_pose(
    pose: Float64[Tensor, "4 4"], distance: float, axis: Sequence[int]
) -> Float64[Tensor, "4 4"]:
    """Rotate a camera by `ORBIT_DEGREES` about `axis`, through the point at `distance` on its optical axis."""
    rotation = pose.new_tensor(
        Rotation.from_rotvec([math.radians(ORBIT_DEGREES) * value for value in axis]).as_matrix()
    )
    pivot, motion = pose.new_tensor([0, 0, distance]), torch.eye(4).to(pose)
    motion[:3, :3], motion[:3, 3] = rotation, pivot - rotation @ pivot
    return pose @ motion


def propose_viewpoints(input_views: Sequence[RenderedView]) -> list[Viewpoint]:
    """Orbit each of `input_views` about its subject, and keep the poses farthest from all other cameras."""
    state, candidates = input_views[0].state, []
    for view in input_views:
        cameras, distance = view.cameras, float(view.rendering.require("depth").flatten().quantile(PIVOT_QUANTILE))
        pixel_count = min(cameras.height * cameras.width, VIEWPOINT_PIXELS)
        cameras = cameras.resized(*compute_size_with_area(cameras.height, cameras.width, pixel_count))
        for direction, axis in ORBIT_AXES.items():
            pose = compute_orbit_pose(cameras.camera_to_world[0, 0].double(), distance, axis)
            name = f"{ORBIT_DEGREES} degrees {direction} {view.name}"
            candidates.append(Viewpoint(name, state, attrs.evolve(cameras, camera_to_world=pose[None, None])))

    positions = torch.cat([candidate.cameras.position[0] for candidate in candidates])
    distances = (positions[:, None] - state.require_context_cameras().position).norm(dim=-1).amin(1)
    selected = []
    for _ in range(min(VIEWPOINT_COUNT, len(candidates))):
        selected.append(index := int(distances.argmax()))
        distances = distances.minimum((positions - positions[index]).norm(dim=1))
        distances[index] = -1
    return [candidates[index] for index in selected if not _is_behind_surface(candidates[index])]


def _is_behind_surface(view: RenderedView) -> bool:
    return bool((view.rendering.require("support") == Support.UNOBSERVED).float().mean() > MAX_UNOBSERVED_FRACTION)
