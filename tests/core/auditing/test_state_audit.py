"""`core audit STATE`."""

import json

import attrs
import pytest
import torch

import core
from core.auditing import Verdict
from core.auditing.coverage import compute_contributions
from core.auditing.viewpoints import ORBIT_AXES, ORBIT_DEGREES, compute_orbit_pose
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.rooms import make_room_views
from tests.helpers.support import make_exact_state


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A portrait capture of six frames, and a state of its first four with exact depth."""
    directory, views = tmp_path_factory.mktemp("state_audit"), make_room_views(count=6, size=(64, 48))
    capture = core.write_capture(directory / "capture", views)
    names = [frame.name for frame in core.open_capture(capture).frames]
    state, path = (
        make_exact_state(views.map(lambda tensor: tensor[:, :4]), confidence=0),
        directory / "state.safetensors",
    )
    core.save_state(state, path, frames=names[:4], left_out={names[4]: "its pose is wrong"})
    return path, capture, names


def test_state_is_audited_at_its_own_size_on_the_frames_that_it_lacks(files):
    path, capture, names = files
    output = assert_cli_succeeds("audit", path, "--data", capture)
    content = json.loads(path.with_name("state_audit").joinpath("audit.json").read_text())
    assert (content["image_sizes"], content["held_out_frames"]) == ([[64, 48]], [names[5]])
    coverage, results = content["coverage"], content["findings"]
    assert coverage["contributions"] == pytest.approx(dict.fromkeys(names[:4], 0.25))
    assert coverage["left_out"] == {names[4]: "its pose is wrong"}
    assert (
        coverage["support"]["input views"]["unobserved"]
        < 0.02
        < coverage["support"]["new viewpoints"]["unobserved"]
    )
    assert results["input_coverage"]["figures"]["psnr"] > 25
    assert results["completion_gain"]["figures"]["unseen_share"] == pytest.approx(
        coverage["support"]["held-out views"]["unobserved"]
    )
    assert results["support"]["figures"]["observed"] < 0.05 < results["support"]["figures"]["unobserved"]
    assert "target_bypass" not in results
    assert "4 of 5 frames contribute; 1 left out" in output


def test_suggested_pose_has_the_reported_support(files, tmp_path):
    result, state = core.audit(files[0], out=tmp_path, windows=2), core.load_state(files[0])
    assert result.findings["support"].verdict is Verdict.NOT_RUN
    suggestion = result.coverage.suggestion
    index = next(index for index, name in enumerate(files[2]) if suggestion.description.endswith(name))
    pose = torch.tensor(suggestion.camera_to_world, dtype=torch.float64)[None, None]
    support = core.render(
        state, attrs.evolve(state.context_cameras.select([index]), camera_to_world=pose), ["support"]
    )
    assert (support.support == 0).float().mean() == pytest.approx(suggestion.unobserved_fraction, abs=1e-3)


@pytest.mark.parametrize(
    ("direction", "axis", "sign"),
    [("to the left of", 0, -1), ("to the right of", 0, 1), ("above", 1, -1), ("below", 1, 1)],
)
def test_orbit_moves_in_the_named_direction_and_keeps_the_pivot(direction, axis, sign):
    pose = compute_orbit_pose(torch.eye(4).double(), 2.0, ORBIT_AXES[direction])
    assert pose[axis, 3] == pytest.approx(2 * sign * torch.tensor(ORBIT_DEGREES).deg2rad().sin())
    assert (pose[:3, 3] + 2 * pose[:3, 2]).tolist() == pytest.approx([0, 0, 2])


def test_sparse_and_dense_provenance_give_the_same_contributions(files):
    state = core.load_state(files[0])
    state = attrs.evolve(state, density_logits=torch.linspace(-3, 0, state.radius.shape[1])[None])
    weights, indices = state.evidence.provenance.max(1, keepdim=True)
    sparse = attrs.evolve(
        state, evidence=attrs.evolve(state.evidence, provenance=weights, provenance_indices=indices)
    )
    assert compute_contributions(sparse) == pytest.approx(compute_contributions(state))
    assert compute_contributions(state) == sorted(set(compute_contributions(state)))


def test_wrong_inputs_are_refused_and_nothing_is_written(files, tmp_path):
    path, output_directory = files[0], tmp_path / "audit"
    for name, count, expected in (("other", 6, "other poses"), ("short", 2, "lacks")):
        capture = core.write_capture(tmp_path / name, make_room_views(index=1, count=count))
        assert expected in assert_cli_fails("audit", path, "--data", capture, "--out", output_directory)
    assert "apply to a run" in assert_cli_fails("audit", path, "--split", "train", "--out", output_directory)
    assert "missing.safetensors" in assert_cli_fails("audit", tmp_path / "missing.safetensors")
    assert not output_directory.exists()

    (tmp_path / "report.html").write_text("mine")
    assert "not written by scene-state" in assert_cli_fails("audit", path, "--out", tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"
