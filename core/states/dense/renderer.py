"""Renders a dense state by marching rays through its grid."""

from collections.abc import Collection

import torch
from jaxtyping import Float
from torch import Tensor

from core.geometry.rays import cast_rays
from core.kernels.dispatch import can_fuse
from core.records import Cameras, SceneState
from core.states.dense.march_fused import march_fused
from core.states.dense.march_reference import march_reference

# Color comes first, because only the leading channels get the backdrop.
_FIELD_NAMES = ("rgb", "normal", "confidence", "provenance")


def render_dense(
    state: SceneState, cameras: Cameras, measurements: Collection[str]
) -> dict[str, Float[Tensor, "batch channel ray"]]:
    """Return opacity, depth and the named `measurements`. They and `cameras` are in grid coordinates."""
    logits = state.density_logits.float()
    fields = {name: _get_field(state, name) for name in _FIELD_NAMES if name in measurements}
    stacked = torch.cat([logits[:, None][:, :0], *fields.values()], 1)
    cameras_need_grad = cameras.camera_to_world.requires_grad or cameras.intrinsics.requires_grad
    march = march_fused if can_fuse(logits) and not cameras_need_grad else _cast_and_march_reference
    composited, depth, opacity = march(logits, stacked, cameras, "rgb" in fields)
    parts = composited.split([field.shape[1] for field in fields.values()], 1)
    return dict(zip(fields, parts, strict=True)) | {"depth": depth, "opacity": opacity}


def _cast_and_march_reference(
    logits: Float[Tensor, "batch x y z"],
    fields: Float[Tensor, "batch channel x y z"],
    cameras: Cameras,
    has_backdrop: bool,
) -> tuple[Tensor, ...]:
    _, x, y, z = logits.shape
    rays = cast_rays(cameras, (x, y, z))
    composited, distance, opacity = march_reference(logits, fields, rays.segments, 3 * has_backdrop).split(
        [fields.shape[1], 1, 1], 1
    )
    return composited, rays.compute_depth(distance[:, 0])[:, None], opacity


def _get_field(state: SceneState, name: str) -> Float[Tensor, "batch channel x y z"]:
    if name == "rgb":
        return state.color.float()
    if name == "normal":
        return -torch.stack(torch.gradient(state.density_logits.float(), dim=(1, 2, 3)), 1)
    values: Tensor = getattr(state.evidence, name).float()
    return values[:, None] if name == "confidence" else values
