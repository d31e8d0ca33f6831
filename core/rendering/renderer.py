"""Reads measurements from a state along camera rays."""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from core.errors import UserError, format_suggestion
from core.geometry.projection import unproject
from core.precision import full_precision
from core.records import MEASUREMENTS, Cameras, Rendering, SceneState
from core.rendering.support import SUPPORT_INPUTS, compute_pixel_support
from core.rendering.tiles import Tile, split_into_tiles

MAX_RAYS = 2**26
# A tile holds at most this many values: its pixels times their channels. Working memory is about 20 bytes a value.
MAX_TILE_VALUES = 2**24
# The channels counted for each pixel, apart from provenance, which has one for each context view.
FIXED_CHANNEL_COUNT = 24

# The attributes of a state that a measurement requires.
_REQUIRED_FIELDS = {
    "confidence": ("evidence",),
    "provenance": ("evidence",),
    "uncertainty": ("uncertainty",),
    "support": ("evidence", "context_cameras"),
}
# The measurements that this package computes, and the rendered ones that each is computed from.
_DERIVED_FROM = {"point": ("depth",), "support": SUPPORT_INPUTS}
_SCALAR_MEASUREMENTS = ("depth", "opacity", "confidence", "uncertainty")


def list_measurements(state: SceneState) -> tuple[str, ...]:
    """Return the names of the measurements that can be rendered from `state`."""
    return tuple(name for name in MEASUREMENTS if _find_missing_requirement(state, name) is None)


def require_measurements(state: SceneState, measurements: Collection[str]) -> None:
    """Raise `UserError` if a name in `measurements` cannot be rendered from `state`."""
    available = list_measurements(state)
    for name in set(measurements).difference(available):
        cause = _find_missing_requirement(state, name) or "is not a measurement"
        raise UserError(f"'{name}' {cause}. {format_suggestion(name, available)}")


def render(state: SceneState, cameras: Cameras, measurements: Collection[str] = ("rgb", "depth")) -> Rendering:
    """Render the fields of `Rendering` that `measurements` names, for `cameras` in the state's world frame.

    Gradients reach the state, and the cameras if they require them. Without gradients the images are rendered in
    tiles, so the memory beyond the result does not depend on their size.
    """
    require_measurements(state, measurements)
    ray_count = len(cameras.intrinsics) * cameras.count * cameras.height * cameras.width
    if ray_count > MAX_RAYS:
        raise UserError(
            f"One call renders at most {MAX_RAYS:,} pixels, got {ray_count:,}. Render fewer views at a time."
        )
    # Autograd retains the intermediates of every tile, so tiling would save nothing.
    if ray_count <= _get_max_tile_pixels(state, measurements) or _requires_grad(state, cameras):
        return _render_tile(state, cameras, next(split_into_tiles(cameras, ray_count)), measurements)

    images: dict[str, Tensor] = {}
    for tile, rendering in render_tiles(state, cameras, measurements):
        for name, values in rendering.named_tensors():
            if name not in images:
                shape = (len(values), cameras.count, *values.shape[2:-2], cameras.height, cameras.width)
                images[name] = values.new_empty(shape)
            images[name][:, tile.views, ..., tile.rows, tile.columns] = values
    return Rendering(**images)


def render_tiles(
    state: SceneState, cameras: Cameras, measurements: Collection[str] = ("rgb", "depth")
) -> Iterator[tuple[Tile, Rendering]]:
    """Yield what `render` returns one tile at a time, in view, row and column order, for any number of pixels."""
    require_measurements(state, measurements)
    for tile in split_into_tiles(cameras, _get_max_tile_pixels(state, measurements) // len(cameras.intrinsics)):
        yield tile, _render_tile(state, cameras, tile, measurements)


def _find_missing_requirement(state: SceneState, measurement: str) -> str | None:
    for field in _REQUIRED_FIELDS.get(measurement, ()):
        if getattr(state, field, None) is None:
            return f"needs a state with {field}"
    if measurement == "uncertainty" and not getattr(state, "has_calibrated_uncertainty", True):
        return "is not calibrated, because the run was trained without depth labels"
    return None


def _get_max_tile_pixels(state: SceneState, measurements: Collection[str]) -> int:
    has_provenance = "provenance" in measurements and state.context_cameras is not None
    provenance_channels = state.require_context_cameras().count if has_provenance else 0
    return MAX_TILE_VALUES // (FIXED_CHANNEL_COUNT + provenance_channels)


def _requires_grad(state: SceneState, cameras: Cameras) -> bool:
    tensors = (tensor for record in (state, cameras) for _, tensor in record.named_tensors())
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


@full_precision
def _render_tile(state: SceneState, cameras: Cameras, tile: Tile, measurements: Collection[str]) -> Rendering:
    grid_cameras = tile.crop_cameras(state.volume.localize(cameras))
    requested = {source for name in measurements for source in _DERIVED_FROM.get(name, (name,))}
    rays = state.render_measurements(grid_cameras, requested)
    size = (grid_cameras.count, grid_cameras.height, grid_cameras.width)

    support = {}
    if "support" in measurements:
        support["support"] = compute_pixel_support(state, grid_cameras, rays)
    if "normal" in measurements:
        normal = state.volume.rotation.float() @ rays["normal"]
        rays["normal"] = normal * (normal.square().sum(1, keepdim=True) + 1e-12).rsqrt()
    if "depth" in requested:
        rays["depth"] = rays["depth"] * state.volume.voxel_size[:, None, None].float()

    images = {name: rays[name].unflatten(-1, size).transpose(1, 2) for name in requested}
    images |= {name: images[name][:, :, 0] for name in _SCALAR_MEASUREMENTS if name in images} | support
    if "point" in measurements:
        images["point"] = unproject(tile.crop_cameras(cameras), images["depth"])
    return Rendering(**{name: images[name] for name in measurements})
