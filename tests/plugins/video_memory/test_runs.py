"""Video runs through the command line: evaluation, dashboards, the ablation and the stand-alone example."""

import json
import re
import shutil
import subprocess
import sys

import attrs
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from contracts.samples import Case, sample_views
from core import Run
from plugins.datasets.video_segments.scenes import SegmentsConfig
from plugins.video_memory.ablation.rows import Row, build_combined_rows
from plugins.video_memory.ablation.table import build_table, compute_crossed_interval
from plugins.video_memory.config import VideoConfig
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.paths import ROOT

pytest.importorskip("diffusers", reason="the video extra is not installed")

# Gradients are always clipped at this norm, so a head that shared it would change the denoiser.
TINY_OVERRIDES = (
    "data.image_size=[12,18]",
    "options.sampling_steps=1",
    "validation_windows=1",
    "optimizer.clip_norm=0.001",
)


def train_video_run(output_directory, *changes):
    settings = (f"--set={change}" for change in (*TINY_OVERRIDES, *changes))
    assert_cli_succeeds(
        "train", "--plugin", "video_memory", "--preset", "smoke", "--steps", 4, "--out", output_directory, *settings
    )
    return output_directory


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_video_run(tmp_path_factory.mktemp("video") / "run")


def test_the_uncertainty_term_leaves_the_denoiser_identical(run, tmp_path):
    plain = train_video_run(tmp_path / "plain", "losses.retrieval_uncertainty=false")
    weights, plain_weights = (load_file(path / "model.safetensors") for path in (run, plain))
    different = {name.split(".")[1] for name in weights if not torch.equal(weights[name], plain_weights[name])}
    assert different == {"error_head"}
    assert "um_spearman" not in assert_cli_succeeds("eval", plain, "--windows", 1)
    assert "mse" in assert_cli_succeeds("compare", run, plain, "--out", tmp_path / "plot.png")


def test_evaluation_gives_every_protocol_repeatably_and_logs_heat_maps(run):
    assert_cli_succeeds("eval", run, "--windows", 1)
    first, *_, last = (
        json.loads(path.read_text())["rows"] for path in sorted(run.glob("evaluations/*/metrics.json"))
    )
    assert first == last
    assert {"model, no context", "copy the anchor", "model: replay", "model: 360 degree loop"} <= first.keys()
    assert first["model"]["psnr"] == pytest.approx(-10 * np.log10(first["model"]["mse"]))
    images = EventAccumulator(str(run / "tensorboard")).Reload().Tags()["images"]
    assert set(images) == {"validation/um", "validation/reprojection_confidence"}


def test_all_retrieval_methods_train_in_one_run(tmp_path):
    losses = ("reweight_hard", "anchor_consistency", "contrastive_readout", "readout_attention")
    losses += ("reprojection_weight", "reprojection_confidence")
    others = ("sampler.curriculum={}", "transforms.context_dropout={}", "transforms.context_noise={}")
    run = train_video_run(tmp_path / "run", *(f"losses.{name}={{}}" for name in losses), *others)
    assert any(name.startswith("losses.contrastive_readout") for name in load_file(run / "model.safetensors"))
    logged = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert logged["reprojection_weight/depth_frames"] == 1
    assert logged["loss/readout_attention"] > 0


