"""The scale of depth relative to the poses, estimated from the photometric error of warped frames."""

import math

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from core.errors import ContractError, UserError
from core.precision import full_precision
from core.records import Cameras, GeometryRecord, Record
from core.retrieval.correspondence import CorrespondenceModel, ReprojectionConfig, build_correspondences
from core.retrieval.reprojection import compute_temperature, warp_best_context
from core.retrieval.warp import WarpGeometry

# The (candidate count, maximum factor in either direction) of each round of the search in `fit_depth_scale`.
SCALE_SEARCH_ROUNDS = ((65, 300.0), (17, 1.2))

# The ratios between metric length units that `validate_depth_units` tests.
UNIT_FACTORS = (1e-3, 1e-2, 1e-1, 1e1, 1e2, 1e3)
MAX_SAMPLES_PER_FRAME = 256
# A factor is tested only if it keeps this many samples in view, and this fraction of those that a rotation keeps.
MIN_SAMPLE_COUNT, MIN_SAMPLE_FRACTION = 64, 0.1
# Depth is refused if its error exceeds `MIN_ERROR_RATIO` * (a factor's error + `ERROR_FLOOR`), in target variances.
MIN_ERROR_RATIO, ERROR_FLOOR = 3.0, 0.01


@full_precision
@torch.no_grad()
def validate_depth_units(record: Record) -> None:
    """Raise `ContractError` if the depth of `record` warps its context far better after scaling by a power of ten.

    The factor must also beat infinite depth, since textureless regions and small baselines fit any scale. The check
    runs on a subsample of the target pixels, and synchronizes with the device once.
    """
    errors, visible = _compute_errors_by_scale(record, (1.0, math.inf, *UNIT_FACTORS))
    # Each factor is compared with both controls on the same pixels.
    region = (visible[:, 2:] & visible[:, 1:2]).float()
    sample_counts = region.sum(-1)
    factor_errors = (errors[:, 2:] * region).sum(-1) / sample_counts.clamp_min(1)
    control_errors = (errors[:, :2] @ region.mT).amin(1) / sample_counts.clamp_min(1)
    is_testable = sample_counts >= (MIN_SAMPLE_FRACTION * visible[:, 1:2].sum(-1)).clamp_min(MIN_SAMPLE_COUNT)
    ratios = (is_testable * control_errors / (factor_errors + ERROR_FLOOR)).cpu()
    if ratios.max() > MIN_ERROR_RATIO:
        sample, factor_index = divmod(int(ratios.argmax()), len(UNIT_FACTORS))
        raise ContractError(
            f"geometry.depth is not in the units of the poses: in sample {sample}, multiplying it by "
            f"{UNIT_FACTORS[factor_index]:g} lowers the reprojection error {ratios.max():.0f}-fold or more. "
            "Convert both depths and the poses to meters, or scale monocular depth by core.fit_depth_scale."
        )


def _compute_errors_by_scale(
    record: Record, factors: tuple[float, ...]
) -> tuple[Float[Tensor, "batch factor sample"], Bool[Tensor, "batch factor sample"]]:
    """Return the warp error in [0, 1] and the visibility of subsampled pixels, with depth times each factor."""
    config = ReprojectionConfig()
    geometry, level = build_correspondences(record, config)
    stride = math.ceil(math.sqrt(record.mask[0, 0].numel() / MAX_SAMPLES_PER_FRAME))
    depth = geometry.depth * (record.mask & (level == CorrespondenceModel.DEPTH)[..., None, None])
    target = record.target[..., ::stride, ::stride].float()
    # The center u of a subsampled pixel is at stride * u + (1 - stride) / 2 in the full frame.
    x_axis, y_axis, z_axis, translation = geometry.projections.unbind(-1)
    axes = (stride * x_axis, stride * y_axis, z_axis + (1 - stride) / 2 * (x_axis + y_axis))
    # Multiplying depth by a factor is equivalent to dividing the translation by it.
    projections = torch.cat([torch.stack([*axes, translation / factor], -1) for factor in factors], 1)

    def repeat_views(values: Tensor) -> Tensor:
        return torch.cat([values] * len(factors), 1)

    scaled_geometry = WarpGeometry(
        projections=projections,
        pairs=repeat_views(geometry.pairs),
        depth=repeat_views(depth[..., ::stride, ::stride]),
        context_depth=geometry.context_depth,
        tolerance=repeat_views(torch.full_like(geometry.tolerance, torch.inf)),
        is_warpable=repeat_views(torch.zeros_like(geometry.is_warpable)),
    )
    warp = warp_best_context(repeat_views(target), record.require("context"), scaled_geometry)
    errors = (warp.mismatch / compute_temperature(target, config)).clamp(max=1)
    return errors.reshape(len(target), len(factors), -1), (warp.source >= 0).reshape(len(target), len(factors), -1)


@torch.no_grad()
def fit_depth_scale(
    frames: Float[Tensor, "batch channel frame height width"],
    depth: Float[Tensor, "batch frame height width"],
    cameras: Cameras,
) -> Float[Tensor, " batch"]:
    """Return, for each clip, the factor that converts the planar `depth` to the units of `cameras`.

    It minimizes the photometric error between consecutive `frames`, which must overlap and have a nonzero baseline.
    """
    baselines = cameras.position.diff(dim=1).norm(dim=-1).float()
    if not (baselines.sum(1) > 0).all():
        raise UserError("A depth scale cannot be fitted unless the camera moves.")
    frames, count = frames.transpose(1, 2).float(), cameras.count
    full_mask = torch.ones_like(depth, dtype=torch.bool)
    record = Record(frames, frames, full_mask, cameras, frames, cameras, geometry=GeometryRecord(depth=depth))
    config, adjacent_pairs = (
        ReprojectionConfig(min_depth_share=1e-6),
        torch.ones(count - 1, device=depth.device).diag(1).bool(),
    )
    geometry, level = build_correspondences(record, config, adjacent_pairs[None])
    geometry = geometry._replace(depth=geometry.depth * (level == CorrespondenceModel.DEPTH)[..., None, None])
    max_mismatch = compute_temperature(frames, config)

    def compute_cost(scale: Float[Tensor, " batch"]) -> Float[Tensor, " batch"]:
        warp = warp_best_context(
            frames, frames, geometry._replace(depth=geometry.depth * scale[:, None, None, None])
        )
        visible = warp.source >= 0
        # A prior of 2% of the pixels at maximum cost penalizes scales under which almost nothing is visible.
        prior_count = 0.02 * visible[0].numel()
        return (((warp.mismatch / max_mismatch).clamp(max=1).sqrt() * visible).sum((1, 2, 3)) + prior_count) / (
            visible.sum((1, 2, 3)) + prior_count
        )

    scale = (
        10 * baselines.mean(1) / geometry.depth.where(geometry.depth > 0, torch.nan).flatten(1).nanmedian(1).values
    )
    if not scale.isfinite().all():
        raise UserError("A depth scale cannot be fitted to a clip that has no depth.")
    for candidate_count, max_factor in SCALE_SEARCH_ROUNDS:
        factors = max_factor ** torch.linspace(-1, 1, candidate_count, device=depth.device)
        scale = scale * factors[torch.stack([compute_cost(scale * factor) for factor in factors]).argmin(0)]
    return scale
