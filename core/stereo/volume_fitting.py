"""The `sweep_box` rule: a volume's orientation, position and scale, from the context views alone.

The orientation is the mean camera's. A coarse plane sweep estimates the surface points, and the volume is fitted
around them. The result is invariant to the world's origin, orientation and, unless it is metric, its unit.
"""

import attrs
import torch
from jaxtyping import Bool, Float, Float64
from torch import Tensor

from core.config.schema import VolumeConfig
from core.devices import get_cached_constant
from core.geometry.matrices import compute_determinant_3x3, invert_3x3
from core.geometry.projection import compute_ray_directions, project, unproject
from core.geometry.resizing import resize_to_area
from core.precision import full_precision
from core.records import Cameras, Views, Volume
from core.stereo.plane_sweep import (
    compute_cost_volume,
    compute_interquantile_mass,
    compute_log_spaced_depths,
    compute_sgm_depth_probability,
)

SWEEP_PIXELS = 30 * 40
SWEEP_DEPTHS = 48
# The scale of the Student's t prior on log depth, which is centered on the scene's typical depth.
LOG_DEPTH_PRIOR_SCALE = 0.7
# The fraction of surface points that may fall outside the bounding box on each side.
OUTLIER_FRACTION = 0.01
BOX_MARGIN_FACTOR = 1.2


@full_precision
@torch.no_grad()
def fit_volume(context: Views, metric: Bool[Tensor, " batch"], config: VolumeConfig) -> Volume:
    """Fit a volume of `config.shape` voxels around the surfaces that the `context` views see.

    Batch items whose poses are in meters, as marked by `metric`, get `config.voxel_size`. Others are scaled to fit.
    """
    views = resize_to_area(context, SWEEP_PIXELS)
    origin, baseline = views.cameras.position.double().mean(1), compute_camera_baseline(views.cameras)
    # Views with one camera center determine no scale, so their unit is assumed to be the meter.
    is_metric = metric | (baseline <= 1e-12 * origin.norm(dim=-1))
    unit = torch.where(is_metric, config.voxel_size, baseline)
    frame = Volume(compute_mean_rotation(views.cameras), origin, unit, config.shape)
    views = Views(views.images, frame.localize(views.cameras))

    near, far = _estimate_depth_range(views.cameras)
    near, far = torch.where(is_metric, 1.2, near), torch.where(is_metric, 2.0 * max(config.shape), far)
    points = unproject(views.cameras, _estimate_surface_depth(views, near, far)).transpose(1, 2).flatten(2)
    low, high = points.quantile(get_cached_constant((OUTLIER_FRACTION, 1 - OUTLIER_FRACTION), points), dim=-1)
    box_center, box_half_size = (low + high) / 2, BOX_MARGIN_FACTOR * (high - low) / 2

    half_shape = get_cached_constant(config.shape, points) / 2
    scale = torch.where(is_metric, 1, (box_half_size / half_shape).amax(-1))
    half_size = scale[:, None] * half_shape
    # Slack extends the volume toward the cameras. A scene that is too large keeps its nearest part.
    slack = half_size - box_half_size
    preferred_center = torch.where(slack > 0, (low.clamp(max=0) + high.clamp(min=0)) / 2, 0)
    center = preferred_center.clamp(box_center - slack.abs(), box_center + slack.abs())
    return Volume(frame.rotation, frame.to_world((center - half_size)[:, None])[:, 0], unit * scale, config.shape)


def compute_camera_baseline(cameras: Cameras) -> Float64[Tensor, " batch"]:
    """Return twice the RMS distance of `cameras` from their centroid, in world units: for two, their baseline."""
    position = cameras.position.double()
    return 2 * (position - position.mean(1, keepdim=True)).square().sum(-1).mean(1).sqrt()


