"""Diagnostics that change one input and measure what else changes."""

from collections import defaultdict
from statistics import fmean

import attrs
import torch
from jaxtyping import Bool
from torch import Tensor

from core.auditing.context import AuditContext, RenderedView, RunContext, Sample, encode_window
from core.auditing.results import (
    DiagnosticResult,
    Verdict,
    compute_max_magnitude,
    evaluate_invariant,
    grade_measurement,
    require_evidence,
)
from core.geometry.rays import cast_rays
from core.records import TOLERANCE, Rendering, SceneState, Views, Volume
from core.rendering.renderer import render

# A view's mean provenance where its deletion changes the image, over its mean provenance everywhere.
MIN_CONCENTRATION = 1.05
GEOMETRY_MEASUREMENTS = ("depth", "opacity", "normal")


def diagnose_view_deletion(context: RunContext) -> DiagnosticResult:
    """Removing a context view changes the evidence color only where that view has provenance."""
    view_count = min(state.require_context_cameras().count for state in context.states)
    if view_count < 2:
        return DiagnosticResult(Verdict.NOT_APPLICABLE, "there is only one context view")
    pairs = [
        (window.without_dropped_context().context, sample)
        for window, sample in zip(context.windows, context.samples, strict=True)
    ]
    results = [[_delete_view(context, *pair, view_index) for pair in pairs] for view_index in range(view_count)]
    metrics = {name: [fmean(row[name] for row in rows) for rows in results] for name in results[0][0]}
    summary = f"a removal changes color by {min(metrics['color_change']):.3f} to {max(metrics['color_change']):.3f}"
    if "concentration" not in metrics:
        return DiagnosticResult(Verdict.MEASURED, summary, metrics)
    if (leak := max(row.get("leak", 0) for rows in results for row in rows)) > TOLERANCE:
        return DiagnosticResult(
            Verdict.BROKEN, f"base color changed by {leak:.2g} where the view had no provenance", metrics
        )
    concentration = fmean(metrics["concentration"])
    summary += f", where the view's provenance is {concentration:.2f} times its mean"
    return DiagnosticResult(grade_measurement(concentration > MIN_CONCENTRATION), summary, metrics)


def _delete_view(context: RunContext, views: Views, sample: Sample, view_index: int) -> dict[str, float]:
    """Encode `views` without one of them, in the sample's volume, and measure the change at the targets."""
    remaining = views.select([index for index in range(views.cameras.count) if index != view_index])
    state: SceneState = context.model.architecture(remaining, sample.state.volume)
    before, after = sample.rendering, render(state, sample.cameras)
    change = (after.require("rgb") - before.require("rgb")).abs().mean(2)
    depth_change = (after.require("depth") - before.require("depth")).abs().mean() / before.require("depth").mean()
    metrics = {"color_change": float(change.mean()), "relative_depth_change": float(depth_change)}
    if state.evidence is None:
        return metrics
    provenance = render(sample.state, sample.cameras, ["provenance"]).require("provenance")[:, :, view_index]
    concentration = (change * provenance).mean() / (change.mean() * provenance.mean())
    metrics |= {"provenance": float(provenance.mean()), "concentration": float(concentration.nan_to_num(1))}
    if state.has_fixed_sites:
        evidence = require_evidence(sample.state)
        unrelated_mask = (evidence.get_view_provenance([view_index])[:, 0] == 0) & (
            evidence.provenance.sum(1) > 0.5
        )
        leak = (state.evidence.base_color - evidence.base_color).abs().amax(1)[unrelated_mask]
        metrics["leak"] = compute_max_magnitude([leak])
    return metrics


