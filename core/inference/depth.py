"""The depth stage of a whole capture, and the volume that its depth maps suggest."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional

from core.extension import Architecture
from core.geometry.projection import unproject
from core.progress import progress_bar
from core.records import Cameras, DepthMaps, Views, Volume
from core.stereo.volume_fitting import compute_camera_baseline, compute_mean_rotation

VOLUME_SHAPE = (32, 24, 32)
# The volume holds the points between these quantiles along each axis, of those within this many median depths.
VOLUME_QUANTILES, MAX_RELATIVE_DEPTH = (0.02, 0.98), 4.0
# The volume is fitted to a square grid of pixels in each view.
SAMPLE_GRID_SIZE = 16


@torch.no_grad()
def estimate_depth_maps(
    architecture: Architecture, views: Views, valid_mask: Bool[Tensor, "1 view height width"] | None = None
) -> DepthMaps:
    """Return the depth of each of `views`, in the units of their cameras, matching only pixels of `valid_mask`."""
    baseline = compute_camera_baseline(views.cameras)
    origin = views.cameras.position.double().mean(1)
    # Views from one spot hold no scale, so their units are taken for meters.
    unit = baseline.where(baseline > 1e-12 * origin.norm(dim=-1), 1.0)
    frame = Volume(compute_mean_rotation(views.cameras), origin, unit, VOLUME_SHAPE)
    with progress_bar("Estimating depth", views.cameras.count) as bar:
        local_views = Views(views.images, frame.localize(views.cameras))
        maps = architecture.estimate_depth(local_views, valid_mask=valid_mask, advance=bar.advance)
    return DepthMaps(maps.depth * float(unit), maps.base_depth * float(unit), maps.confidence, maps.uncertainty)


def fit_volume_to_depth(cameras: Cameras, depth: Float[Tensor, "1 view height width"]) -> Volume:
    """Return a volume with the mean camera's axes around the near surfaces of `depth`, in world units."""
    size = (SAMPLE_GRID_SIZE, SAMPLE_GRID_SIZE)
    samples, rotation = functional.interpolate(depth, size, mode="nearest-exact"), compute_mean_rotation(cameras)
    median = samples.median()
    points = unproject(cameras.resized(*size), samples).movedim(2, -1)[samples <= MAX_RELATIVE_DEPTH * median]
    origin = cameras.position[0, 0].double()
    local = (points.double() - origin) @ rotation[0]
    low, high = local.quantile(local.new_tensor(VOLUME_QUANTILES), dim=0)
    shape = local.new_tensor(VOLUME_SHAPE)
    voxel_size = ((high - low) / shape).max().clamp_min(1e-3 * median)
    corner = origin + rotation[0] @ ((low + high - voxel_size * shape) / 2)
    return Volume(rotation, corner[None], voxel_size[None], VOLUME_SHAPE)
