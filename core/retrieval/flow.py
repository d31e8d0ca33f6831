"""Builds a record from a flow-matching step on latents shaped (batch, channel, frame, height, width)."""

from collections.abc import Mapping
from types import EllipsisType
from typing import Any, Literal

import attrs
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional

from core.errors import ContractError
from core.records import AttentionRecord, FlowRecord, Record
from core.retrieval.depth_scale import validate_depth_units
from core.retrieval.latents import LatentLayout

# The order along the frame axis: "prefix" is [context, target], and "suffix" is [target, context].
Layout = Literal["prefix", "suffix"]


def select_target_frames(
    output: Float[Tensor, "batch channel all_frames height width"], target_count: int, layout: Layout | None
) -> Float[Tensor, "batch channel frame height width"]:
    """Return the `target_count` target frames of a model's `output`, which may also contain context frames."""
    context_count = output.shape[2] - target_count
    if context_count < 0 or (context_count and layout not in ("prefix", "suffix")):
        raise ContractError(
            f"The output has {output.shape[2]} frames for {target_count} targets. If the rest are context, pass "
            "layout='prefix' for [context, target] or layout='suffix' for [target, context]."
        )
    return output.narrow(2, context_count if layout == "prefix" else 0, target_count)


def flow_record(
    velocity: Float[Tensor, "batch channel _all_frames height width"],
    *,
    clean: Float[Tensor, "batch channel frame height width"],
    noise: Float[Tensor, "batch channel frame height width"],
    sigma: Float[Tensor, "..."] | float,
    layout: Layout | None = None,
    weight: Float[Tensor, "..."] | float | None = None,
    mask: Bool[Tensor, "..."] | None = None,
    context: Float[Tensor, "batch channel _context_frame _height _width"] | EllipsisType | None = ...,
    context_mask: Bool[Tensor, "..."] | None = None,
    check_depth_units: bool = True,
    **fields: Any,
) -> Record:
    """Return the record of a flow-matching step, whose prediction is x_t - sigma * velocity in float32.

    `velocity` is the model's output for x_t = (1 - sigma) * `clean` + sigma * `noise`. If it also has context
    frames, `layout` gives their position. `sigma` is the noise level in [0, 1], not a timestep, and `weight` is the
    schedule's training weight. Each has one value, or one per sample. `mask` and `context_mask` are false on
    excluded pixels, and are (batch,), (batch, frame) or (batch, frame, height, width). `fields` go to the `Record`.

    A step has no context if `context` is None or has no frames, or if only the target `cameras` are given. Its
    record holds one masked context frame, so that every loss runs and every head gets a gradient, as DDP requires.

    `check_depth_units` runs `validate_depth_units` on a record with depth, context and cameras.
    """
    sigma = _expand_to_batch(sigma, "sigma", clean)
    # The range is checked only on the CPU, where that needs no device synchronization.
    if sigma.is_cpu and not ((sigma >= 0) & (sigma <= 1)).all():
        raise ContractError(f"sigma must be in [0, 1], got {sigma.tolist()}. Divide a timestep by 1000.")
    weight = None if weight is None else _expand_to_batch(weight, "weight", clean)
    velocity = select_target_frames(velocity, clean.shape[2], layout)
    if not velocity.shape == clean.shape == noise.shape:
        shapes = [tuple(latents.shape) for latents in (velocity, clean, noise)]
        raise ContractError(f"The target's velocity, clean and noise must have one shape, got {shapes}.")
    velocity, clean, noise = (latents.float().transpose(1, 2) for latents in (velocity, clean, noise))

    if isinstance(context, Tensor) and context.shape[2]:
        context = context.transpose(1, 2)
        context_mask = None if context_mask is None else _expand_mask(context_mask, context)
        fields |= {"context": context, "context_mask": context_mask}
    elif context is not ... or (fields.get("cameras") and not fields.get("context_cameras")):
        fields |= _build_masked_context(clean, fields)
    broadcast_sigma = sigma[:, None, None, None, None]
    record = Record(
        prediction=torch.lerp(clean, noise, broadcast_sigma) - broadcast_sigma * velocity,
        target=clean,
        mask=torch.ones_like(clean[:, :, 0], dtype=torch.bool) if mask is None else _expand_mask(mask, clean),
        flow=FlowRecord(sigma, velocity, noise - clean, weight),
        **fields,
    )
    has_depth = record.geometry is not None and record.geometry.depth is not None
    if check_depth_units and has_depth and record.context is not None and record.cameras and record.context_cameras:
        validate_depth_units(record)
    return record


def _expand_to_batch(values: Tensor | float, name: str, latents: Tensor) -> Float[Tensor, " batch"]:
    values = torch.as_tensor(values, device=latents.device).float().flatten()
    if len(values) not in (1, len(latents)):
        raise ContractError(f"{name} must have 1 or {len(latents)} values, got {len(values)} values.")
    return values.expand(len(latents))


def _expand_mask(mask: Tensor, frames: Float[Tensor, "batch frame channel height width"]) -> Tensor:
    """Broadcast a per-sample or per-frame `mask` to the pixels of `frames`. `Record` reports other shapes."""
    shape = frames[:, :, 0].shape
    padded_shape = (*mask.shape, 1, 1, 1, 1)[:4]
    if mask.ndim in (1, 2, 4) and all(size in (1, full) for size, full in zip(padded_shape, shape, strict=True)):
        return mask.to(frames.device).reshape(padded_shape).expand(shape)
    return mask


def _build_masked_context(
    target: Float[Tensor, "batch frame channel height width"], fields: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the changes to the record `fields` that replace their context with one masked frame."""
    batch_size, frame_count, _, height, width = target.shape
    cameras = fields.get("cameras")
    if cameras is None:
        poses = torch.eye(4, device=target.device).expand(batch_size, frame_count, 4, 4)
        cameras = LatentLayout(spatial=1).cameras(poses, height, width, horizontal_degrees=90)
    mask = torch.zeros_like(target[:, :1, 0], dtype=torch.bool)
    changes = {"cameras": cameras, "context_cameras": cameras.select([0])}
    changes |= {"context": torch.zeros_like(target[:, :1]), "context_mask": mask}
    if geometry := fields.get("geometry"):
        changes["geometry"] = attrs.evolve(geometry, context_depth=None, context_trusted=None, context_dynamic=None)
    if features := fields.get("features"):
        changes["features"] = attrs.evolve(features, context=torch.zeros_like(features.target[:, :1]))
    if attention := fields.get("attention"):
        # The padding slot keeps the weights non-empty.
        changes["attention"] = AttentionRecord(functional.pad(attention.weights, (0, 1)), mask.long() - 1)
    return changes
