"""Runs and states written by release 0.1.0 still load, resume and give the same output."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import core
from plugins.video_memory.sampling import roll_out

FIXTURES = Path(__file__).parents[1] / "fixtures" / "release_0_1"
STATE_TYPES = {"legacy": "DenseState", "evidence_residual": "DenseState", "evidence_fine": "SurfelState"}
needs_diffusers = pytest.mark.skipif(not find_spec("diffusers"), reason="the video extra is not installed")
PLUGINS = [*STATE_TYPES, pytest.param("video_memory", marks=needs_diffusers)]

# The fixtures' README gives the measured errors behind each tolerance.
OUTPUT_TOLERANCE, WEIGHT_UPDATE_TOLERANCE = 1e-4, 5e-2
EVIDENCE_FINE_TOLERANCES = {
    **dict.fromkeys(["rgb", "depth", "point", "opacity"], 1e-3),
    **dict.fromkeys(["normal", "confidence", "provenance", "uncertainty"], 1e-2),
}
# This bias shifts every input of a softmax equally, so it has no effect and its updates are rounding noise.
INERT_WEIGHT = "model.architecture.aggregation.head.bias"


def compute_relative_error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual - expected).abs().mean() / expected.abs().mean())


def load_expected_output(plugin):
    return load_file(FIXTURES / plugin / "expected.safetensors")


def render_measurements(state, names):
    rendering = core.render(state, core.load_record(FIXTURES / "cameras.safetensors", core.Cameras), list(names))
    return {name: getattr(rendering, name) for name in names}


def compute_output(plugin, run_directory):
    if plugin in STATE_TYPES:
        context = core.load_record(FIXTURES / "context.safetensors", core.Views)
        state = core.load_scene_model(run_directory, device="cpu").encode(context)
        return render_measurements(state, load_expected_output(plugin))
    model = core.Run(run_directory).load_model(device="cpu")
    window = core.load_record(FIXTURES / "video_window.safetensors", core.Window)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        frames = roll_out(model, window.context, window.target.views.cameras, chunk=2, context_frames=3)
        return {"frames": frames, "model_log_error": model(window, ["model_log_error"]).model_log_error}


def copy_run(plugin, name, tmp_path):
    return shutil.copytree(FIXTURES / plugin / name, tmp_path / name)


def read_json(path):
    return json.loads(path.read_text())


def read_log(run_directory):
    return [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("plugin", PLUGINS)
def test_finished_run_gives_released_output(plugin, tmp_path):
    actual = compute_output(plugin, copy_run(plugin, "finished", tmp_path))
    for name, expected in load_expected_output(plugin).items():
        tolerance = EVIDENCE_FINE_TOLERANCES[name] if plugin == "evidence_fine" else OUTPUT_TOLERANCE
        assert compute_relative_error(actual[name], expected) < tolerance, name


@pytest.mark.parametrize("plugin", PLUGINS)
def test_interrupted_run_resumes_to_released_weights(plugin, tmp_path):
    """Updates, unlike the weights themselves, depend strongly on the restored optimizer state."""
    run_directory = copy_run(plugin, "interrupted", tmp_path)
    checkpoint, stored_log = load_file(run_directory / "checkpoint.safetensors"), read_log(run_directory)
    core.resume(run_directory)

    actual = load_file(run_directory / "model.safetensors")
    expected = load_file(FIXTURES / plugin / "finished" / "model.safetensors")
    assert actual.keys() - {INERT_WEIGHT} == expected.keys() - {INERT_WEIGHT}
    for name in expected.keys() - {INERT_WEIGHT}:
        initial = checkpoint[f"weights.{name}"]
        error = compute_relative_error(actual[name] - initial, expected[name] - initial)
        assert error < WEIGHT_UPDATE_TOLERANCE, name
    assert read_log(run_directory)[: len(stored_log)] == stored_log


@pytest.mark.parametrize("plugin", STATE_TYPES)
def test_stored_state_gives_released_rendering(plugin, tmp_path):
    state_type = getattr(core, STATE_TYPES[plugin])
    state = core.load_record(FIXTURES / plugin / "state.safetensors", state_type)
    expected = load_expected_output(plugin)
    for name, actual in render_measurements(state, expected).items():
        assert compute_relative_error(actual, expected[name]) < OUTPUT_TOLERANCE, name

    core.save_state(state, tmp_path / "state.safetensors")
    saved = dict(core.load_record(tmp_path / "state.safetensors", state_type).named_tensors())
    for name, stored in load_file(FIXTURES / plugin / "state.safetensors").items():
        assert torch.equal(saved[name], stored), name


@pytest.mark.parametrize("plugin", PLUGINS)
def test_frozen_run_keeps_its_hashes(plugin, tmp_path):
    run_directory = copy_run(plugin, "finished", tmp_path)
    assert core.freeze(run_directory)["hashes"] == read_json(FIXTURES / plugin / "finished/frozen.json")["hashes"]


def test_stored_config_starts_a_run_from_stored_weights(tmp_path):
    earlier_run = copy_run("evidence_fine", "finished", tmp_path)
    overrides = ["steps=1", "optimizer.learning_rate=1e-9", f"start_from={earlier_run}"]
    core.train(core.load_config(earlier_run / "config.yaml", overrides=overrides), tmp_path / "run")

    actual, expected = (load_file(path / "model.safetensors") for path in (tmp_path / "run", earlier_run))
    for name in expected.keys() - {INERT_WEIGHT}:
        torch.testing.assert_close(actual[name], expected[name], atol=1e-6, rtol=0)


def test_new_evaluation_is_comparable_with_stored_one(tmp_path):
    new_run = copy_run("legacy", "finished", tmp_path / "new")
    stored_run = copy_run("evidence_residual", "finished", tmp_path / "stored")
    core.evaluate(new_run, windows=1, device="cpu")
    stored, new = (read_json(new_run / "evaluations" / number / "metrics.json") for number in ("001", "002"))
    for row, metrics in stored["rows"].items():
        assert {name: new["rows"][row][name] for name in metrics} == pytest.approx(metrics, rel=5e-3), row
    # `compare` raises `UserError` for evaluations whose data or baselines differ.
    core.compare([new_run / "evaluations" / "002", stored_run])