def diagnose_intervention_specificity(context: AuditContext) -> DiagnosticResult:
    """Images come from the state alone. A color edit moves no geometry, and a density edit only its own rays."""
    errors: dict[str, list[Tensor]] = defaultdict(list)
    views: list[RenderedView] = [context.input_views[0]]
    if isinstance(context, RunContext):
        views = list(context.samples)
        errors["the prediction differs from the state's rendering by"] = [
            context.model(window).prediction - view.rendering.require("rgb")
            for window, view in zip(context.windows, views, strict=True)
        ]
    color_effects, density_effects = [], []
    for view in views:
        state, before = view.state, view.rendering
        recolored = render(
            attrs.evolve(state, color=1 - state.color), view.cameras, ("rgb", *GEOMETRY_MEASUREMENTS)
        )
        color_effects += _compute_changes(before, recolored, "rgb")
        errors["a color edit moved geometry by"] += _compute_changes(before, recolored, *GEOMETRY_MEASUREMENTS)

        if edit := _increase_central_density(view):
            edited, ray_mask = edit
            changes = _compute_changes(before, render(edited, view.cameras), "rgb", "depth")
            density_effects += [change[ray_mask] for change in changes]
            errors["a density edit moved other rays by"] += [change[~ray_mask] for change in changes]

    result = evaluate_invariant(errors, TOLERANCE)
    if result.verdict is Verdict.BROKEN:
        return result
    if not all(compute_max_magnitude(effects) for effects in (color_effects, density_effects) if effects):
        return DiagnosticResult(Verdict.NOT_RUN, "no view sees the edits", result.figures)
    if not density_effects:
        return attrs.evolve(result, summary=f"{result.summary}; the representation has no density edit to test")
    return result


def _compute_changes(before: Rendering, after: Rendering, *names: str) -> list[Tensor]:
    """Return the per-pixel change of each measurement. That of depth is relative, so it has no unit."""
    changes = {name: (after.require(name) - before.require(name)).abs() for name in names}
    if "depth" in changes:
        changes["depth"] = changes["depth"] / before.require("depth").max().clamp_min(1e-30)
    return [change.amax(2) if change.ndim == 5 else change for change in changes.values()]


def _increase_central_density(
    view: RenderedView,
) -> tuple[SceneState, Bool[Tensor, "batch view height width"]] | None:
    """Increase the density at the central pixel's surface, and mark the rays that the edit may affect."""
    state, volume, cameras = view.state, view.state.volume, view.cameras
    point = volume.to_grid(view.rendering.require("point")[:, :1, :, cameras.height // 2, cameras.width // 2])
    if (edit := state.increase_density_near(point[0, 0])) is None:
        return None
    edited, half_width = edit
    # A splat's low-pass filter extends it by up to one pixel, and its depth uncertainty stretches it along its ray.
    grid_cameras = volume.localize(cameras)
    margin = grid_cameras.intrinsics[..., 0, 0].reciprocal()
    if (uncertainty := getattr(state, "uncertainty", None)) is not None:
        margin = margin + compute_max_magnitude([uncertainty[edited.density_logits != state.density_logits]])
    half_width = half_width + (margin * (grid_cameras.position - point).norm(dim=-1)).max()
    box = Volume(
        volume.rotation, volume.to_world(point - half_width)[:, 0], volume.voxel_size * half_width, (2, 2, 2)
    )
    ray_mask = cast_rays(box.localize(cameras), box.shape).segments.length > 0
    return edited, ray_mask.unflatten(1, (cameras.count, cameras.height, cameras.width))


def diagnose_target_bypass(context: RunContext) -> DiagnosticResult:
    """Changing the targets' images, depth and cameras at their source leaves the state identical."""
    changes, is_unaltered = [], False
    for index, window, state in zip(context.window_indices, context.windows, context.states, strict=True):
        altered = context.dataset.window_with_altered_targets(context.split, index)
        if altered is None:
            reason = f"the '{context.dataset.name}' data cannot alter its targets at their source"
            return DiagnosticResult(Verdict.NOT_RUN, reason)
        altered = altered.to(context.model.device)
        before, after = window.target.views, altered.target.views
        is_unaltered |= torch.equal(before.images, after.images)
        is_unaltered |= torch.equal(before.cameras.camera_to_world, after.cameras.camera_to_world)
        tensors = dict(encode_window(context.model, altered).named_tensors())
        changes += [tensors[name] - values for name, values in state.named_tensors()]
    result = evaluate_invariant({"change in the state": changes})
    if result.verdict is Verdict.HOLDS and is_unaltered:
        return DiagnosticResult(
            Verdict.NOT_RUN, "the altered targets equal the originals, as if from a stale cache"
        )
    return result
