"""The decomposition of the state into evidence and gated residuals."""

import attrs
import pytest
import torch

from core import DenseState, SceneModel, VolumeConfig, render
from core.states.dense.density import compute_extinction
from plugins.evidence_residual.architecture import (
    EvidenceResidual,
    EvidenceResidualConfig,
    compute_base_density_logits,
)
from tests.helpers.geometry import make_camera, make_random_state, make_volume
from tests.helpers.rooms import make_room_window

FIXED_FIELDS = ("confidence", "unknown_probability", "provenance", "base_density_logits", "base_color", "gate")


def encode_room(weight_scale=None, **options):
    architecture = EvidenceResidual(EvidenceResidualConfig(blocks=2, **options))
    for parameter in architecture.parameters() if weight_scale else ():
        torch.nn.init.normal_(parameter, std=weight_scale, generator=torch.Generator().manual_seed(0))
    return SceneModel(architecture, VolumeConfig(shape=(16, 12, 16))).encode(make_room_window().context).validate()


def test_the_initial_state_equals_the_evidence_state():
    state = encode_room()
    assert torch.equal(state.density_logits, state.evidence.base_density_logits)
    assert torch.equal(state.color, state.evidence.base_color)


def test_the_evidence_does_not_depend_on_the_weights():
    initial, randomized = encode_room(), encode_room(weight_scale=0.1)
    assert not torch.equal(initial.density_logits, randomized.density_logits)
    for name in FIXED_FIELDS:
        assert torch.equal(getattr(initial.evidence, name), getattr(randomized.evidence, name))
        assert not getattr(randomized.evidence, name).requires_grad
    assert torch.equal(randomized.without_completion().color, initial.color)


def test_the_state_is_base_plus_gate_times_residual():
    state = encode_room(weight_scale=0.05, gate_floor=0.1)
    evidence = state.evidence
    torch.testing.assert_close(evidence.gate, 0.1 + 0.9 * (1 - evidence.confidence))
    torch.testing.assert_close(
        state.density_logits, evidence.base_density_logits + evidence.gate * evidence.density_residual
    )
    expected = (evidence.base_color.logit() + evidence.gate[:, None] * evidence.color_logit_residual).sigmoid()
    torch.testing.assert_close(state.color, expected)


def test_residuals_saturate_at_their_bound():
    evidence = encode_room(weight_scale=3).evidence
    assert evidence.density_residual.abs().max() == evidence.color_logit_residual.abs().max() == 4


@pytest.mark.parametrize("confidence", [0, 0.1, 0.3, 0.6, 1])
def test_at_any_confidence_a_voxel_can_become_opaque_or_be_cleared(confidence):
    config, confidence = EvidenceResidualConfig(), torch.tensor(float(confidence))
    max_offset = config.residual_bound * (1 - (1 - config.gate_floor) * confidence)
    opaque, cleared = (
        1
        - (-compute_extinction(compute_base_density_logits(confidence) + max_offset * torch.tensor([1, -1]))).exp()
    )
    assert opaque > 0.999
    assert cleared < 0.025


def test_color_residuals_do_not_change_geometry():
    evidence = make_random_state(batch=1).evidence
    edited = attrs.evolve(evidence, color_logit_residual=-evidence.color_logit_residual)
    before, after = (
        render(DenseState.from_evidence(make_volume((7, 5, 6)), e), make_camera((0.8, 0.6, -1)))
        for e in (evidence, edited)
    )
    assert torch.equal(before.depth, after.depth)
    assert not torch.equal(before.rgb, after.rgb)
