"""The diagnostics that grade completion and calibration."""

import attrs
import numpy as np
import pytest
import torch

from core import DenseState
from core.auditing import Verdict
from core.auditing.calibration import REMOVED_FRACTIONS, compute_auroc, compute_sparsification_curve
from tests.helpers.audit import get_diagnostic, make_confidence_fields, make_model, make_model_with_evidence


def test_completion_gain_follows_the_error():
    def complete_from_opaque_base(evidence, *_):
        base = torch.full_like(evidence.gate, 3)
        completed = 0.1 + evidence.base_density_logits + torch.where(evidence.confidence > 0, 0.2, 0)
        return {"base_density_logits": base, "density_residual": (completed - base) / evidence.gate}

    # An opaque volume puts every surface at the camera: completing from it is a gain, and into it a loss.
    helpful = get_diagnostic("completion_gain", make_model_with_evidence(complete_from_opaque_base))
    harmful = get_diagnostic(
        "completion_gain",
        make_model_with_evidence(lambda evidence, *_: {"density_residual": torch.full_like(evidence.gate, 4)}),
    )
    assert (helpful.verdict, harmful.verdict) == (Verdict.GOOD, Verdict.WEAK)
    assert 0 < helpful.figures["unseen_share"] < 0.6


def test_rewriting_counts_cleared_displaced_and_saturated_sites():
    @attrs.frozen(eq=False)
    class Displaced(DenseState):
        def get_site_displacements(self):
            return torch.full_like(self.get_site_positions(), 3)

    cleared, saturated, displaced = (
        get_diagnostic("rewriting", model)
        for model in (
            make_model_with_evidence(lambda evidence, *_: {"density_residual": -3.0 * (evidence.confidence > 0.5)}),
            make_model_with_evidence(
                lambda evidence, *_: {"color_logit_residual": torch.full_like(evidence.base_color, 4)}
            ),
            make_model(lambda state, *_: Displaced(**attrs.asdict(state, recurse=False))),
        )
    )
    assert get_diagnostic("rewriting", make_model()).verdict is Verdict.GOOD
    assert {cleared.verdict, saturated.verdict, displaced.verdict} == {Verdict.WEAK}
    assert (cleared.figures["saturated_density_share"], saturated.figures["saturated_color_share"]) == (0, 1)
    assert cleared.figures["cleared_share"] > 0.9
    assert (cleared.figures["displaced_share"], displaced.figures["displaced_share"]) == (0, 1)


def test_inverted_confidence_has_auroc_below_chance():
    assert get_diagnostic("calibration", make_model(), windows=4).verdict is Verdict.GOOD
    inverted = make_model_with_evidence(
        lambda evidence, *_: make_confidence_fields(0.5 * (evidence.confidence < 0.05))
    )
    assert get_diagnostic("calibration", inverted, windows=4).figures["auroc"] < 0.5


def test_auroc_and_sparsification_match_closed_form():
    confidence, error = np.array([0.9, 0.5, 0.5, 0.1]), np.array([0.0, 0.0, 1.0, 3.0])
    assert compute_auroc(-confidence, error > 0.1) == 3.5 / 4
    quartile_mask = np.isin(REMOVED_FRACTIONS.round(2), (0, 0.25, 0.5, 0.75))
    assert compute_sparsification_curve(confidence, error)[quartile_mask] == pytest.approx([1, 1 / 3, 1 / 4, 0])
    assert compute_sparsification_curve(np.zeros(4), error) == pytest.approx(1)
