import json

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import core
from contracts.samples import Case, sample_views
from core.scoring.metrics import compute_depth_metrics, compute_image_metrics
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.rooms import make_room_window


def test_image_metrics_agree_with_scikit_image():
    first, second = make_room_window(image_size=(30, 40)).context.images[0, :2]
    actual = compute_image_metrics(first[None], second[None], torch.ones(1, 30, 40, dtype=torch.bool))
    pair = first.numpy(), second.numpy()
    assert actual["psnr"] == pytest.approx(peak_signal_noise_ratio(*pair, data_range=1))
    assert actual["ssim"] == pytest.approx(
        structural_similarity(*pair, win_size=11, gaussian_weights=True, data_range=1, channel_axis=0), abs=1e-6
    )


def test_depth_metrics_match_closed_forms_with_a_pixel_that_renders_no_depth():
    actual = compute_depth_metrics(torch.tensor([2.2, 3.0, 0.0]), torch.tensor([2.0, 2.0, 2.0]))
    assert actual == pytest.approx({"abs_rel": 1.6 / 3, "rmse": (5.04 / 3) ** 0.5, "delta_1.25": 1 / 3})


def test_the_constant_depth_baseline_is_the_median_of_the_truth(smoke_run):
    depth = np.stack([make_room_window(index, image_size=(24, 32)).target.depth for index in (0, 32)])
    report = core.evaluate(smoke_run, windows=2)
    assert report.evaluation.rows["constant depth"]["abs_rel"] == pytest.approx(
        np.mean(abs(np.median(depth) / depth - 1)), rel=1e-3
    )


def test_each_evaluation_gets_its_own_files(legacy_run):
    first = legacy_run / "evaluations/001/metrics.json"
    before = first.read_bytes(), first.stat().st_mtime_ns
    output = assert_cli_succeeds("eval", legacy_run, "--windows", 4)
    assert (first.read_bytes(), first.stat().st_mtime_ns) == before

    paths = dict(line.split(":", 1) for line in output.splitlines() if ":" in line)
    with open(paths["Figures"].strip()) as file:  # noqa: PTH123
        rows = json.load(file)["rows"]
    assert rows == json.loads(before[0])["rows"]
    assert list(rows) == ["model", "nearest context view", "constant depth"]
    assert f"{rows['model']['abs_rel']:.3f}" in output
    assert Image.open(paths["Picture"].strip()).width > 1000


def test_captures_train_and_evaluate_with_or_without_depth(smoke_run, tmp_path):
    views = sample_views(Case(batch=1), 9)
    labeled, unlabeled = (
        core.write_capture(tmp_path / "a", views),
        core.write_capture(tmp_path / "b", core.LabelledViews(views.views)),
    )
    assert "all, 4 windows" in (output := assert_cli_succeeds("eval", smoke_run, "--data", labeled))
    assert "abs_rel" in output
    assert "abs_rel" not in assert_cli_succeeds(
        "train", "--preset", "smoke", "--data", unlabeled, "--out", tmp_path / "run"
    )
    assert "validation, 1 windows" in assert_cli_succeeds(
        "eval", tmp_path / "run", "--data", unlabeled / "transforms.json"
    )


def test_invalid_arguments_are_reported(smoke_run, capture, tmp_path):
    assert "nearest is 'validation'" in assert_cli_fails("eval", smoke_run, "--split", "val")
    assert "no capture" in assert_cli_fails("eval", smoke_run, "--data", capture)
    assert "does not exist" in assert_cli_fails("eval", smoke_run, "--data", tmp_path / "gone")
    assert "not a run" in assert_cli_fails("eval", capture)


def test_a_portrait_capture_is_scored_at_its_own_aspect_ratio(legacy_run, tmp_path):
    window = make_room_window(image_size=(64, 48), context_views=6)
    capture = core.write_capture(tmp_path / "portrait", core.LabelledViews(window.context))
    output = assert_cli_succeeds(
        "eval", legacy_run, "--data", capture, "--set", "data.options.validate_frames=false"
    )
    # The run's image size is 24x32.
    assert "at 32x24 (height x width)" in output
