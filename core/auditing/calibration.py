"""Measures how well a state ranks its own errors on held-out views."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from jaxtyping import Float
from scipy.stats import mannwhitneyu
from torch import Tensor

from core.auditing.context import AuditContext, RunContext, Sample
from core.auditing.results import DiagnosticResult, Verdict, grade_measurement, require_evidence
from core.geometry.resizing import apply_gaussian_blur
from core.records import Rendering
from core.records.rendering import Support

# A pixel is an outlier above this relative depth error or, without depth labels, this mean absolute color error.
OUTLIER_THRESHOLD = 0.1
MIN_AUROC, MIN_COLOR_AUROC = 0.6, 0.85
CONFIDENCE_BIN_EDGES = (0.0, 0.05, 0.1, 0.2, 0.3, 0.5, 1.0)
# Uncertainty is compared with the true error in bins of equal size, and is good within this factor.
UNCERTAINTY_BIN_COUNT, MAX_CALIBRATION_FACTOR = 8, 1.5
REMOVED_FRACTIONS = np.linspace(0, 0.95, 20)
# The fraction of pixels with the largest color error that `diagnose_color_error` tries to detect.
WORST_FRACTION = 0.1
# The error of triangulated pixels may be this multiple of the others', for depth and for color.
MAX_DEPTH_ERROR_RATIO, MAX_COLOR_ERROR_RATIO = 0.5, 1.0
# `predict_color_error` blurs gradients by this many pixels, and returns their magnitude at this uncertainty.
GRADIENT_BLUR_SIGMA, REFERENCE_UNCERTAINTY = 1.5, 0.1
MIN_CONTRAST = 0.01


def compute_auroc(score: np.ndarray, outlier_mask: np.ndarray) -> float:
    """Return the probability that an outlier has a higher `score` than an inlier, with ties counting half."""
    statistic = mannwhitneyu(score[outlier_mask], score[~outlier_mask], method="asymptotic").statistic
    return float(statistic / outlier_mask.sum() / (~outlier_mask).sum())


def compute_sparsification_curve(rank: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Return the mean `error` after removing each of `REMOVED_FRACTIONS`, lowest `rank` first and ties evenly."""
    _, group_indices, counts = np.unique(-rank, return_inverse=True, return_counts=True)
    kept_counts = (1 - REMOVED_FRACTIONS) * len(error)
    totals = np.interp(kept_counts, np.r_[0, counts.cumsum()], np.r_[0, np.bincount(group_indices, error).cumsum()])
    return np.asarray(totals / kept_counts)


def predict_color_error(rendering: Rendering) -> Float[Tensor, "batch view height width"]:
    """Predict color error from the local contrast, which a depth error turns into a color error."""
    gradients = torch.stack(torch.gradient(rendering.require("rgb"), dim=(-2, -1)))
    contrast = apply_gaussian_blur(gradients.abs().sum(0).mean(2), GRADIENT_BLUR_SIGMA)
    if rendering.uncertainty is None:
        return (contrast + MIN_CONTRAST) * (1.2 - rendering.require("confidence"))
    return (contrast + MIN_CONTRAST) * (rendering.uncertainty / REFERENCE_UNCERTAINTY).sqrt()


def _select_error(context: AuditContext) -> tuple[str, Callable[[Sample], Tensor]]:
    if context.has_depth:
        return "relative depth error", Sample.compute_depth_error
    return "color error", Sample.compute_color_error


def _get_measurement(name: str) -> Callable[[Sample], Tensor]:
    return lambda sample: sample.rendering.require(name)


def diagnose_support(context: AuditContext) -> DiagnosticResult:
    """On held-out views, triangulated pixels have less error than the others."""
    require_evidence(context.states[0])
    error_name, compute_error = _select_error(context)
    support, error = context.gather_pixels(_get_measurement("support"), compute_error)
    errors = {
        value.name.lower(): float(error[mask].mean())
        for value in reversed(Support)
        if (mask := support == value).any()
    }
    summary = f"mean {error_name}: " + ", ".join(f"{value:.3f} {name}" for name, value in errors.items())
    triangulated_mask = support == Support.TRIANGULATED
    if triangulated_mask.all() or not triangulated_mask.any():
        return DiagnosticResult(Verdict.MEASURED, summary, {"error": error_name, **errors})
    ratio = float(error[triangulated_mask].mean() / error[~triangulated_mask].mean().clamp_min(1e-12))
    verdict = grade_measurement(ratio <= (MAX_DEPTH_ERROR_RATIO if context.has_depth else MAX_COLOR_ERROR_RATIO))
    summary += f"; triangulated pixels have {ratio:.2f} times the error of the rest"
    return DiagnosticResult(verdict, summary, {"error": error_name, **errors, "ratio": ratio})


