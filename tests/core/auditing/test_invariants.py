"""Each invariant holds for a correct model, and is broken by a model with the matching fault."""

import attrs
import numpy as np
import pytest
import torch

import core
from contracts.samples import Case, sample_views
from core import DenseState, SceneModel, StateEvidence, Views
from core.auditing import Verdict
from plugins.datasets.captures import Captures
from plugins.datasets.rooms.dataset import Rooms
from tests.helpers.audit import (
    DATA,
    INVARIANTS,
    get_diagnostic,
    make_confidence_fields,
    make_model,
    make_model_with_evidence,
)


@attrs.frozen(eq=False)
class ColorDependentDensity(DenseState):
    def __attrs_post_init__(self):
        object.__setattr__(self, "density_logits", self.density_logits + self.color[:, 0] - 0.5)


@attrs.frozen(eq=False)
class NormalizedDensity(DenseState):
    def __attrs_post_init__(self):
        object.__setattr__(self, "density_logits", self.density_logits / self.density_logits.abs().max())


@attrs.frozen(eq=False)
class LearnedEvidenceRendering(DenseState):
    def without_completion(self):
        return attrs.evolve(super().without_completion(), color=self.color)


@attrs.frozen(eq=False)
class DensityOnlyEnergy(StateEvidence):
    def residual_energy(self):
        return self.density_residual.square()


def cast_record(record, subclass):
    return subclass(**attrs.asdict(record, recurse=False))


def make_subclass_model(subclass):
    return make_model(lambda state, *_: cast_record(state, subclass))


def make_sparse_provenance(evidence, index_offset):
    weights, indices = evidence.provenance.sort(1)
    return {"provenance": weights, "provenance_indices": (indices + index_offset) % 4}


class BlendsTargetIntoPrediction(SceneModel):
    def forward(self, window, needs=()):
        record = super().forward(window, needs)
        return attrs.evolve(record, prediction=(record.prediction + record.target) / 2)


class FitsVolumeToTarget(SceneModel):
    def forward(self, window, needs=()):
        record = super().forward(window, needs)
        state = self.architecture(window.context, core.fit_volume(window.target.views, window.metric, self.config))
        state = attrs.evolve(state, context_cameras=window.context.cameras)
        return attrs.evolve(record, scene=attrs.evolve(record.scene, state=state))


class TargetDependentExposure(Rooms):
    def window(self, split, index):
        return self.apply_exposure(super().window(split, index))

    def window_with_altered_targets(self, split, index):
        return self.apply_exposure(super().window_with_altered_targets(split, index))

    def apply_exposure(self, window):
        images = window.context.images * window.target.views.images.mean()
        return attrs.evolve(window, context=Views(images, window.context.cameras))


