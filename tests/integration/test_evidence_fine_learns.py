"""A short training run fits `evidence_fine` to four rooms far better than its plane sweep alone does."""

import pytest

import core

pytestmark = pytest.mark.slow

OVERRIDES = ["data.options.train_rooms=4", "transforms.context_dropout=false", "validation_windows=1", "device=cpu"]


def train_and_evaluate(run_directory, *overrides):
    config = core.load_config(plugin="evidence_fine", preset="smoke", overrides=[*OVERRIDES, *overrides])
    core.train(config, run_directory)
    return core.evaluate(run_directory, split="train", device="cpu").evaluation.rows["model"]


def test_training_reduces_depth_and_color_error(tmp_path):
    initial = train_and_evaluate(tmp_path / "initial", "steps=1", "optimizer.learning_rate=1e-12")
    trained = train_and_evaluate(tmp_path / "trained", "steps=100", "optimizer.learning_rate=5e-3")
    # With two seeds, AbsRel fell to under a quarter and PSNR rose by 2.9 dB or more.
    assert trained["abs_rel"] < 0.5 * initial["abs_rel"]
    assert trained["psnr"] > initial["psnr"] + 1.5
