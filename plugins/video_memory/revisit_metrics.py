"""Scores the revisit tail of a window: the generated frames, and the model's estimate of its error."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from core.extension import Metrics
from core.randomness import fork_seeded_rng
from core.records import Cameras, Views, Window
from core.retrieval import find_revisits, frustum_overlap, reprojection_confidence, split_into_blocks
from core.scoring import compute_image_metrics
from plugins.video_memory.codecs import Frames
from plugins.video_memory.denoiser import PATCH
from plugins.video_memory.flow_model import FlowModel
from plugins.video_memory.sampling import generate_chunk

MODEL_ROW, NO_CONTEXT_ROW, ANCHOR_COPY_ROW = "model", "model, no context", "copy the anchor"
# A return is offset unless a context frame is within this distance (meters) and angle (degrees).
EXACT_RETURN_DISTANCE, EXACT_RETURN_DEGREES = 0.02, 1.0


class RevisitTail(NamedTuple):
    """The last frames of a chunk, and their prediction by the model and by each baseline."""

    truth: Frames
    predictions: dict[str, Frames]
    offset: bool


class TokenErrors(NamedTuple):
    """Per-token results of one denoising step at a fixed sigma. `confidence` is NaN on uncovered tokens."""

    error: Float[Tensor, "frame row column"]
    log_error: Float[Tensor, "frame row column"]
    confidence: Float[Tensor, "frame row column"]


def compare_frames(predicted: Frames, truth: Frames, *, lpips: bool = False) -> Metrics:
    """Return the mean per-frame MSE, PSNR and SSIM between `predicted` and `truth`, which are RGB in [0, 1]."""
    predicted, truth = predicted[0], truth[0]
    full_mask = torch.ones_like(truth[:, 0], dtype=torch.bool)
    return {"mse": (predicted - truth).square().mean().item()} | compute_image_metrics(
        predicted, truth, full_mask, lpips=lpips
    )


def copy_anchors(context: Views, cameras: Cameras, typical_depth: float) -> Frames:
    """Return, for each of `cameras`, the `context` frame with the largest frustum overlap."""
    return context.images[:, frustum_overlap(cameras, context.cameras, typical_depth)[0].argmax(1)]


def generate_revisit_tail(
    model: FlowModel, window: Window, noise_index: int, *, controls: bool = True
) -> RevisitTail:
    """Generate the chunk of `window` from its true context. `noise_index` seeds the noise of every row."""
    chunk = window.target.views
    frames = list(range(chunk.cameras.count)[-model.config.tail :])
    tail, predictions = chunk.select(frames), {}
    for row in (MODEL_ROW, NO_CONTEXT_ROW) if controls else (MODEL_ROW,):
        with fork_seeded_rng(0, noise_index, "revisit"):
            predictions[row] = generate_chunk(model, window.context, chunk.cameras, use_context=row == MODEL_ROW)[
                :, frames
            ]
    if controls:
        predictions[ANCHOR_COPY_ROW] = copy_anchors(window.context, tail.cameras, model.config.typical_depth)
    exact_returns = find_revisits(
        tail.cameras, window.context.cameras, distance=EXACT_RETURN_DISTANCE, degrees=EXACT_RETURN_DEGREES
    )
    return RevisitTail(tail.images, predictions, offset=not exact_returns.any())


def score_tail(tail: RevisitTail, *, lpips: bool = False) -> dict[str, Metrics]:
    """Return the metrics of each prediction. An offset return is also reported in separate rows."""
    rows = {row: compare_frames(frames, tail.truth, lpips=lpips) for row, frames in tail.predictions.items()}
    return rows | {f"{row}: offset returns": metrics for row, metrics in rows.items() if tail.offset}


@torch.no_grad()
def compute_token_errors(model: FlowModel, window: Window, noise_index: int) -> TokenErrors:
    """Denoise the true chunk of `window` in one step from the model's `probe_sigma`."""
    sigma = torch.tensor([model.config.probe_sigma], device=model.device)
    with fork_seeded_rng(0, noise_index, "probe"):
        record = model.denoise(window.to(model.device), sigma, {"context", "model_log_error"})
    reprojection = reprojection_confidence(record).pooled(PATCH)
    error, log_error = (
        split_into_blocks(values, PATCH).mean((-3, -1))
        for values in (record.squared_error()[0], record.require("model_log_error"))
    )
    return TokenErrors(
        *(
            values[0].cpu()
            for values in (error, log_error, reprojection.confidence.where(reprojection.coverage > 0, torch.nan))
        )
    )
