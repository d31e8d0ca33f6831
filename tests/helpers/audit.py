"""Builders of audited models, and an accessor for one diagnostic."""

import attrs

from core import DataConfig, DenseState, SceneModel, VolumeConfig
from core.auditing import RunContext
from core.auditing.diagnostics import DIAGNOSTICS
from plugins.datasets.rooms.dataset import Rooms
from plugins.evidence_residual.architecture import EvidenceResidual, EvidenceResidualConfig

DATA = DataConfig(image_size=(36, 48))

INVARIANTS = (
    "provenance",
    "decomposition",
    "residual_energy",
    "zero_residual",
    "weight_independence",
    "intervention_specificity",
    "target_bypass",
)


def get_diagnostic(name, model, dataset=None, windows=2):
    return DIAGNOSTICS[name].run(RunContext.from_dataset(model, dataset or Rooms(DATA), "validation", windows))


def make_model(transform=lambda state, *_: state, adapter=SceneModel):
    """Return an untrained evidence model whose state is `transform(state, context, architecture)`."""

    class Transformed(EvidenceResidual):
        def forward(self, context, volume):
            return transform(super().forward(context, volume), context, self)

    config = EvidenceResidualConfig(image_channels=2, state_channels=2, blocks=1)
    return adapter(Transformed(config), VolumeConfig(shape=(20, 14, 20)))


def make_model_with_evidence(get_fields):
    """Return a model that replaces fields of its evidence by `get_fields(evidence, context, architecture)`."""

    def rebuild_state(state, context, architecture):
        evidence = attrs.evolve(state.evidence, **get_fields(state.evidence, context, architecture))
        return DenseState.from_evidence(state.volume, evidence)

    return make_model(rebuild_state)


def make_confidence_fields(confidence):
    return {"confidence": confidence, "unknown_probability": 1 - confidence}
