"""Selects, for each target frame, the strictest correspondence model that a record supports."""

from enum import IntEnum
from typing import Literal

import attrs
import torch
from attrs.validators import ge, gt, le, optional
from jaxtyping import Bool, Float, Int
from torch import Tensor

from core.errors import ContractError
from core.geometry.projection import compute_relative_projections
from core.records import Cameras, GeometryRecord, Record
from core.retrieval.covisibility import TYPICAL_DEPTH, compute_baselines, frustum_overlap, select_top_context
from core.retrieval.warp import NO_OCCLUSION_TEST, WarpGeometry


class CorrespondenceModel(IntEnum):
    """The geometric model that defines correct retrieval in a frame, from the weakest to the strictest."""

    RECONSTRUCTION = 0
    FRUSTUM = 1
    HOMOGRAPHY = 2
    DEPTH = 3


@attrs.frozen(kw_only=True)
class ReprojectionConfig:
    """The thresholds for matching target pixels with context pixels."""

    # The strictest `CorrespondenceModel` to try. A frame that does not support it falls back, at most to "frustum".
    level: Literal["reconstruction", "frustum", "homography", "depth"] = "depth"
    # Used where the record has no typical depth, in the units of the poses.
    typical_depth: float = attrs.field(default=TYPICAL_DEPTH, validator=gt(0))
    # A homography is used only between cameras whose baseline is below this fraction of the typical depth.
    max_parallax: float = attrs.field(default=0.05, validator=ge(0))
    # The maximum relative difference between two depths of one surface.
    occlusion_tolerance: float = attrs.field(default=0.05, validator=gt(0))
    # A frame with valid depth on a smaller fraction of its pixels is treated as having no depth.
    min_depth_share: float = attrs.field(default=0.3, validator=[gt(0), le(1)])
    # If set, each target uses only this many context frames, those with the largest overlap.
    top_frames: int | None = attrs.field(default=None, validator=optional(ge(1)))
    # The squared error that gives confidence 1/e. The default is each sample's target variance.
    temperature: float | None = attrs.field(default=None, validator=optional(gt(0)))
    # A correspondence is rejected if its squared error to the true target exceeds this multiple of the temperature.
    max_mismatch: float = attrs.field(default=1.0, validator=gt(0))


def get_record_cameras(record: Record) -> tuple[Cameras, Cameras]:
    """Return the target and context cameras of `record`, resized to its tensors."""
    context_size = record.require("context").shape[-2:]
    if min(context_size) < 2:
        raise ContractError(f"Context frames must have at least 2x2 pixels, got {tuple(context_size)}.")
    cameras, context_cameras = record.require("cameras"), record.require("context_cameras")
    return cameras.resized(*record.target.shape[-2:]), context_cameras.resized(*context_size)


def get_typical_depth(record: Record, config: ReprojectionConfig) -> Float[Tensor, " batch"]:
    """Return the typical depth of `record`, else the geometric mean of its context depth, else that of `config`."""
    geometry = record.geometry or GeometryRecord()
    if geometry.typical_depth is not None:
        return geometry.typical_depth.float()
    default_depth = record.target.new_full((len(record.target),), config.typical_depth, dtype=torch.float32)
    if geometry.context_depth is None:
        return default_depth
    depth, _ = _get_valid_depth(geometry.context_depth, geometry.context_trusted, config)
    valid_count = (depth > 0).sum((1, 2, 3))
    return torch.where(
        valid_count > 0, (depth.where(depth > 0, 1).log().sum((1, 2, 3)) / valid_count).exp(), default_depth
    )


def get_valid_context_mask(record: Record) -> Bool[Tensor, "batch source height width"]:
    """Return the mask of the context pixels of `record` that are neither dropped nor dynamic."""
    valid_mask = torch.ones_like(record.require("context")[:, :, 0], dtype=torch.bool)
    if record.context_mask is not None:
        valid_mask = valid_mask & record.context_mask
    dynamic_mask = record.geometry.context_dynamic if record.geometry else None
    return valid_mask if dynamic_mask is None else valid_mask & ~dynamic_mask


def build_correspondences(
    record: Record, config: ReprojectionConfig, pairs: Bool[Tensor, "#batch view source"] | None = None
) -> tuple[WarpGeometry, Int[Tensor, "batch view"]]:
    """Return the warp geometry of `record`, and the `CorrespondenceModel` of each target frame.

    `pairs` restricts the (target, context) frame pairs. A frame without depth is assumed to show
    a fronto-parallel plane at the typical depth, which makes its warp a homography.
    """
    (cameras, context_cameras), labels = get_record_cameras(record), record.geometry or GeometryRecord()
    typical_depth, valid_mask, max_level = (
        get_typical_depth(record, config),
        get_valid_context_mask(record),
        CorrespondenceModel[config.level.upper()],
    )
    has_valid_pixels = valid_mask.flatten(2).any(2)[:, None].expand(-1, cameras.count, -1)
    pairs = has_valid_pixels if pairs is None else pairs & has_valid_pixels
    if config.top_frames:
        pairs = select_top_context(
            frustum_overlap(cameras, context_cameras, typical_depth) * pairs, config.top_frames
        )

    plane_depth = typical_depth[:, None, None, None].expand(record.mask.shape)
    depth, has_depth = plane_depth, torch.zeros_like(pairs[..., 0])
    context_depth = torch.full_like(valid_mask, NO_OCCLUSION_TEST, dtype=torch.float32)
    if max_level is CorrespondenceModel.DEPTH and labels.depth is not None:
        depth, has_depth = _get_valid_depth(labels.depth, labels.trusted, config)
        depth = depth.where(has_depth[..., None, None], plane_depth)
        if labels.context_depth is not None:
            measured_depth, has_context_depth = _get_valid_depth(
                labels.context_depth, labels.context_trusted, config
            )
            # A pixel with missing context depth fails the occlusion test, but stays valid for frames that skip it.
            measured_depth = measured_depth.where(measured_depth > 0, torch.finfo(torch.float32).max)
            context_depth = measured_depth.where(has_context_depth[..., None, None], context_depth)
    if labels.dynamic is not None:
        depth = depth * ~labels.dynamic

    small_baseline_pairs = pairs & (
        compute_baselines(cameras, context_cameras) <= config.max_parallax * typical_depth[:, None, None]
    )
    uses_homography = small_baseline_pairs.any(-1) & ~has_depth & (max_level >= CorrespondenceModel.HOMOGRAPHY)
    level = torch.where(
        has_depth, int(CorrespondenceModel.DEPTH), uses_homography + int(CorrespondenceModel.FRUSTUM)
    )
    geometry = WarpGeometry(
        projections=compute_relative_projections(cameras, context_cameras).float(),
        pairs=torch.where(uses_homography[..., None], small_baseline_pairs, pairs),
        depth=depth,
        context_depth=context_depth * valid_mask,
        tolerance=torch.where(has_depth, config.occlusion_tolerance, torch.inf),
        is_warpable=has_depth | uses_homography,
    )
    return geometry, level


def _get_valid_depth(
    depth: Float[Tensor, "batch view height width"],
    trusted: Bool[Tensor, "batch view"] | None,
    config: ReprojectionConfig,
) -> tuple[Float[Tensor, "batch view height width"], Bool[Tensor, "batch view"]]:
    """Return `depth` with 0 where it is invalid or untrusted, and the frames that meet `min_depth_share`."""
    depth = depth.float().nan_to_num(0, 0, 0).clamp_min(0)
    if trusted is not None:
        depth = depth * trusted[..., None, None]
    return depth, depth.sign().mean((2, 3)) >= config.min_depth_share
