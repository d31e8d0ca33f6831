"""Invariants of a state's evidence."""

import math
from collections import defaultdict
from copy import deepcopy

import attrs
import torch
from jaxtyping import Float
from torch import Tensor

from core.auditing.context import AuditContext, RunContext, encode_window
from core.auditing.results import DiagnosticResult, Verdict, evaluate_invariant, require_evidence
from core.geometry.projection import project
from core.randomness import fork_seeded_rng
from core.records import TOLERANCE, SceneState
from core.rendering.renderer import render

# A site this close to an image border, as a fraction of the image size, may round to either side of it.
BORDER_TOLERANCE = 1e-3
# Provenance is tested on this many pairs of a site and a view at a time, and on at most this many in all.
PAIRS_PER_CHUNK, MAX_PAIR_COUNT = 2**21, 2**26
RANDOM_WEIGHT_STD = 0.1


def diagnose_provenance(context: AuditContext) -> DiagnosticResult:
    """Provenance sums to 1 over the views that frame a site and gives others none. Confidence needs two views."""
    errors, stride = defaultdict(list), 1
    for state in context.states:
        site_count, view_count = (
            require_evidence(state).confidence[0].numel(),
            state.require_context_cameras().count,
        )
        stride = math.ceil(site_count * view_count / MAX_PAIR_COUNT)
        site_indices = torch.arange(0, site_count, stride, device=state.color.device)
        for chunk in site_indices.split(max(1, PAIRS_PER_CHUNK // view_count)):
            for name, error in _compute_provenance_errors(state, chunk).items():
                errors[name].append(error)
    result = evaluate_invariant(errors, TOLERANCE)
    return result if stride == 1 else attrs.evolve(result, summary=f"{result.summary}, on 1 site in {stride}")


def _compute_provenance_errors(state: SceneState, site_indices: Tensor) -> dict[str, Float[Tensor, " error"]]:
    evidence, cameras = require_evidence(state), state.volume.localize(state.require_context_cameras())
    uv, depth, _ = project(cameras, state.get_site_positions()[:, site_indices])
    weights = evidence.provenance.flatten(2)[..., site_indices].float()
    if evidence.provenance_indices is not None:
        view_indices = evidence.provenance_indices.flatten(2)[..., site_indices].long()
        weights = torch.zeros_like(depth).scatter_add_(1, view_indices, weights)
    distance = torch.maximum(*(uv - 0.5).abs().unbind(-1))
    inner_mask, outer_mask = (
        (depth > -margin) & (distance < 0.5 + margin) for margin in (-BORDER_TOLERANCE, BORDER_TOLERANCE)
    )
    # A background site without provenance claims no view, whichever frustums it lies in.
    framed_mask = inner_mask.any(1) & (~state.get_background_mask()[:, site_indices] | weights.any(1))
    return {
        "error of the sum": torch.cat([(weights.sum(1) - 1)[framed_mask], weights.min().clamp(max=0)[None]]),
        "weight on a view that cannot see the site": (weights.abs() * ~outer_mask).max()[None],
        "confidence below two views": evidence.confidence.flatten(1)[:, site_indices][outer_mask.sum(1) < 2],
    }


def diagnose_decomposition(context: AuditContext) -> DiagnosticResult:
    """The state is base + gate x residual, and each residual is within its bound."""
    errors, bound = defaultdict(list), context.residual_bound or torch.inf
    for state in context.states:
        evidence = require_evidence(state)
        density_logits = evidence.base_density_logits + evidence.gate * evidence.density_residual
        color = (evidence.base_color.logit() + evidence.gate[:, None] * evidence.color_logit_residual).sigmoid()
        errors["density error"].append(state.density_logits - density_logits)
        errors["color error"].append(state.color - color)
        errors["geometry error"] += state.compute_decomposition_errors(evidence)
        errors["residual past its bound"] += [
            (residual.abs() - bound).clamp_min(0) for residual in evidence.get_residuals().values()
        ]
    return evaluate_invariant(errors, TOLERANCE)


def diagnose_residual_energy(context: AuditContext) -> DiagnosticResult:
    """The residual energy, which training logs and penalizes, counts every residual field."""
    evidence = require_evidence(context.states[0]).without_residuals()
    energies = {
        name: float(attrs.evolve(evidence, **{name: torch.ones_like(residual)}).residual_energy().min())
        for name, residual in evidence.get_residuals().items()
        if residual.numel()
    }
    if ignored := [name for name, energy in energies.items() if not energy > 0]:
        return DiagnosticResult(Verdict.BROKEN, f"the residual energy ignores {', '.join(ignored)}", energies)
    return DiagnosticResult(Verdict.HOLDS, f"it counts all {len(energies)} residual fields", energies)


@torch.no_grad()
def diagnose_zero_residual(context: RunContext) -> DiagnosticResult:
    """Before training, the architecture returns the evidence state exactly."""
    require_evidence(context.states[0])
    untrained, architecture, errors = deepcopy(context.model), context.model.architecture, defaultdict(list)
    with fork_seeded_rng(0, 0, "audit initialization"):
        untrained.architecture = type(architecture)(architecture.config).to(context.model.device).eval()
    for window, trained_state in zip(context.windows, context.states, strict=True):
        evidence, state = require_evidence(trained_state), encode_window(untrained, window)
        errors["density error"].append(state.density_logits - evidence.base_density_logits)
        errors["color error"].append(state.color - evidence.base_color)
        errors["geometry error"] += state.compute_decomposition_errors(evidence.without_residuals())
    return evaluate_invariant(errors)


def diagnose_weight_independence(context: RunContext) -> DiagnosticResult:
    """Randomizing every weight changes neither confidence, provenance, the gate, the base nor its rendering."""
    require_evidence(context.states[0])
    randomized, errors = deepcopy(context.model).requires_grad_(False), defaultdict(list)
    with fork_seeded_rng(0, 0, "audit weights"):
        for parameter in randomized.parameters():
            parameter.normal_(0, RANDOM_WEIGHT_STD)
    for window, sample in zip(context.windows, context.samples, strict=True):
        states = (sample.state, encode_window(randomized, window))
        expected, actual = (require_evidence(state) for state in states)
        actual_tensors = dict(actual.named_tensors())
        for name, values in expected.named_tensors():
            if name not in expected.get_residuals():
                errors[f"change in {name}"].append(actual_tensors[name] - values)
        first, second = (
            render(state.without_completion(), sample.cameras, ["rgb"]).require("rgb") for state in states
        )
        # A GPU sums splats in no fixed order, so two renderings of one state can differ by rounding.
        errors["change in the evidence-only rendering"].append(torch.hardshrink(second - first, TOLERANCE))
    return evaluate_invariant(errors)
