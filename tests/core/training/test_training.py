import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import core
from core import UserError
from core.networks.refiner import Convolution
from core.runs.logs import read_log
from core.training.batches import get_window_indices
from core.training.trainer import Trainer
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.rooms import make_room_views
from tests.helpers.runs import load_run_weights

COMMAND = Path(sys.executable).with_name("core")
# Seven rooms with accumulation 2 put checkpoints in the middle of later epochs.
SMALL_RUN_OPTIONS = ("--preset", "smoke", "--set", "data.options.train_rooms=7", "--set", "accumulation=2")


def build_trainer(*overrides):
    return Trainer(
        core.load_config(plugin="evidence_residual", preset="smoke", overrides=overrides), core.Registry()
    )


def test_logs_hold_the_evidence_statistics(smoke_run):
    rows = [json.loads(line) for line in (smoke_run / "metrics.jsonl").read_text().splitlines()]
    events = EventAccumulator(str(smoke_run / "tensorboard")).Reload()
    assert [row["step"] for row in rows] == [2, 4, 6, 8]
    for name in (
        "state/mean_evidence",
        "state/unknown_probability",
        "state/gate",
        "state/residual_energy",
        "loss/total",
    ):
        assert [event.value for event in events.Scalars(name)] == pytest.approx([row[name] for row in rows])
    assert rows[-1]["state/mean_evidence"] + rows[-1]["state/unknown_probability"] == pytest.approx(1)
    assert rows[-1]["state/residual_energy"] > 0


def test_each_epoch_visits_every_window_once_in_its_own_order():
    visited = [index for step in range(7) for index in get_window_indices(0, 7, step, 2)]
    assert sorted(visited[:7]) == sorted(visited[7:]) == list(range(7))
    assert visited[:7] != visited[7:]


def test_accumulation_gives_the_mean_of_its_micro_steps():
    def compute_gradient(steps):
        trainer = build_trainer("optimizer.clip_norm=1e9")
        list(trainer.update(steps))
        return trainer.model.architecture.refiner.head.weight.grad

    torch.testing.assert_close(
        compute_gradient(range(2)), (compute_gradient(range(1)) + compute_gradient(range(1, 2))) / 2
    )


def test_bf16_runs_the_network_in_bf16_and_keeps_the_state_float32():
    trainer, dtypes = build_trainer("precision=bf16"), []
    architecture = trainer.model.architecture
    architecture.refiner.stem.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    architecture.register_forward_hook(lambda _, __, state: dtypes.append(state.density_logits.dtype))
    metrics = list(trainer.update(range(1)))
    assert dtypes == [torch.bfloat16, torch.float32]
    assert 0 < metrics[-1]["optimizer/gradient_norm"] < torch.inf


@pytest.mark.parametrize("plugin", ["legacy", "evidence_residual"])
def test_one_window_is_overfitted(plugin, tmp_path):
    overrides = ["data.options.train_rooms=1", "log_every=1", "validation_windows=1"]
    core.train(core.load_config(plugin=plugin, preset="smoke", steps=60, overrides=overrides), tmp_path)
    losses = [row["loss/total"] for row in read_log(tmp_path)]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    "stop_signal", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name
)
def test_a_stopped_run_resumes_bit_for_bit(stop_signal, tmp_path):
    arguments = [
        "train",
        "--plugin",
        "evidence_residual",
        *SMALL_RUN_OPTIONS,
        "--steps",
        "61",
        "--set",
        "checkpoint_every=6",
    ]
    interrupted, uninterrupted = tmp_path / "interrupted", tmp_path / "uninterrupted"
    with subprocess.Popen(
        [COMMAND, *arguments, "--out", interrupted], stderr=subprocess.PIPE, text=True
    ) as process:
        while process.poll() is None and len(read_log(interrupted)) < 5:
            time.sleep(0.005)
        process.send_signal(stop_signal)
        message = process.communicate()[1]
    assert process.returncode != 0
    assert stop_signal == signal.SIGKILL or "--resume" in message
    assert "has not finished" in assert_cli_fails("eval", interrupted)

    assert_cli_succeeds("train", "--resume", interrupted)
    assert_cli_succeeds(*arguments, "--out", uninterrupted, "--set", "validate_every=1000")
    torch.testing.assert_close(load_run_weights(interrupted), load_run_weights(uninterrupted), rtol=0, atol=0)
    assert read_log(interrupted) == read_log(uninterrupted)


def test_the_seed_determines_the_weights_and_validation_does_not(tmp_path, legacy_run):
    assert_cli_succeeds(
        "train",
        "--preset",
        "smoke",
        "--set",
        "validate_every=2",
        "--set",
        "monitor_windows=1",
        "--out",
        tmp_path / "same",
    )
    assert_cli_succeeds("train", "--preset", "smoke", "--seed", 1, "--out", tmp_path / "other")
    torch.testing.assert_close(load_run_weights(tmp_path / "same"), load_run_weights(legacy_run), rtol=0, atol=0)
    assert any("validation/abs_rel" in row for row in read_log(tmp_path / "same"))
    assert not any(
        torch.equal(value, load_run_weights(legacy_run)[name])
        for name, value in load_run_weights(tmp_path / "other").items()
    )


