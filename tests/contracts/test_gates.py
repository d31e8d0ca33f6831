import json

import attrs
import pytest
import torch

import contracts
import core
from contracts.gates import project, runner
from contracts.gates.definition import AcceptanceGate
from core.runs.gate_records import compute_fingerprint
from plugins.evidence_residual.architecture import EvidenceResidual
from plugins.losses.residual_penalty import ResidualPenaltyLoss
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.paths import ROOT

SMOKE = ("--plugin", "evidence_residual", "--preset", "smoke")
# The main preset, made small enough to train.
MAIN = ("--preset", "main", "--steps", 1, "--set", "volume.shape=[4,4,4]", "--set", "data.image_size=[16,16]")
MAIN += (
    "--set",
    "validation_windows=1",
    "--set",
    "options={image_channels: 4, state_channels: 8, image_pixels: 256}",
)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_gate(name, plugin="evidence_residual", overrides=(), **steps):
    config = core.load_config(plugin=plugin, preset="smoke", overrides=overrides)
    return tuple(contracts.run_gates(config, only=[name], **steps).gates[name].values())


def test_the_gates_on_the_state_pass_and_are_recorded(tmp_path):
    names = ["evidence_fields", "finite_cpu", "zero_residual", "residual_penalty", "compilation"]
    assert "unit_tests (not run)" in assert_cli_fails("gates", *SMOKE, "--only", ",".join(names))
    (record,) = (json.loads(path.read_text()) for path in tmp_path.glob("outputs/gates/*/001/gates.json"))
    assert [name for name, gate in record["gates"].items() if gate["status"] == "passed"] == names
    assert run_gate("zero_residual", "legacy")[0] == "not applicable"
    assert "nearest is 'overfit'" in assert_cli_fails("gates", "--only", "overfitting")


def offset_density(self, context, volume, forward=EvidenceResidual.forward):
    state = forward(self, context, volume)
    return attrs.evolve(state, density_logits=state.density_logits + 1e-3)


def double_provenance(self, context, volume, forward=EvidenceResidual.forward):
    state = forward(self, context, volume)
    return attrs.evolve(state, evidence=attrs.evolve(state.evidence, provenance=2 * state.evidence.provenance))


def make_constant_penalty(value):
    return lambda _, record: core.LossOutput({"residual_penalty": 0 * record.prediction.sum() + value})


@pytest.mark.parametrize(
    ("name", "owner", "forward", "expected_message"),
    [
        ("zero_residual", EvidenceResidual, offset_density, "density error"),
        ("evidence_fields", EvidenceResidual, double_provenance, "provenance"),
        ("finite_cpu", ResidualPenaltyLoss, make_constant_penalty(torch.nan), "loss/total is nan"),
        ("residual_penalty", ResidualPenaltyLoss, make_constant_penalty(1), "for legacy"),
        ("residual_penalty", ResidualPenaltyLoss, make_constant_penalty(0), "with evidence"),
    ],
)
def test_a_fault_fails_its_gate(monkeypatch, name, owner, forward, expected_message):
    monkeypatch.setattr(owner, "forward", forward)
    status, message = run_gate(name)
    assert status == "failed"
    assert expected_message in message


@pytest.mark.parametrize("override", ["losses.residual_penalty=false", "losses.residual_penalty.weight=0"])
def test_residual_penalty_gate_reads_the_config(override):
    status, message = run_gate("residual_penalty", overrides=[override])
    assert (status, "the config's losses lack" in message) == ("failed", True)


def test_legacy_gate_names_an_existing_test():
    assert (ROOT / project.LEGACY_GOLDEN_TEST).is_file()


def test_a_model_that_cannot_learn_fails_both_training_gates():
    frozen = ["optimizer.learning_rate=1e-9"]
    assert "not tenfold" in run_gate("overfit", overrides=frozen, overfit_steps=2)[1]
    assert run_gate("validation", "legacy", frozen, validation_steps=1)[0] == "failed"


@pytest.mark.skipif(torch.cuda.is_available(), reason="with CUDA these gates do run")
def test_what_needs_cuda_or_a_checkout_is_not_run(monkeypatch, tmp_path):
    monkeypatch.setattr(project, "ROOT", tmp_path)
    names = ["finite_cuda_bf16", "main_resolution_cuda", "legacy", "unit_tests", "ruff"]
    gates = contracts.run_gates(core.load_config(preset="smoke"), only=names).gates
    assert [(gates[name]["status"], "CUDA" in gates[name]["seen"]) for name in names] == [("not run", True)] * 2 + [
        ("not run", False)
    ] * 3


def test_a_failing_tool_fails_its_gate(monkeypatch, tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "tests/test_nothing.py").write_text("import os\n")
    monkeypatch.setattr(project, "ROOT", tmp_path)
    assert run_gate("ruff")[0] == "failed"


def test_main_starts_only_when_every_gate_has_passed_for_its_config(monkeypatch, tmp_path):
    def require_no_marker(_):
        assert not (tmp_path / "broken").exists()
        return "fine"

    monkeypatch.setattr(
        runner, "GATES", (AcceptanceGate("first", lambda _: "fine"), AcceptanceGate("second", require_no_marker))
    )
    assert "no record" in assert_cli_fails("train", *MAIN)
    assert_cli_fails("gates", *MAIN, "--only", "first")
    assert "second (not run)" in assert_cli_fails("train", *MAIN)
    assert_cli_succeeds("gates", *MAIN, "--only", "second")
    assert "no record" in assert_cli_fails("train", *MAIN, "--set", "optimizer.learning_rate=1")
    assert list(tmp_path.glob("outputs/*")) == [tmp_path / "outputs/gates"]

    assert_cli_succeeds("train", *MAIN, "--set", "log_every=7", "--out", "cleared")
    assert core.Run("cleared").manifest["gates"]["passed"]
    (tmp_path / "broken").touch()
    assert_cli_fails("gates", *MAIN)
    assert "second (failed)" in assert_cli_fails("train", *MAIN, "--skip-gates", " ")
    assert_cli_succeeds("train", *MAIN, "--skip-gates", "no GPU here", "--out", "overridden")
    recorded = core.Run("overridden").manifest["gates"]
    assert (recorded["passed"], recorded["override"]) == (False, "no GPU here")


def test_a_change_to_a_plugin_s_code_invalidates_the_record(tmp_path):
    def compute_hashes(source):
        (tmp_path / "edge.py").write_text(source)
        registry = core.Registry([tmp_path / "edge.py"])
        return compute_fingerprint(
            core.load_config(losses=["edge"], data={"name": "rooms"}, registry=registry), registry
        )

    source = (ROOT / "examples/edge_loss/edge_loss.py").read_text()
    before, again, after = (
        compute_hashes(source),
        compute_hashes(source),
        compute_hashes(f"{source}\nCHANGED = True\n"),
    )
    assert before == again
    assert (before["config"], before["code"] == after["code"]) == (after["config"], False)
