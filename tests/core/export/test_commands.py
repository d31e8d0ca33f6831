import json
import runpy
from importlib.util import find_spec

import attrs
import numpy as np
import pytest
import torch

import core
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.meshes import make_orbit_cameras, make_sphere_state

PLUGIN_SOURCE = """
import attrs
import core

@attrs.frozen(eq=False)
class ExternalState(core.DenseState):
    name = "external"

@core.hookimpl
def scene_state_states():
    return [ExternalState]
"""
CAMERAS = make_orbit_cameras([0, 0.5], size=(12, 16), focal=30)
needs_viser = pytest.mark.skipif(not find_spec("viser"), reason="needs the view extra")


def write_opencv_cameras(path):
    """Write `CAMERAS` as a transforms.json whose poses have OpenCV axes, which is not that format's convention."""
    frames = [{"transform_matrix": pose} for pose in CAMERAS.camera_to_world[0].tolist()]
    path.write_text(json.dumps({"w": 16, "h": 12, "fl_x": 30, "fl_y": 33, "frames": frames}))
    return path


def assert_depth_matches(state, directory):
    expected = core.render(state, CAMERAS).depth[0]
    np.testing.assert_allclose([np.load(path) for path in sorted(directory.glob("depth/*"))], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("command", "expected_output"),
    [
        (("render", "--out", "views", "--seconds", 0.1), "Video:"),
        (("export", "--out", "mesh.ply"), "vertices"),
        pytest.param(("view", "--port", 18472), "http://127.0.0.1:", marks=needs_viser),
    ],
)
def test_plugin_file_loads_an_external_representation(tmp_path, monkeypatch, command, expected_output):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "external.py").write_text(PLUGIN_SOURCE)
    state = make_sphere_state(state_type=runpy.run_path("external.py")["ExternalState"])
    core.save_state(state, "state.safetensors")
    if command[0] == "view":
        monkeypatch.setattr("core.export.viewer.Viewer.serve_forever", lambda viewer: viewer.server.stop())
    assert "--plugin-file" in assert_cli_fails(*command, "state.safetensors")
    assert expected_output in assert_cli_succeeds(*command, "state.safetensors", "--plugin-file", "external.py")


def test_cameras_may_be_a_capture_directory(sphere_path, tmp_path):
    views = core.LabelledViews(core.Views(torch.zeros(1, 2, 3, 12, 16), CAMERAS))
    capture = core.write_capture(tmp_path / "capture", views)
    assert_cli_succeeds("render", sphere_path, "--cameras", capture, "--out", tmp_path / "views", "--only", "depth")
    assert_depth_matches(core.load_state(sphere_path), tmp_path / "views")


def test_cameras_in_the_convention_of_the_state_need_the_flag(tmp_path):
    state = make_sphere_state(CAMERAS)
    core.save_state(state, tmp_path / "state.safetensors", pose_convention="opencv-c2w")
    cameras = write_opencv_cameras(tmp_path / "cameras.json")
    command = ("render", tmp_path / "state.safetensors", "--cameras", cameras, "--out", tmp_path / "views")
    assert "--pose-convention opencv-c2w" in assert_cli_fails(*command)
    assert_cli_succeeds(*command, "--pose-convention", "opencv-c2w")
    assert_depth_matches(state, tmp_path / "views")


@needs_viser
def test_viewer_refuses_another_capture(sphere_path, tmp_path):
    views = core.LabelledViews(core.Views(torch.zeros(1, 1, 3, 32, 32), make_orbit_cameras([2])))
    capture = core.write_capture(tmp_path / "capture", views)
    assert "own capture" in assert_cli_fails("view", sphere_path, "--data", capture)


@pytest.mark.parametrize("command", [("render", "--out", "views"), pytest.param(("view",), marks=needs_viser)])
def test_state_without_context_cameras_is_refused(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    core.save_state(attrs.evolve(make_sphere_state(), context_cameras=None), "state.safetensors")
    assert "context cameras" in assert_cli_fails(*command, "state.safetensors")
