"""Measures what the learned completion adds to the evidence, and what it overrides."""

from collections import defaultdict

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from core.auditing.context import AuditContext, Sample
from core.auditing.results import DiagnosticResult, Verdict, grade_measurement, require_evidence
from core.geometry.labels import get_valid_depth
from core.records import Rendering, SceneState
from core.records.rendering import Support
from core.rendering.renderer import render
from core.rendering.support import compute_point_support
from core.scoring.metrics import compute_depth_metrics, compute_psnr

HIGH_CONFIDENCE = 0.5
# A residual is saturated above this fraction of its bound. A site is displaced above this fraction of its distance.
SATURATION_THRESHOLD, DISPLACEMENT_THRESHOLD = 0.95, 0.1
MAX_CLEARED_FRACTION, MAX_DISPLACED_FRACTION, MAX_SATURATED_FRACTION = 0.25, 0.01, 0.1


def render_evidence(sample: Sample) -> Rendering:
    """Render the sample's RGB and depth from the evidence alone."""
    return render(sample.state.without_completion(), sample.cameras)


def _compute_observed_mask(sample: Sample) -> Bool[Tensor, "batch view height width"]:
    support = sample.rendering.support
    if support is None:
        points, depth = (
            sample.rendering.require("point").movedim(2, -1).flatten(1, 3),
            sample.rendering.require("depth"),
        )
        support = compute_point_support(sample.state, points, torch.zeros_like(depth).flatten(1)).view_as(depth)
    return support != Support.UNOBSERVED


def diagnose_completion_gain(context: AuditContext) -> DiagnosticResult:
    """Completion lowers the error on held-out views, both where the context observed them and where it did not."""
    samples = context.samples
    renderings = {"completed": [sample.rendering for sample in samples]}
    if samples[0].state.evidence:
        renderings = {"evidence": [render_evidence(sample) for sample in samples]} | renderings
    observed_mask = torch.cat([_compute_observed_mask(sample).flatten() for sample in samples])
    valid_mask = torch.cat([sample.target.valid_mask.flatten() for sample in samples])
    true_rgb = torch.cat([sample.target.views.images.movedim(2, -1).flatten(0, 3) for sample in samples])
    true_depth, depth_mask = (
        torch.cat([part.flatten() for part in parts])
        for parts in zip(*(get_valid_depth(sample.target) for sample in samples), strict=True)
    )

    table: dict[str, dict[str, dict[str, float]]] = defaultdict(dict)
    for variant, variant_renderings in renderings.items():
        rgb = torch.cat([rendering.require("rgb").movedim(2, -1).flatten(0, 3) for rendering in variant_renderings])
        depth = torch.cat([rendering.require("depth").flatten() for rendering in variant_renderings])
        for region, mask in {"seen": observed_mask & valid_mask, "unseen": ~observed_mask & valid_mask}.items():
            if mask.any():
                psnr = float(compute_psnr((rgb - true_rgb)[mask].square().mean()))
                depth_metrics = compute_depth_metrics(depth[mask & depth_mask], true_depth[mask & depth_mask])
                table[region][variant] = {"psnr": psnr, **depth_metrics}

    metric, sign = ("abs_rel", -1) if all("abs_rel" in row["completed"] for row in table.values()) else ("psnr", 1)
    summary = ", ".join(
        f"{' to '.join(f'{metrics[metric]:.3f}' for metrics in row.values())} where "
        + ("observed" if region == "seen" else "unobserved")
        for region, row in table.items()
    )
    verdict = Verdict.MEASURED
    if "evidence" in renderings:
        gains = (sign * (row["completed"][metric] - row["evidence"][metric]) for row in table.values())
        verdict = grade_measurement(all(gain > 0 for gain in gains))
    unobserved_fraction = float((~observed_mask)[valid_mask].float().mean())
    return DiagnosticResult(verdict, f"{metric} {summary}", {"unseen_share": unobserved_fraction, **table})


def diagnose_rewriting(context: AuditContext) -> DiagnosticResult:
    """Completion seldom clears or displaces sites of high confidence, and its residuals seldom saturate."""
    values, saturation_masks = defaultdict(list), defaultdict(list)
    for state in context.states:
        evidence = require_evidence(state)
        mask = evidence.confidence > HIGH_CONFIDENCE
        base_opacity = state.compute_site_opacity(evidence.base_density_logits[mask])
        opacity = state.compute_site_opacity(state.density_logits[mask])
        displacement = _compute_relative_displacement(state)[mask.flatten(1)]
        values["cleared_share"].append(opacity < base_opacity / 4)
        values["displaced_share"].append(displacement > DISPLACEMENT_THRESHOLD)
        values["displacement"].append(displacement)
        values["opacity_change"].append((opacity - base_opacity).abs())
        values["color_change"].append((state.color - evidence.base_color).abs().mean(1)[mask])
        if bound := context.residual_bound:
            for name, residual in evidence.get_residuals().items():
                saturation_mask = residual.abs().flatten() > SATURATION_THRESHOLD * bound
                saturation_masks[f"saturated_{name.split('_')[0]}_share"].append(saturation_mask)
    if not (site_count := sum(map(len, values["displacement"]))):
        return DiagnosticResult(Verdict.NOT_RUN, f"no site has confidence above {HIGH_CONFIDENCE}")

    metrics = {name: float(torch.cat(parts).float().mean()) for name, parts in (values | saturation_masks).items()}
    cleared, displaced = metrics["cleared_share"], metrics["displaced_share"]
    saturated = max((metrics[name] for name in saturation_masks), default=0)
    summary = (
        f"{cleared:.1%} of confident sites cleared, {displaced:.1%} displaced by over {DISPLACEMENT_THRESHOLD:.0%}"
    )
    if saturation_masks:
        summary += f"; {saturated:.1%} of residuals saturated"
    is_good = (
        cleared <= MAX_CLEARED_FRACTION
        and displaced <= MAX_DISPLACED_FRACTION
        and saturated <= MAX_SATURATED_FRACTION
    )
    return DiagnosticResult(grade_measurement(is_good), summary, {"confident_sites": site_count, **metrics})


def _compute_relative_displacement(state: SceneState) -> Float[Tensor, "batch site"]:
    """Return how far completion moved each site, as a fraction of its distance from its dominant view."""
    camera_positions = state.volume.to_grid(state.require_context_cameras().position)
    origins = camera_positions.take_along_dim(require_evidence(state).get_dominant_view().flatten(1)[..., None], 1)
    return state.get_site_displacements().norm(dim=-1) / (state.get_site_positions() - origins).norm(dim=-1)