def diagnose_calibration(context: AuditContext) -> DiagnosticResult:
    """Pixels of higher confidence have lower error."""
    require_evidence(context.states[0])
    error_name, compute_error = _select_error(context)
    confidence, error = context.gather_pixels(_get_measurement("confidence"), compute_error).numpy()
    outlier_mask = error > OUTLIER_THRESHOLD
    if outlier_mask.all() or not outlier_mask.any():
        return DiagnosticResult(
            Verdict.NOT_RUN, f"every pixel's {error_name} is on one side of {OUTLIER_THRESHOLD}"
        )

    bin_indices = np.digitize(confidence, CONFIDENCE_BIN_EDGES[1:-1])
    bins = [
        {"from": low, "to": high, "share": float(mask.mean()), "error": float(error[mask].mean())}
        for index, (low, high) in enumerate(pairwise(CONFIDENCE_BIN_EDGES))
        if (mask := bin_indices == index).any()
    ]
    rankings = {"confidence": confidence, "random": np.zeros_like(error), "oracle": -error}
    curves = {name: compute_sparsification_curve(rank, error) for name, rank in rankings.items()}
    gain = float((curves["random"] - curves["confidence"]).sum() / (curves["random"] - curves["oracle"]).sum())
    auroc = compute_auroc(-confidence, outlier_mask)
    metrics = {
        "error": error_name,
        "auroc": auroc,
        "share_of_oracle_gain": gain,
        "bins": bins,
        "sparsification": {
            name: curve.tolist() for name, curve in ({"removed": REMOVED_FRACTIONS} | curves).items()
        },
    }
    summary = f"AUROC {auroc:.2f} for {error_name} over {OUTLIER_THRESHOLD}; {gain:.0%} of an oracle's gain"
    return DiagnosticResult(grade_measurement(auroc > MIN_AUROC), summary, metrics)


def diagnose_uncertainty(context: AuditContext) -> DiagnosticResult:
    """The relative depth error that the state expects is close to its true error."""
    if context.samples[0].rendering.uncertainty is None:
        return DiagnosticResult(Verdict.NOT_APPLICABLE, "the state holds no calibrated uncertainty")
    if isinstance(context, RunContext) and not context.model.has_calibrated_uncertainty:
        return DiagnosticResult(
            Verdict.NOT_APPLICABLE, "the run did not train its uncertainty against depth labels"
        )
    expected, error = context.gather_pixels(_get_measurement("uncertainty"), Sample.compute_depth_error).numpy()
    outlier_mask = error > OUTLIER_THRESHOLD
    if min(outlier_mask.sum(), (~outlier_mask).sum()) < UNCERTAINTY_BIN_COUNT:
        return DiagnosticResult(
            Verdict.NOT_RUN, f"it needs depth labels, with errors on both sides of {OUTLIER_THRESHOLD}"
        )
    bins = [
        {"expected": float(expected[indices].mean()), "error": float(error[indices].mean())}
        for indices in np.array_split(expected.argsort(), UNCERTAINTY_BIN_COUNT)
    ]
    log_means = np.log(np.maximum([(row["error"], row["expected"]) for row in bins], 1e-6))
    factor, auroc = float(np.exp(np.abs(np.diff(log_means)).mean())), compute_auroc(expected, outlier_mask)
    return DiagnosticResult(
        grade_measurement(auroc > MIN_AUROC and factor < MAX_CALIBRATION_FACTOR),
        f"AUROC {auroc:.2f} for relative depth error over {OUTLIER_THRESHOLD}; "
        f"typically within a factor of {factor:.2f} of it",
        {"auroc": auroc, "factor": factor, "bins": bins},
    )


def diagnose_color_error(context: AuditContext) -> DiagnosticResult:
    """The rendering alone predicts which tenth of the held-out pixels has the largest color error."""
    require_evidence(context.states[0])
    score, error = context.gather_pixels(
        lambda sample: predict_color_error(sample.rendering), Sample.compute_color_error
    ).numpy()
    if not (len(error) and (outlier_mask := error > np.quantile(error, 1 - WORST_FRACTION)).any()):
        return DiagnosticResult(Verdict.NOT_RUN, "every pixel has the same color error")
    auroc = compute_auroc(score, outlier_mask)
    summary = f"AUROC {auroc:.2f} for the worst {WORST_FRACTION:.0%} of pixels"
    return DiagnosticResult(grade_measurement(auroc >= MIN_COLOR_AUROC), summary, {"auroc": auroc})
