"""Checks of representations."""

from pathlib import Path
from tempfile import TemporaryDirectory

import attrs
import torch

from contracts.adapters.representation import VOXEL_SIZE, RepresentationAdapter
from contracts.assertions import require_close, require_close_records, require_finite
from contracts.gradients import find_nonzero_gradients, reduce_to_scalar
from contracts.outcomes import define_check, require
from contracts.samples import WALL_Z
from core import extract_surface
from core.geometry import get_valid_depth
from core.records import Cameras, Rendering, SceneState
from core.rendering import Tile, list_measurements, render
from core.storage import load_state, save_state

KIND = "representation"
# The mean relative depth error, and the mean color error as a fraction of that of a constant color.
MAX_DEPTH_ERROR, MAX_COLOR_ERROR = 0.1, 0.5
RENDERING_TOLERANCE = 1e-4


def _render_all(state: SceneState, cameras: Cameras) -> Rendering:
    """Render what the representation computes itself. `support` is discrete, so it has no tolerance."""
    return render(state, cameras, set(list_measurements(state)) - {"support"})


@define_check(
    "valid_renderings",
    KIND,
    fix="Return each measurement as [batch, channel, ray], and guard divisions for rays that hit nothing.",
)
def check_valid_renderings(adapter: RepresentationAdapter) -> None:
    """The state is valid, and every measurement is in range for any image size and for rays that miss it."""
    example = adapter.build_example()
    state, cameras = example.state.validate(), example.cameras
    poses = cameras.camera_to_world * cameras.camera_to_world.new_tensor([-1, 1, -1, 1])
    for query in (cameras, cameras.resized(1, 7), attrs.evolve(cameras, camera_to_world=poses)):
        render(state, query, list_measurements(state)).validate()


@define_check(
    "renders_its_example",
    KIND,
    fix="render_measurements gets cameras in grid coordinates, and returns planar depth in voxels, row by row.",
)
def check_rendering_accuracy(adapter: RepresentationAdapter) -> None:
    """From new cameras, the example is opaque and has the depth and color of the surface that it was built from."""
    example = adapter.build_example()
    rendering = render(example.state, example.cameras, ("rgb", "depth", "opacity"))
    depth, valid_mask = get_valid_depth(example.target)
    depth_error = (rendering.require("depth") / depth - 1).abs()[valid_mask].mean()
    require(depth_error < MAX_DEPTH_ERROR, f"the mean relative depth error is {depth_error:.2f}")
    actual, expected = (
        rgb.movedim(2, -1)[valid_mask] for rgb in (rendering.require("rgb"), example.target.views.images)
    )
    color_error = (actual - expected).abs().mean() / (expected - expected.mean(0)).abs().mean()
    require(color_error < MAX_COLOR_ERROR, f"the color error is {color_error:.2f} times that of a constant color")
    opacity = rendering.require("opacity")[valid_mask].mean()
    require(opacity > 0.5, f"the mean opacity is {opacity:.2f}")


@define_check(
    "ray_independence",
    KIND,
    fix="Reduce along each ray only, and take constants of the image size from cameras.full_image_bounds.",
)
def check_ray_independence(adapter: RepresentationAdapter) -> None:
    """A pixel does not depend on the batch items, views, pixels or measurements that are rendered with it."""
    example = adapter.build_example(batch_size=2)
    state, cameras = example.state, example.cameras
    rendering = _render_all(state, cameras)
    item_state, item_cameras = state.map(lambda tensor: tensor[1:]), cameras.map(lambda tensor: tensor[1:])
    expected = rendering.map(lambda tensor: tensor[1:])
    require_close_records(_render_all(item_state, item_cameras), expected, "in a batch of one", RENDERING_TOLERANCE)
    for name, values in rendering.named_tensors():
        actual = render(state, cameras, [name]).require(name)
        require_close({name: actual}, {name: values}, "rendered alone", RENDERING_TOLERANCE)

    grid_cameras, names = state.volume.localize(cameras), ("rgb", "depth", "opacity")
    tile = Tile(slice(1, 2), slice(9, 13), slice(20, 27))
    full, cropped = (
        state.render_measurements(query, names) for query in (grid_cameras, tile.crop_cameras(grid_cameras))
    )
    size = (cameras.count, cameras.height, cameras.width)
    expected_tile = {name: full[name].unflatten(-1, size)[:, :, *tile].flatten(2) for name in names}
    require_close({name: cropped[name] for name in names}, expected_tile, "in a tile", RENDERING_TOLERANCE)


