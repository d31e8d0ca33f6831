"""Reprojection confidence: which target pixels the context shows, and whether the prediction matches them."""

from typing import Self

import attrs
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from core.kernels.dispatch import can_fuse
from core.precision import full_precision
from core.records import Record, TensorRecord
from core.retrieval.correspondence import ReprojectionConfig, build_correspondences
from core.retrieval.latents import split_into_blocks
from core.retrieval.warp import WarpGeometry, WarpResult, warp_best_context_reference
from core.retrieval.warp_kernel import warp_best_context_fused


@attrs.frozen(eq=False)
class Reprojection(TensorRecord):
    """`coverage` is the fraction of each cell that the context shows, and `confidence` the score of that fraction.

    Confidence is exp(-error / temperature), and 0 where coverage is 0. `level` is a `CorrespondenceModel`.
    """

    confidence: Float[Tensor, "batch view rows columns"]
    coverage: Float[Tensor, "batch view rows columns"]
    level: Int[Tensor, "batch view"]

    def pooled(self, patch: int) -> Self:
        """Pool `patch` x `patch` latents into tokens. Uncovered pixels lower only the coverage."""
        weighted_confidence, coverage = (
            split_into_blocks(values, patch).mean((-3, -1))
            for values in (self.confidence * self.coverage, self.coverage)
        )
        return attrs.evolve(self, confidence=weighted_confidence / coverage.clamp_min(1e-12), coverage=coverage)


@attrs.frozen(eq=False)
class RetrievalTarget(TensorRecord):
    """The `expected` values of the `covered` pixels: the warped context, or the target if not warpable."""

    expected: Float[Tensor, "batch view channel height width"]
    covered: Bool[Tensor, "batch view height width"]
    level: Int[Tensor, "batch view"]
    temperature: Float[Tensor, "batch 1 1 1"]


def warp_best_context(target: Tensor, context: Tensor, geometry: WarpGeometry) -> WarpResult:
    """Warp into each `target` pixel the visible `context` frame with the smallest squared error to it."""
    target, context = target.float(), context.float()
    return (warp_best_context_fused if can_fuse(target) else warp_best_context_reference)(target, context, geometry)


@full_precision
@torch.no_grad()
def find_retrievable_pixels(
    record: Record, config: ReprojectionConfig, pairs: Bool[Tensor, "#batch view source"] | None = None
) -> RetrievalTarget:
    """Return the target pixels of `record` that its context shows, using only the frame `pairs` if given.

    The true target selects the source frame. If the prediction did, copying a wrong frame would raise its score.
    """
    target = record.target.float()
    temperature = compute_temperature(target, config)
    if config.level == "reconstruction":
        return RetrievalTarget(
            target.clone(), record.mask, torch.zeros_like(record.mask[..., 0, 0], dtype=torch.long), temperature
        )
    geometry, level = build_correspondences(record, config, pairs)
    warp, is_warpable = (
        warp_best_context(target, record.require("context"), geometry),
        geometry.is_warpable[..., None, None],
    )
    covered = (
        record.mask & (warp.source >= 0) & (~is_warpable | (warp.mismatch <= config.max_mismatch * temperature))
    )
    return RetrievalTarget(warp.warped, covered, level, temperature)


@torch.no_grad()
def reprojection_confidence(record: Record, config: ReprojectionConfig | None = None) -> Reprojection:
    """Score the prediction of `record` against its warped context, without gradients. NaN pixels are uncovered."""
    retrieval_target = find_retrievable_pixels(record, config or ReprojectionConfig())
    error = retrieval_target.expected.sub_(record.prediction).square_().mean(2)
    covered = retrieval_target.covered & error.isfinite()
    return Reprojection(
        (-error / retrieval_target.temperature).exp().where(covered, 0), covered.float(), retrieval_target.level
    )


def compute_temperature(
    target: Float[Tensor, "batch view channel height width"], config: ReprojectionConfig
) -> Tensor:
    if config.temperature:
        return target.new_full((len(target), 1, 1, 1), config.temperature)
    # Every fourth row suffices to estimate the variance.
    sampled_rows = target[..., ::4, :]
    variance = (sampled_rows - sampled_rows.nanmean((1, 3, 4), keepdim=True)).square().nanmean((1, 2, 3, 4))
    return variance.nan_to_num(1).clamp_min(1e-4)[:, None, None, None]
