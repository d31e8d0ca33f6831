"""A representation in a plugin file trains, saves, loads, renders, exports and is audited."""

import json
import re

import numpy as np
import pytest
import trimesh

import core
from contracts import Status, check_plugins
from tests.helpers.audit import INVARIANTS
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.paths import ROOT

MULTIPLANE = ROOT / "examples/multiplane/multiplane.py"
DENSE_SUBCLASS = """
import attrs
import core
from plugins.evidence_residual.architecture import EvidenceResidual


@attrs.frozen(eq=False)
class TaggedState(core.DenseState):
    name = "tagged"
    tag: str = ""


class Tagged(EvidenceResidual):
    name = "tagged"

    def forward(self, context, volume):
        return TaggedState(**attrs.asdict(super().forward(context, volume), recurse=False), tag="custom")


@core.hookimpl
def scene_state_states():
    return [TaggedState]


@core.hookimpl
def scene_state_architectures():
    return [Tagged]
"""


def test_example_passes_its_contracts():
    outcomes = check_plugins(["multiplane"], registry=core.Registry([MULTIPLANE]))
    assert {outcome.kind for outcome in outcomes} == {"architecture", "representation"}
    unpassed = [outcome for outcome in outcomes if outcome.status is not Status.PASSED]
    assert [outcome.message for outcome in unpassed if outcome.check != "cuda_matches_cpu"] == []


@pytest.mark.parametrize("name", ["multiplane", pytest.param("tagged", marks=pytest.mark.slow)])
def test_representation_works_in_every_command(name, capture, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tagged.py").write_text(DENSE_SUBCLASS)
    plugin_file = MULTIPLANE if name == "multiplane" else tmp_path / "tagged.py"
    for arguments in (
        ("train", "--plugin", name, "--preset", "smoke", "--out", "run"),
        ("encode", "run", capture, "--out", "state.safetensors"),
        ("render", "state.safetensors", "--cameras", capture / "transforms.json", "--out", "views"),
        ("export", "state.safetensors", "--out", "mesh.ply"),
        ("audit", "state.safetensors", "--data", capture, "--windows", 1),
        ("audit", "run", "--windows", 1, "--out", "run_audit"),
    ):
        assert_cli_succeeds(*arguments, "--plugin-file", plugin_file)

    assert core.load_state("state.safetensors", registry=core.Registry([plugin_file])).name == name
    assert np.load("views/support/0000.npy").mean() > 0.5
    assert len(trimesh.load("mesh.ply").faces) > 100
    results = json.loads((tmp_path / "run_audit/audit.json").read_text())["findings"]
    assert {results[invariant]["verdict"] for invariant in INVARIANTS} == {"holds"}
    assert "--plugin-file" in assert_cli_fails("audit", "state.safetensors")


def test_documented_surfel_state_renders_its_wall():
    (source,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/representations.md").read_text(), re.DOTALL)
    exec(source, namespace := {})
    rendering = core.render(namespace["state"], namespace["cameras"], ["rgb", "opacity"])
    assert rendering.rgb.mean((0, 1, 3, 4)).tolist() == pytest.approx([1, 0, 0], abs=1e-3)
    assert rendering.opacity.min() > 0.9