@define_check("differentiable_rendering", KIND, fix="Remove a detach() or no_grad() from render_measurements.")
def check_differentiable_rendering(adapter: RepresentationAdapter) -> None:
    """Rendered RGB has finite, nonzero gradients for `color` and `density_logits`."""
    example = adapter.build_example()
    leaves = {name: getattr(example.state, name).clone().requires_grad_() for name in ("color", "density_logits")}
    rgb = render(attrs.evolve(example.state, **leaves), example.cameras, ["rgb"]).require("rgb")
    missing = leaves.keys() - find_nonzero_gradients(reduce_to_scalar({"rgb": rgb}), leaves).keys()
    require(not missing, f"no finite gradient reaches {', '.join(sorted(missing))}")


@define_check(
    "point_queries",
    KIND,
    fix="`at` takes world points: convert them with volume.to_grid. get_site_positions returns grid coordinates.",
)
def check_point_queries(adapter: RepresentationAdapter) -> None:
    """`at` gives more density on the surface than in front of it, and `get_site_positions` lists every site."""
    example = adapter.build_example()
    state, points = example.state, example.get_surface_points()
    surface, empty = state.at(points), state.at(example.get_surface_points(depth_scale=0.5))
    for values in (surface, empty):
        require_finite(dict(values.named_tensors()), "the value")
    require(
        surface.density.mean() > 2 * empty.density.mean(),
        f"the mean density is {surface.density.mean():.3g} on the surface, {empty.density.mean():.3g} before it",
    )
    positions, expected_shape = state.get_site_positions(), (1, state.density_logits.numel(), 3)
    require(
        positions.shape == expected_shape,
        f"site positions have shape {tuple(positions.shape)}, not {expected_shape}",
    )
    distance = torch.cdist(state.volume.to_grid(points[:, ::50]), positions.float()).amin(-1).mean()
    require(distance < 2, f"the nearest site is on average {distance:.1f} voxels from the surface")


@define_check(
    "state_round_trip",
    KIND,
    fix="Keep all data in attrs fields that are tensors, records or JSON values, and list records in record_types.",
)
def check_state_round_trip(adapter: RepresentationAdapter) -> None:
    """A saved state loads as the same class and renders the same images."""
    example = adapter.build_example()
    with TemporaryDirectory() as directory:
        save_state(example.state, path := Path(directory) / "state.safetensors")
        loaded = load_state(path, registry=adapter.registry)
        require(type(loaded) is adapter.plugin, f"it loads as a {type(loaded).__name__}")
        actual, expected = (_render_all(state, example.cameras) for state in (loaded, example.state))
    require_close_records(actual, expected, "after loading", 1e-6)


@define_check(
    "mesh_export", KIND, fix="Return world coordinates from extract_mesh, or None to mesh the rendered depth."
)
def check_mesh_export(adapter: RepresentationAdapter) -> None:
    """The exported mesh lies on the surface, in world coordinates."""
    surface = extract_surface(adapter.build_example().state)
    require(len(surface.faces), "the mesh has no face")
    distance = (torch.as_tensor(surface.vertices[:, 2]) - WALL_Z).abs().median() / VOXEL_SIZE
    require(distance < 2, f"the median vertex is {distance:.1f} voxels from the surface")