def test_missing_extra_is_named_by_train_and_check(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    assert "pip install '.[video]'" in assert_cli_fails(
        "train", "--plugin", "video_memory", "--out", tmp_path / "run"
    )
    assert "needs the 'video' extra" in assert_cli_succeeds("check", "video_memory")


@pytest.mark.slow
def test_weights_and_biases_offline(tmp_path, monkeypatch):
    pytest.importorskip("wandb", reason="the wandb extra is not installed")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    run = train_video_run(tmp_path / "run", "wandb_project=memory")
    logs = list(run.glob("wandb/offline-run-*/*.wandb"))
    assert {log.stem for log in logs} == {f"run-{(run / 'wandb_id').read_text()}"}
    assert any(b"loss/denoising" in log.read_bytes() for log in logs)
    image_names = {
        path.name.split("_0_")[0] for path in run.glob("wandb/offline-run-*/files/media/images/validation/*")
    }
    assert image_names == {"um", "reprojection_confidence"}
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "Figures:" in assert_cli_succeeds("eval", run, "--windows", 1)


def test_interval_over_seeds_alone_equals_the_t_interval():
    by_seed = np.array([0.1, 0.4, 0.2])
    mean, half_width = compute_crossed_interval(by_seed[:, None] + np.zeros(5))
    assert (mean - half_width, mean + half_width) == pytest.approx(
        tuple(stats.ttest_1samp(by_seed, 0).confidence_interval())
    )
    assert compute_crossed_interval(np.ones((1, 5))) == (1, None)


@pytest.mark.parametrize("seed_std", [0, 0.1, 1])
def test_intervals_have_nominal_coverage(seed_std):
    random = np.random.default_rng(0)
    draws = seed_std * random.normal(size=(400, 3, 1)) + random.normal(size=(400, 1, 40))
    intervals = np.array([compute_crossed_interval(draw) for draw in draws + 0.5 * random.normal(size=draws.shape)])
    assert np.mean(np.abs(intervals[:, 0]) <= intervals[:, 1]) > 0.9


def test_validation_chooses_the_best_row_and_test_reports_it():
    def make_runs(validation, test):
        def make_rows(mse):
            scenes = {scene: {"mse": mse, "psnr": -10 * np.log10(mse), "ssim": 0.5} for scene in "ab"}
            return dict.fromkeys(("model", "model, no context", "copy the anchor"), scenes)

        return [{"validation": make_rows(validation), "test": make_rows(test)}] * 2

    scores = {
        "baseline": make_runs(0.02, 0.02),
        "chosen": make_runs(0.01, 0.03),
        "best_on_test": make_runs(0.03, 0.01),
    }
    references = {"baseline": "baseline", "chosen": "baseline", "best_on_test": "chosen"}
    table = build_table(scores, references, steps=1, identical=True)
    assert table.best == "chosen"
    assert table.rows["chosen"].mse_change_percent == pytest.approx((50, 0))
    assert table.rows["best_on_test"].psnr_change == pytest.approx((10 * np.log10(3), 0))


def test_combinations_exclude_mutually_exclusive_rows():
    errors = {"a_hard": 1, "a_precision": 2, "b": 3, "f_attention": 4, "spatial_baseline": 5, "uncertainty": 6}
    errors |= {"baseline": 6, "c": 7}
    combined = build_combined_rows({name: Row({"losses": {name: {}}}) for name in errors}, errors)
    assert list(combined) == ["a_hard+b", "a_hard+b+f_attention"]
    assert combined["a_hard+b"].changes == {"losses": {"a_hard": {}, "b": {}}}


def test_ablation_refuses_a_foreign_table_before_training(tmp_path):
    (tmp_path / "table.md").write_text("notes")
    assert "not written by scene-state" in assert_cli_fails("ablate", tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("table.md", "notes")]


@pytest.mark.slow
def test_the_ablation_resumes_to_the_same_table_and_refuses_other_settings(tmp_path):
    settings = (f"--set={change}" for change in (*TINY_OVERRIDES, "steps=2", "batch_size=1"))
    command = ("ablate", tmp_path, "--steps", 2, "--seeds", 1, "--windows", 2, *settings)
    assert "identical to the baseline's" in assert_cli_succeeds(*command)
    configs = {path.parent.name: Run(path).config for path in tmp_path.glob("*/seed_0")}
    assert [list(configs[row].enabled("losses")) for row in ("baseline", "uncertainty", "b_anchor")] == [
        ["denoising"],
        ["denoising", "retrieval_uncertainty"],
        ["denoising", "anchor_consistency"],
    ]
    assert configs["f_attention"].losses["readout_attention"]["weight"] == 0.02
    unchanged = {"losses": {}, "sampler": {}, "transforms": {}, "options": {}}
    assert all(
        attrs.evolve(c, **unchanged) == attrs.evolve(configs["baseline"], **unchanged) for c in configs.values()
    )
    table, reused_weights = (tmp_path / "table.json").read_text(), tmp_path / "b_anchor/seed_0/model.safetensors"
    modification_time = reused_weights.stat().st_mtime_ns
    shutil.rmtree(tmp_path / "a_hard")
    for name in ("model.safetensors", "revisits.json"):
        (tmp_path / "f_attention/seed_0" / name).unlink()
    assert_cli_succeeds(*command)
    assert ((tmp_path / "table.json").read_text(), reused_weights.stat().st_mtime_ns) == (table, modification_time)
    assert "other settings of steps" in assert_cli_fails(*command, "--steps", 3)
    assert "other settings of options" in assert_cli_fails(*command, "--set", "options.shift=2")


@pytest.mark.slow
def test_the_accelerate_example_learns():
    pytest.importorskip("accelerate", reason="the video extra is not installed")
    command = [sys.executable, ROOT / "examples/accelerate_loop.py", "--steps", "60"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    errors, uncertainty, coverage = np.array(re.findall(r"=(\S+)", output), float).reshape(-1, 3).T
    assert errors[-1] < 0.6 * errors[0]
    assert uncertainty[-1] < 0.5 * uncertainty[0]
    assert coverage.min() > 0.8


def test_the_manual_generates_video_and_lists_every_option(run, tmp_path, monkeypatch):
    page = (ROOT / "docs/video.md").read_text(encoding="utf-8")
    assert all(
        f"`{field.name}`" in page for config in (VideoConfig, SegmentsConfig) for field in attrs.fields(config)
    )
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "outputs/video")
    views = sample_views(Case(), 10).views
    scope = {"past": views.select([0, 1]), "cameras": views.cameras.select(range(2, 10))}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], scope)
    assert scope["frames"].shape == (2, 8, 3, 15, 21)
