"""Computes the parameter-free evidence of the context views at each voxel."""

from typing import Literal

import attrs
import torch
from jaxtyping import Float
from torch import Tensor

from core.geometry import (
    Projection,
    apply_gaussian_blur,
    average_over_views,
    resize_to_area,
    sample_images,
    sum_products,
)
from core.precision import full_precision
from core.records import TensorRecord, Views, Volume
from core.stereo import (
    compute_cost_volume,
    compute_depth_probability,
    compute_descriptors,
    compute_log_spaced_depths,
    compute_sgm_depth_probability,
)
from plugins.evidence_residual.cost_volume_sampling import sample_frustum_volumes

# In voxels.
MIN_SWEEP_DEPTH = 1.5
# In pixels. A voxel samples its color at the blur level that matches its projected size.
PYRAMID_SIGMAS = (0.5, 1.0, 2.0, 4.0)
SIGMA_PER_FOOTPRINT = 0.15
COLOR_TEMPERATURE = 0.15
COSINE_WEIGHT = 0.5
STATISTIC_COUNT = 13


@attrs.frozen(kw_only=True)
class EvidenceConfig:
    """How photo-consistency becomes confidence."""

    # "per_voxel" is an ablation that scores each voxel center independently. It localizes surfaces poorly.
    confidence: Literal["competing", "per_voxel"] = "competing"
    sweep_pixels: int = attrs.field(
        default=48 * 64, validator=[attrs.validators.ge(16), attrs.validators.le(512**2)]
    )
    sweep_depths: int = attrs.field(default=48, validator=[attrs.validators.ge(2), attrs.validators.le(512)])


@attrs.frozen(eq=False)
class VoxelEvidence(TensorRecord):
    """The evidence at each voxel. `statistics` is an input of the completion network, and is not stored."""

    confidence: Float[Tensor, "batch voxel"]
    provenance: Float[Tensor, "batch view voxel"]
    color: Float[Tensor, "batch 3 voxel"]
    statistics: Float[Tensor, "batch statistic voxel"]


@full_precision
@torch.no_grad()
def compute_voxel_evidence(
    views: Views, volume: Volume, projection: Projection, config: EvidenceConfig
) -> VoxelEvidence:
    """Fuse `views`, whose cameras are in grid coordinates. `projection` is of the voxel centers of `volume`."""
    sweep_views = resize_to_area(views, config.sweep_pixels)
    view_count = projection.visible.sum(1)
    colors = _sample_pyramid(views, projection)
    descriptors = sample_images(compute_descriptors(sweep_views.images), projection.place)
    descriptors *= sum_products(descriptors, descriptors, 2).rsqrt()[:, :, None]

    mean_descriptor = average_over_views(descriptors, projection.visible)
    color_distance = (colors - average_over_views(colors, projection.visible)[:, None]).abs().mean(2)
    view_scores = (
        COSINE_WEIGHT * sum_products(descriptors, mean_descriptor[:, None], 2) - color_distance / COLOR_TEMPERATURE
    )
    provenance = view_scores.masked_fill(~projection.visible, -1e4).softmax(1) * projection.visible
    # A voxel that no view sees gets the context's mean color.
    fallback_color = (view_count == 0)[:, None] * views.images.mean((3, 4)).mean(1)[..., None]
    color = sum_products(provenance[:, :, None], colors, 1) + fallback_color

    # For n unit vectors with mean m, the mean cosine over pairs is (n |m|^2 - 1) / (n - 1).
    cosine = (view_count * mean_descriptor.square().sum(1) - 1).clamp_min(0) / (view_count - 1).clamp_min(1)
    color_consistency = (
        -average_over_views(color_distance[:, :, None], projection.visible)[:, 0] / COLOR_TEMPERATURE
    ).exp()
    visible_fraction = view_count / views.cameras.count
    voxel_statistics = torch.stack([visible_fraction, cosine, color_consistency * (view_count > 1)], 1)
    if config.confidence == "competing":
        confidence, ray_statistics = _compute_ray_support(sweep_views, volume, projection, config.sweep_depths)
    else:
        confidence, ray_statistics = (
            voxel_statistics.prod(1),
            voxel_statistics.new_zeros(len(voxel_statistics), STATISTIC_COUNT - 3, voxel_statistics.shape[-1]),
        )
    return VoxelEvidence(
        (confidence * (view_count > 1)).clamp(0, 1),
        provenance,
        color,
        torch.cat([voxel_statistics, ray_statistics], 1),
    )


def _sample_pyramid(views: Views, projection: Projection) -> Float[Tensor, "batch view 3 voxel"]:
    pyramid = torch.stack([apply_gaussian_blur(views.images, sigma) for sigma in PYRAMID_SIGMAS], -1)
    footprint = views.cameras.intrinsics[..., :1, 0] / projection.depth.clamp_min(1)
    return sample_frustum_volumes(
        pyramid, projection, (SIGMA_PER_FOOTPRINT * footprint / PYRAMID_SIGMAS[0]).log2() + 0.5
    )


def _compute_ray_support(
    views: Views, volume: Volume, projection: Projection, plane_count: int
) -> tuple[Float[Tensor, "batch voxel"], Float[Tensor, "batch statistic voxel"]]:
    """Return the probability that a ray terminates in each voxel, averaged over views, and ray statistics."""
    near = projection.depth.amin(-1).clamp_min(MIN_SWEEP_DEPTH)
    # The sweep extends beyond the volume, so that the probability of distant surfaces falls outside it.
    far = torch.maximum(1.5 * projection.depth.amax(-1), 2 * near)
    cost = compute_cost_volume(views, compute_log_spaced_depths(near, far, plane_count))
    cdf = torch.stack(
        [compute_depth_probability(cost), compute_sgm_depth_probability(cost, views.images)], 2
    ).cumsum_(-1)

    def sample_cdf(depth: Float[Tensor, "batch view voxel"]) -> Float[Tensor, "batch view 2 voxel"]:
        fraction = (depth / near[..., None]).clamp_min(1).log() / (far / near).log()[..., None]
        return sample_frustum_volumes(cdf, projection, fraction * plane_count - 0.5)

    front, back = sample_cdf(projection.depth - 0.5), sample_cdf(projection.depth + 0.5)
    probability, occlusion = (back - front).clamp_min(0), (front + back) / 2
    support = average_over_views(probability, projection.visible)
    statistics = [
        support.sqrt(),
        probability.amax(1),
        average_over_views(occlusion, projection.visible),
        occlusion.masked_fill(~projection.visible[:, :, None], 1).amin(1),
        occlusion.amax(1),
    ]
    return support[:, 0], torch.cat(statistics, 1)
