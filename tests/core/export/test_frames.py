import json

import attrs
import matplotlib
import numpy as np
import pytest

import core
from core.export import frames as frames_module
from core.records.rendering import SUPPORT_COLORS
from core.rendering import renderer
from tests.helpers.files import read_png
from tests.helpers.meshes import make_frames, make_orbit_cameras, make_sphere_state

CAMERAS = make_orbit_cameras([0, 0.4, 3], size=(20, 30), focal=50)
FRAMES = make_frames(CAMERAS)


@pytest.fixture
def state():
    return make_sphere_state(make_orbit_cameras([-0.1, 0.1]))


def read_files(directory):
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*.*")}


@pytest.mark.parametrize("max_tile_values", [2**24, 26 * 200, 26 * 20], ids=["whole", "rows", "segments"])
def test_files_equal_the_rendering(state, tmp_path, monkeypatch, max_tile_values):
    camera = make_orbit_cameras([1.2], size=(10, 30), focal=50)
    expected = core.render(state, camera, renderer.list_measurements(state))
    monkeypatch.setattr(renderer, "MAX_TILE_VALUES", max_tile_values)
    core.render_to_folder(state, make_frames(camera), tmp_path)
    np.testing.assert_allclose(
        read_png(tmp_path / "rgb/0000.png"), expected.rgb[0, 0].movedim(0, -1), atol=0.6 / 255
    )
    for name, values in expected.named_tensors():
        if name != "rgb":
            array = np.load(tmp_path / name / "0000.npy")
            assert array.dtype == np.float32
            np.testing.assert_allclose(
                array, values[0, 0].movedim(0, -1) if array.ndim == 3 else values[0, 0], 1e-4, 1e-3
            )
    previews = {path.relative_to(tmp_path / "preview").as_posix() for path in tmp_path.glob("preview/*/*")}
    assert previews == {f"{name}/0000.png" for name in ("depth", "normal", "opacity", "confidence", "support")}
    assert [path.name for path in tmp_path.glob("rgb/*")] == ["0000.png"]


def test_previews_follow_the_recorded_color_maps(state, tmp_path):
    frames = FRAMES[:1] + make_frames(make_orbit_cameras([0], distance=0.3))
    core.render_to_folder(state, frames, tmp_path, ["depth", "support"])
    near, far = json.loads((tmp_path / "render.json").read_text())["depth_limits"]
    assert (near, far) == pytest.approx((0.17, 0.3), abs=0.015)
    for stem in ("0000", "0001"):
        depth, support = (np.load(tmp_path / name / f"{stem}.npy") for name in ("depth", "support"))
        expected = matplotlib.colormaps["turbo"](np.log(far / depth[depth > 0]) / np.log(far / near))[:, :3]
        np.testing.assert_allclose(read_png(tmp_path / f"preview/depth/{stem}.png")[depth > 0], expected, atol=0.04)
        assert set(support.flat) == {0, 1, 2}
        expected = np.array(SUPPORT_COLORS)[support.astype(int)] / 255
        np.testing.assert_array_equal(read_png(tmp_path / f"preview/support/{stem}.png"), expected)


def test_provenance_of_many_views_is_written_only_on_request(tmp_path):
    state = make_sphere_state(make_orbit_cameras(np.linspace(0, 1, 17), size=(8, 8), focal=20))
    core.render_to_folder(state, FRAMES[:1], tmp_path)
    assert not (tmp_path / "provenance").exists()
    core.render_to_folder(state, FRAMES[:1], tmp_path, ["provenance"])
    assert np.load(tmp_path / "provenance/0000.npy").shape == (20, 30, 17)


def test_selected_measurements_keep_the_others(state, tmp_path):
    core.render_to_folder(state, FRAMES, tmp_path, ["rgb"])
    core.render_to_folder(state, FRAMES, tmp_path, ["depth"])
    assert len(list(tmp_path.glob("rgb/*"))) == len(list(tmp_path.glob("depth/*"))) == 3


def test_second_rendering_leaves_no_stale_files(state, tmp_path):
    core.render_to_folder(state, FRAMES, tmp_path)
    core.render_to_folder(attrs.evolve(state, evidence=None), FRAMES[:1], tmp_path)
    assert {path.stem for path in tmp_path.rglob("0*")} == {"0000"}
    assert not list(tmp_path.glob("confidence/*"))


def test_renderings_of_different_inputs_are_not_mixed(state, tmp_path):
    core.render_to_folder(state, FRAMES, tmp_path, ["rgb"])
    previous, other_state = read_files(tmp_path), attrs.evolve(state, color=1 - state.color)
    for arguments in ((state, FRAMES[::-1]), (other_state, FRAMES)):
        with pytest.raises(core.UserError, match="another state or other cameras"):
            core.render_to_folder(*arguments, tmp_path, ["depth"])
    assert read_files(tmp_path) == previous
    core.render_to_folder(other_state, FRAMES, tmp_path, ["rgb"])
    assert read_files(tmp_path)["rgb/0000.png"] != previous["rgb/0000.png"]


def test_user_file_is_not_replaced(state, tmp_path):
    core.render_to_folder(state, FRAMES, tmp_path, ["rgb"])
    (tmp_path / "depth").mkdir()
    (tmp_path / "depth/0000.npy").write_text("user data")
    core.render_to_folder(state, FRAMES, tmp_path, ["rgb"])
    previous = read_files(tmp_path)
    with pytest.raises(core.UserError, match="not written by"):
        core.render_to_folder(state, FRAMES, tmp_path)
    assert read_files(tmp_path) == previous


def test_interrupt_keeps_the_previous_rendering(state, tmp_path, monkeypatch):
    core.render_to_folder(state, FRAMES, tmp_path, ["rgb"])
    previous, write_frame = read_files(tmp_path), frames_module._write_frame

    def write_frame_and_interrupt(*arguments):
        write_frame(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(frames_module, "_write_frame", write_frame_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        core.render_to_folder(state, FRAMES[::-1], tmp_path, ["rgb"])
    assert read_files(tmp_path) == previous


def test_oversized_camera_is_refused(state, tmp_path):
    with pytest.raises(core.UserError, match="the limit is"):
        core.render_to_folder(state, make_frames(make_orbit_cameras([0], size=(9000, 9000), focal=9000)), tmp_path)