def test_a_run_never_overwrites_another(legacy_run, tmp_path, monkeypatch):
    before = load_run_weights(legacy_run)
    assert "never overwrites" in assert_cli_fails("train", "--preset", "smoke", "--seed", 5, "--out", legacy_run)
    torch.testing.assert_close(load_run_weights(legacy_run), before, rtol=0, atol=0)
    monkeypatch.chdir(tmp_path)
    runs = {core.Run.create(None, core.Run(legacy_run).config, core.Registry()).path for _ in range(3)}
    assert len(runs) == 3


def test_an_invalid_config_creates_no_directory(tmp_path):
    assert "nearest is 'seed'" in assert_cli_fails(
        "train", "--set", "data.options.sed=1", "--out", tmp_path / "run"
    )
    assert not (tmp_path / "run").exists()


def test_a_resumed_run_keeps_its_settings_and_has_one_trainer(legacy_run):
    assert "cannot change 'seed'" in assert_cli_fails("train", "--resume", legacy_run, "--set", "seed=3")
    assert "takes only" in assert_cli_fails("train", "--resume", legacy_run, "--seed", 0)
    with core.Run(legacy_run).locked():
        assert "Another process" in assert_cli_fails("train", "--resume", legacy_run)


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(tmp_path, monkeypatch):
    from plugins.losses.color import ColorLoss

    forward, calls = ColorLoss.forward, iter(range(100))
    monkeypatch.setattr(
        ColorLoss,
        "forward",
        lambda s, r: core.LossOutput({"color": forward(s, r).terms["color"] / (next(calls) != 4)}),
    )
    with pytest.raises(UserError, match=r"not finite: .*loss/color"):
        core.train(core.load_config(preset="smoke", checkpoint_every=3), tmp_path)
    monkeypatch.undo()
    core.resume(tmp_path)
    assert all(value.isfinite().all() for value in load_run_weights(tmp_path).values())


def test_a_run_starts_from_the_weights_of_an_earlier_one(smoke_run, legacy_run, tmp_path):
    arguments = ("train", "--plugin", "evidence_residual", "--preset", "smoke", "--seed", 3, "--steps", 1)
    assert_cli_succeeds(
        *arguments, "--start-from", smoke_run, "--set", "optimizer.learning_rate=1e-9", "--out", tmp_path / "run"
    )
    torch.testing.assert_close(load_run_weights(tmp_path / "run"), load_run_weights(smoke_run), rtol=0, atol=1e-6)
    assert core.Run(tmp_path / "run").config.start_from == str(smoke_run)

    expected = load_run_weights(tmp_path / "run")
    for name in ("model", "checkpoint"):
        (tmp_path / f"run/{name}.safetensors").unlink()
    assert_cli_succeeds("train", "--resume", tmp_path / "run")
    torch.testing.assert_close(load_run_weights(tmp_path / "run"), expected, rtol=0, atol=0)

    assert "plugin=legacy" in assert_cli_fails(*arguments, "--start-from", legacy_run, "--out", tmp_path / "other")
    assert "not a run" in assert_cli_fails(*arguments, "--start-from", tmp_path, "--out", tmp_path / "other")
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(("metric", "best"), [("abs_rel", min), ("psnr", max)])
def test_the_best_rule_keeps_the_weights_that_validated_best(metric, best, tmp_path):
    settings = {
        "validate_every": 1,
        "monitor_windows": 1,
        "validation_windows": 1,
        "optimizer": {"learning_rate": 0.2},
    }
    report = core.train(core.load_config(preset="smoke", checkpoint_rule=f"best_{metric}", **settings), tmp_path)
    values_by_step = {
        row["step"]: row[f"validation/{metric}"] for row in read_log(tmp_path) if f"validation/{metric}" in row
    }
    assert list(values_by_step) == list(range(1, 9))
    assert report.evaluation.rows["model"][metric] == best(values_by_step.values()) != values_by_step[8]
    assert core.freeze(tmp_path)["checkpoint"] == {
        "rule": f"best_{metric}",
        "step": best(values_by_step, key=values_by_step.get),
    }
    assert "cannot change" in assert_cli_fails("train", "--resume", tmp_path, "--set", "validate_every=2")


def test_a_rule_whose_metric_is_unavailable_is_refused_before_step_0(tmp_path):
    unlabeled = core.write_capture(tmp_path / "unlabeled", core.LabelledViews(make_room_views().views))
    arguments = ("--data", unlabeled, "--set", "checkpoint_rule=best_abs_rel", "--out", tmp_path / "run")
    assert "needs abs_rel" in assert_cli_fails("train", "--preset", "smoke", *arguments)
    assert not (tmp_path / "run").exists()


def test_3d_convolutions_have_true_gradients_under_cpu_autocast():
    """oneDNN's bf16 weight gradient is wrong for a grid that is 2 deep."""
    convolution, features = Convolution(4), torch.randn(6, 2, 3, 4, 4).movedim(-1, 1)
    expected = torch.autograd.grad(convolution(features).square().sum(), convolution.weight)
    with torch.autocast("cpu", torch.bfloat16):
        output = convolution(features)
    torch.testing.assert_close(torch.autograd.grad(output.square().sum(), convolution.weight), expected)
