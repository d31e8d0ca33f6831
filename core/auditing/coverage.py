"""Summarizes what a state observed: the support of sets of views, and the contribution of each input frame."""

from collections.abc import Mapping, Sequence

import attrs
import torch

from core.auditing.context import AuditContext, RenderedView, Sample
from core.auditing.results import DiagnosticResult, grade_measurement, require_evidence
from core.auditing.viewpoints import ORBIT_DEGREES, Viewpoint
from core.records import SceneState
from core.records.rendering import Support
from core.scoring.metrics import compute_psnr

MAX_UNOBSERVED_INPUT_FRACTION = 0.02
# A new image needs overlap to be posed and matched. This also rejects viewpoints inside or behind surfaces.
MAX_SUGGESTED_UNOBSERVED_FRACTION = 0.6
INPUT_VIEWS, HELD_OUT_VIEWS, NEW_VIEWPOINTS = "input views", "held-out views", "new viewpoints"


@attrs.frozen
class Suggestion:
    """The viewpoint at which one more image would observe the most. Its pose has OpenCV axes."""

    description: str
    unobserved_fraction: float
    camera_to_world: list[list[float]]


@attrs.frozen
class Coverage:
    """What the audited states observed. An audit of a run has only `support`.

    `support` gives the fraction of pixels in each class, for each set of views. `contributions` gives each input
    frame's fraction of the state, and `left_out` the reason why a frame was excluded from it.
    """

    support: Mapping[str, Mapping[str, float]]
    contributions: Mapping[str, float] = attrs.field(factory=dict)
    left_out: Mapping[str, str] = attrs.field(factory=dict)
    suggestion: Suggestion | None = None

    def format_summary(self) -> list[str]:
        """Return the main results as sentences."""
        locations = {
            INPUT_VIEWS: "At the input cameras",
            HELD_OUT_VIEWS: "At held-out cameras",
            NEW_VIEWPOINTS: f"At new viewpoints {ORBIT_DEGREES} degrees from an input camera",
        }
        lines = [
            f"{locations[name]}: {', '.join(f'{fraction:.0%} {label}' for label, fraction in fractions.items())}."
            for name, fractions in self.support.items()
        ]
        if self.contributions:
            used_count = sum(fraction > 0 for fraction in self.contributions.values())
            total_count = len(self.contributions) + len(self.left_out)
            lines.append(f"{used_count} of {total_count} frames contribute; {len(self.left_out)} left out.")
        if self.suggestion:
            lines.append(
                f"One more photograph would help most {self.suggestion.description}, "
                f"where {self.suggestion.unobserved_fraction:.0%} of the view is unobserved."
            )
        return lines


def compute_support_fractions(views: Sequence[RenderedView]) -> dict[str, float]:
    """Return the fraction of the pixels of `views` in each support class. Masked pixels of a sample are ignored."""
    support = torch.cat([_get_unmasked_support(view) for view in views])
    fractions = support.bincount(minlength=len(Support)) / max(len(support), 1)
    return {value.name.lower(): float(fractions[value]) for value in reversed(Support)}


def _get_unmasked_support(view: RenderedView) -> torch.Tensor:
    support = view.rendering.require("support")
    return support[view.target.valid_mask] if isinstance(view, Sample) else support.flatten()


def compute_coverage(context: AuditContext, viewpoints: Sequence[Viewpoint] = ()) -> Coverage:
    """Measure the support of the context's views and of `viewpoints`, and suggest the best of the latter."""
    if context.states[0].evidence is None:
        return Coverage({})
    view_sets = {INPUT_VIEWS: context.input_views, HELD_OUT_VIEWS: context.samples, NEW_VIEWPOINTS: viewpoints}
    suggestions = [
        Suggestion(view.name, fraction, view.cameras.camera_to_world[0, 0].tolist())
        for view in viewpoints
        if 0 < (fraction := compute_support_fractions([view])["unobserved"]) <= MAX_SUGGESTED_UNOBSERVED_FRACTION
    ]
    return Coverage(
        {name: compute_support_fractions(views) for name, views in view_sets.items() if views},
        suggestion=max(suggestions, key=lambda suggestion: suggestion.unobserved_fraction, default=None),
    )


def compute_contributions(state: SceneState) -> list[float]:
    """Return each context view's fraction of the total provenance, with sites weighted by their opacity."""
    evidence, view_count = require_evidence(state), state.require_context_cameras().count
    opacity = state.compute_site_opacity(state.density_logits).flatten(1) * ~state.get_background_mask()
    weights = (evidence.provenance.flatten(2) * opacity[:, None])[0].double()
    if evidence.provenance_indices is None:
        totals = weights.sum(1)
    else:
        totals = evidence.provenance_indices[0].flatten().long().bincount(weights.flatten(), minlength=view_count)
    return list((totals / totals.sum().clamp_min(1e-12)).tolist())


def diagnose_input_coverage(context: AuditContext) -> DiagnosticResult:
    """At its own input cameras, almost none of the state is unobserved."""
    require_evidence(context.states[0])
    metrics = compute_support_fractions(context.input_views)
    summary = f"{metrics['unobserved']:.1%} of pixels unobserved"
    errors = [
        (view.rendering.require("rgb") - view.target.views.images).square().mean(2)[view.target.valid_mask].mean()
        for view in context.input_views
        if isinstance(view, Sample) and view.target.valid_mask.any()
    ]
    if errors:
        metrics["psnr"] = float(compute_psnr(torch.stack(errors)).mean())
        summary += f"; PSNR {metrics['psnr']:.1f} dB against the input images"
    return DiagnosticResult(
        grade_measurement(metrics["unobserved"] < MAX_UNOBSERVED_INPUT_FRACTION), summary, metrics
    )
