"""From a capture on disk to a state on disk."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import attrs
from jaxtyping import Bool
from torch import Tensor

from core.captures import (
    Capture,
    ExcludedFrame,
    Frame,
    FrameImage,
    find_frames,
    load_frame_images,
    select_context_frames,
    stack_views,
)
from core.captures.loading import DEFAULT_MAX_PIXELS
from core.data_validation import FrameValidation, require_volume_coverage, validate_frames
from core.errors import UserError
from core.inference.depth import estimate_depth_maps
from core.inference.fusion.pipeline import fuse_depth_maps
from core.inference.refinement.config import RefinementConfig
from core.io import write_tensor_output
from core.models import SceneModel
from core.records import MAX_CONTEXT_VIEWS, SceneState, Views
from core.registry import Registry, open_capture
from core.runs import load_scene_model
from core.states.points import PointSetState
from core.storage import save_state

logger = logging.getLogger(__name__)

# A state whose best site has less confidence than this rests on the learned prior alone.
MIN_PEAK_CONFIDENCE = 0.15
# The limits of `max_pixels`, and of the pixels of all frames together. Encoding needs about 100 bytes for each.
PIXEL_RANGE, MAX_TOTAL_PIXELS = (32 * 32, 2048 * 2048), 2**30
MAX_FUSED_FRAMES = 8192


@attrs.frozen
class Encoding:
    """A state, the frames that it was built from in the order of its provenance, and those that were left out."""

    state: SceneState
    frames: Sequence[Frame]
    excluded: Sequence[ExcludedFrame] = ()


def encode(
    run: str | Path,
    capture: str | Path,
    out: str | Path | None = None,
    *,
    views: Sequence[int | str] | None = None,
    metric: bool = False,
    pose_convention: str | None = None,
    max_pixels: int = DEFAULT_MAX_PIXELS,
    refine: bool | RefinementConfig = False,
    device: str = "auto",
    registry: Registry | None = None,
) -> Encoding:
    """Encode the capture at `capture` with the run `run`, which may be "pretrained", and save the state to `out`.

    An architecture that estimates depth fuses every frame. One with a fixed grid takes up to 8. `views` chooses
    frames by number or name instead. `metric` declares poses in meters, and `pose_convention` says how they are
    stored. Each image is reduced to at most `max_pixels`. `refine` optimizes Gaussians against the same frames.
    """
    registry = registry or Registry()
    with write_tensor_output(out, "state") if out else nullcontext() as staged_path:
        model = load_scene_model(run, device=device, registry=registry)
        opened = open_capture(capture, pose_convention=pose_convention, registry=registry)
        if refine and not model.architecture.estimates_depth:
            raise UserError(
                f"--refine needs per-view depth, which '{model.architecture.name}' lacks. Use `pretrained`."
            )
        frames = opened.training_frames if views is None else find_frames(opened, views)
        validation = _load_valid_frames(model, opened, frames, views is not None, max_pixels, metric)
        images = list(validation.images)
        if not model.architecture.estimates_depth and views is None:
            selected = select_context_frames(validation.frames)
            images = [image for image in images if image.frame in selected]
        frames, (context, valid_mask) = [image.frame for image in images], _stack_images(images, model)
        validation = attrs.evolve(validation, images=())
        del images

        is_joint = views is not None and len(frames) <= MAX_CONTEXT_VIEWS and not refine and bool(valid_mask.all())
        if model.architecture.estimates_depth and not is_joint:
            state = _encode_every_view(model, context, valid_mask, refine)
        else:
            state = model.encode(context, metric=metric or opened.metric)
            if metric and state.bounds is not None:
                require_volume_coverage(validation, state.volume)
        if isinstance(state, PointSetState):
            state = attrs.evolve(state, has_calibrated_uncertainty=model.has_calibrated_uncertainty)
        if state.evidence and state.evidence.confidence.max() < MIN_PEAK_CONFIDENCE:
            logger.warning("No two views agree on any surface, so all depth is a guess of the learned prior.")
        if staged_path:
            save_state(
                state,
                staged_path,
                frames=[frame.name for frame in frames],
                left_out={frame.name: frame.cause for frame in validation.excluded},
                pose_convention=pose_convention,
                placement=model.config.placement,
            )
    return Encoding(state, frames, validation.excluded)


def _load_valid_frames(
    model: SceneModel, capture: Capture, frames: Sequence[Frame], is_chosen: bool, max_pixels: int, metric: bool
) -> FrameValidation:
    if not PIXEL_RANGE[0] <= max_pixels <= PIXEL_RANGE[1]:
        raise UserError(f"`max_pixels` must be in [{PIXEL_RANGE[0]:,}, {PIXEL_RANGE[1]:,}], got {max_pixels:,}.")
    if is_chosen and len(frames) > MAX_CONTEXT_VIEWS and not model.architecture.estimates_depth:
        raise UserError(f"'{model.architecture.name}' takes 1 to {MAX_CONTEXT_VIEWS} views, got {len(frames)}.")
    total_pixels = sum(min(max_pixels, frame.lens.height * frame.lens.width) for frame in frames)
    if total_pixels > MAX_TOTAL_PIXELS or len(frames) > MAX_FUSED_FRAMES:
        raise UserError(
            f"One state takes at most {MAX_TOTAL_PIXELS:,} pixels and {MAX_FUSED_FRAMES:,} frames, "
            f"got {total_pixels:,} in {len(frames):,}. Lower --max-pixels, or choose frames with --views."
        )
    return validate_frames(capture, load_frame_images(frames, max_pixels), metric=metric)


def _stack_images(
    images: Sequence[FrameImage], model: SceneModel
) -> tuple[Views, Bool[Tensor, "1 view height width"]]:
    """Stack `images` in the orientation of the first, at a resolution that reduces none of them."""
    height, width = images[0].size
    scale = max(max(image.size) / max(height, width) for image in images)
    return stack_views(
        images, (round(scale * height), round(scale * width)), crop=not model.architecture.estimates_depth
    )


def _encode_every_view(
    model: SceneModel,
    context: Views,
    valid_mask: Bool[Tensor, "1 view height width"],
    refine: bool | RefinementConfig,
) -> SceneState:
    context, valid_mask = context.to(model.device), valid_mask.to(model.device)
    state = fuse_depth_maps(context, estimate_depth_maps(model.architecture, context, valid_mask), valid_mask)
    if not refine:
        return state
    from core.inference.refinement.pipeline import refine_state

    return refine_state(state, context, valid_mask, None if refine is True else refine)
