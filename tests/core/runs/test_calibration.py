"""A run's uncertainty counts as calibrated only if it was trained against depth labels."""

import pytest

import core
from core.io import load_tensors, save_tensors
from tests.helpers.rooms import make_room_views


@pytest.mark.parametrize("has_depth", [True, False])
def test_calibration_requires_depth_labels(tmp_path, has_depth):
    views = make_room_views()
    capture = core.write_capture(tmp_path / "capture", views if has_depth else core.LabelledViews(views.views))
    data = {"path": str(capture), "options": {"validate_frames": False}}
    run = core.train(
        core.load_config(plugin="evidence_fine", preset="smoke", steps=1, data=data), tmp_path / "run"
    ).run
    assert core.load_scene_model(run).has_calibrated_uncertainty is has_depth

    # The weights of version 0.1 have no such header entry.
    save_tensors(run / "model.safetensors", "weights", load_tensors(run / "model.safetensors", "weights")[0])
    assert core.Run(run).has_calibrated_uncertainty is has_depth


def test_an_architecture_without_uncertainty_is_not_calibrated(legacy_run):
    assert not core.Run(legacy_run).has_calibrated_uncertainty