@full_precision
@torch.no_grad()
def estimate_typical_depth(views: Views, baseline: Float[Tensor, " batch"]) -> Float[Tensor, " batch"]:
    """Return the depth at which `views` match best. It and the positive camera `baseline` are in world units."""
    views = resize_to_area(views, SWEEP_PIXELS)
    poses = views.cameras.camera_to_world
    upper_rows = torch.cat([poses[..., :3, :3], poses[..., :3, 3:] / baseline[:, None, None, None]], -1)
    cameras = attrs.evolve(views.cameras, camera_to_world=torch.cat([upper_rows, poses[..., 3:, :]], -2))
    _, _, typical_log_depth = _run_coarse_sweep(Views(views.images, cameras), *_estimate_depth_range(cameras))
    return baseline * typical_log_depth[:, 0].exp()


def compute_mean_rotation(cameras: Cameras) -> Float64[Tensor, "batch 3 3"]:
    """Return the chordal mean of the camera-to-world rotations, or the first rotation if the mean is degenerate."""
    rotation = cameras.rotation.double()
    mean = rotation.mean(1) + 0.01 * rotation[:, 0]
    mean = mean.where(compute_determinant_3x3(mean)[:, None, None] > 1e-9, rotation[:, 0])
    # Newton's iteration for the polar decomposition. An SVD would synchronize with the device.
    for _ in range(8):
        mean = mean / compute_determinant_3x3(mean)[:, None, None] ** (1 / 3)
        mean = (mean + invert_3x3(mean).mT) / 2
    return mean


def _estimate_depth_range(cameras: Cameras) -> tuple[Float[Tensor, " batch"], Float[Tensor, " batch"]]:
    """Return the near and far depths, in camera baselines, between which the views overlap and have parallax."""
    focal_length = cameras.intrinsics[..., 0, 0].mean(1)
    depths = compute_log_spaced_depths(torch.full_like(focal_length, 0.25), (1.5 * focal_length).clamp_min(4), 64)
    coarse_cameras = cameras.resized(4, 4)
    directions = compute_ray_directions(coarse_cameras).flatten(3).mT[:, None]
    points = coarse_cameras.position[:, None, :, None] + depths[..., None, None, None] * directions
    covisible_mask = project(coarse_cameras, points.flatten(1, -2)).visible.sum(1) > 1
    overlap = covisible_mask.unflatten(1, (depths.shape[1], -1)).float().mean(-1)
    valid_mask = overlap >= 0.25 * overlap.amax(1, keepdim=True)
    return depths.where(valid_mask, torch.inf).amin(1) / 1.1, depths.where(valid_mask, 0).amax(1) * 1.1


def _run_coarse_sweep(
    views: Views, near: Float[Tensor, " batch"], far: Float[Tensor, " batch"]
) -> tuple[Float[Tensor, "batch view height width depth"], Float[Tensor, "batch depth"], Float[Tensor, "batch 1"]]:
    """Return each ray's depth distribution, the log depths of its bins, and the scene's typical log depth."""
    depths = compute_log_spaced_depths(near, far, SWEEP_DEPTHS)
    cost = compute_cost_volume(views, depths[:, None].expand(-1, views.cameras.count, -1))
    probability = compute_sgm_depth_probability(cost, views.images)
    # Cubing weights the few rays with a sharp peak above the many ambiguous ones.
    histogram = probability.pow(3).sum((1, 2, 3))
    interquartile_mass = compute_interquantile_mass(histogram / histogram.sum(-1, keepdim=True), 0.25, 0.75)
    log_depths = depths.log()
    return probability, log_depths, 2 * (interquartile_mass * log_depths).sum(-1, keepdim=True)


def _estimate_surface_depth(
    views: Views, near: Float[Tensor, " batch"], far: Float[Tensor, " batch"]
) -> Float[Tensor, "batch view height width"]:
    """Return the exponential of each pixel's posterior mean log depth. Ambiguous pixels get the typical depth."""
    probability, log_depths, typical_log_depth = _run_coarse_sweep(views, near, far)
    prior = (1 + ((log_depths - typical_log_depth) / LOG_DEPTH_PRIOR_SCALE).square() / 4).pow(-2.5)
    normalizer, moment = (probability @ torch.stack([prior, prior * log_depths], -1)[:, None, None]).unbind(-1)
    return (moment / normalizer).exp()