FAULTS = {
    "unnormalized provenance": (
        "provenance",
        "error of the sum",
        make_model_with_evidence(lambda evidence, *_: {"provenance": evidence.provenance / 2}),
    ),
    "uniform provenance": (
        "provenance",
        "cannot see",
        make_model_with_evidence(lambda evidence, *_: {"provenance": torch.full_like(evidence.provenance, 1 / 4)}),
    ),
    "wrong sparse indices": (
        "provenance",
        "cannot see",
        make_model_with_evidence(lambda evidence, *_: make_sparse_provenance(evidence, 1)),
    ),
    "single-view confidence": (
        "provenance",
        "below two views",
        make_model_with_evidence(lambda evidence, *_: make_confidence_fields(evidence.confidence.clamp_min(0.1))),
    ),
    "unrecorded density": (
        "decomposition",
        "density",
        make_model(lambda state, *_: attrs.evolve(state, density_logits=state.density_logits + 0.1)),
    ),
    "unrecorded color": (
        "decomposition",
        "color",
        make_model(lambda state, *_: attrs.evolve(state, color=state.color.sqrt())),
    ),
    "unbounded residual": (
        "decomposition",
        "bound",
        make_model_with_evidence(lambda evidence, *_: {"density_residual": evidence.density_residual + 5}),
    ),
    "uncounted residual": (
        "residual_energy",
        "ignores color_logit_residual",
        make_model(lambda state, *_: attrs.evolve(state, evidence=cast_record(state.evidence, DensityOnlyEnergy))),
    ),
    "rounded base": (
        "zero_residual",
        "color",
        make_model(lambda state, *_: attrs.evolve(state, color=state.color.logit().sigmoid())),
    ),
    "nonzero initialization": (
        "zero_residual",
        "density",
        make_model_with_evidence(
            lambda evidence, _, network: {
                "density_residual": evidence.density_residual + next(network.parameters()).mean()
            }
        ),
    ),
    "learned confidence": (
        "weight_independence",
        "confidence",
        make_model_with_evidence(
            lambda evidence, _, network: make_confidence_fields(
                evidence.confidence * network.refiner.head.bias[0].sigmoid()
            )
        ),
    ),
    "learned evidence rendering": (
        "weight_independence",
        "evidence-only",
        make_subclass_model(LearnedEvidenceRendering),
    ),
    "color in density": ("intervention_specificity", "color edit", make_subclass_model(ColorDependentDensity)),
    "global density": ("intervention_specificity", "density edit", make_subclass_model(NormalizedDensity)),
    "image residual": (
        "intervention_specificity",
        "prediction differs",
        make_model(adapter=BlendsTargetIntoPrediction),
    ),
    "target-dependent volume": ("target_bypass", "change in the state", make_model(adapter=FitsVolumeToTarget)),
    "permuted provenance": (
        "view_deletion",
        "no provenance",
        make_model_with_evidence(lambda evidence, *_: {"provenance": evidence.provenance.roll(1, 1)}),
    ),
}


@pytest.mark.parametrize(("name", "expected_summary", "model"), FAULTS.values(), ids=FAULTS)
def test_fault_breaks_invariant(name, expected_summary, model):
    result = get_diagnostic(name, model)
    assert result.verdict is Verdict.BROKEN
    assert expected_summary in result.summary


@pytest.mark.parametrize("name", INVARIANTS)
def test_correct_model_holds_invariant(name):
    assert get_diagnostic(name, make_model()).verdict is Verdict.HOLDS


def test_sparse_provenance_holds_invariant():
    model = make_model_with_evidence(lambda evidence, *_: make_sparse_provenance(evidence, 0))
    assert get_diagnostic("provenance", model).verdict is Verdict.HOLDS


def test_target_bypass_detects_leak_in_dataset():
    assert get_diagnostic("target_bypass", make_model(), TargetDependentExposure(DATA)).verdict is Verdict.BROKEN


def test_target_bypass_detects_leak_in_reader_without_modifying_capture(tmp_path, monkeypatch):
    from plugins.datasets.transforms import TransformsReader

    def read_centered_capture(*arguments, read=TransformsReader.read, **keywords):
        capture, offset = read(*arguments, **keywords), np.zeros((4, 4))
        offset[:3, 3] = np.mean([frame.camera_to_world[:3, 3] for frame in capture.frames], 0)
        frames = (attrs.evolve(frame, camera_to_world=frame.camera_to_world - offset) for frame in capture.frames)
        return attrs.evolve(capture, frames=tuple(frames))

    core.write_capture(tmp_path, sample_views(Case(batch=1), 9))
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    data = attrs.evolve(DATA, path=str(tmp_path))
    assert get_diagnostic("target_bypass", make_model(), Captures(data)).verdict is Verdict.HOLDS
    monkeypatch.setattr(TransformsReader, "read", read_centered_capture)
    assert get_diagnostic("target_bypass", make_model(), Captures(data)).verdict is Verdict.BROKEN
    assert files == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


@pytest.mark.parametrize("method", [lambda *_: None, Rooms.window], ids=["cannot alter", "stale cache"])
def test_target_bypass_is_not_run_without_altered_targets(method):
    dataset = type("Unalterable", (Rooms,), {"window_with_altered_targets": method})(DATA)
    assert get_diagnostic("target_bypass", make_model(), dataset).verdict is Verdict.NOT_RUN


def test_zero_residual_ignores_randomness_that_only_training_has():
    model = make_model_with_evidence(
        lambda evidence, _, network: {"base_color": evidence.base_color * (1 - network.training * torch.rand(()))}
    )
    assert get_diagnostic("zero_residual", model).verdict is Verdict.HOLDS
