import signal
import sys

import cv2
import imageio_ffmpeg
import numpy as np
import pytest

import core
from core.export import build_flythrough_cameras, flythrough
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.files import compute_psnr
from tests.helpers.meshes import make_orbit_cameras, make_sphere_state


def read_video(path):
    reader = imageio_ffmpeg.read_frames(path)
    width, height = next(reader)["size"]
    return np.stack([np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader]) / 255


def test_video_is_the_color_rendering_at_the_input_size(tmp_path):
    state = make_sphere_state(make_orbit_cameras([-0.3, 0.3], size=(64, 96), focal=160))
    core.write_flythrough(state, tmp_path / "video.mp4", seconds=0.5)
    expected = core.render(state, build_flythrough_cameras(state, seconds=0.5)).rgb[0].movedim(1, -1).numpy()
    frames = read_video(tmp_path / "video.mp4")
    assert frames.shape == (12, 64, 96, 3)
    assert compute_psnr(frames, expected) > 27 > compute_psnr(frames[::-1], expected)
    np.testing.assert_allclose(frames[6, 32, [34, 62]], expected[6, 32, [34, 62]], atol=0.04)


def test_opencv_reads_panels_size_and_duration(sphere_path, tmp_path):
    flags = ("--panels", "support,rgb", "--size", "64x48", "--seconds", 0.25)
    assert_cli_succeeds("render", sphere_path, "--out", tmp_path / "-odd: name", *flags)
    video = cv2.VideoCapture(str(tmp_path / "-odd: name/flythrough.mp4"))
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (6, 24)
    frame = video.read()[1][..., ::-1] / 255
    assert frame.shape == (48, 128, 3)
    np.testing.assert_allclose(frame[24, [64 + 16, 64 + 48]], [(0, 0, 1), (1, 0, 0)], atol=0.12)


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
@pytest.mark.parametrize("size_limit", [40, 1000])
def test_failed_write_keeps_the_previous_video(tmp_path, size_limit):
    import resource

    path, state = tmp_path / "video.mp4", make_sphere_state()
    core.write_flythrough(state, path, seconds=0.25)
    previous, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
    try:
        with pytest.raises(core.UserError, match="ffmpeg could not write"):
            core.write_flythrough(state, path, seconds=0.5)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == previous


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_full_disk_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(flythrough, "ENCODER_ARGUMENTS", (*flythrough.ENCODER_ARGUMENTS, "-y"))
    (tmp_path / "video.mp4").symlink_to("/dev/full")
    error = flythrough._encode_video([np.zeros((16, 16, 3), np.uint8)], (16, 16), tmp_path / "video.mp4")
    assert "No space left on device" in error


def test_interrupt_leaves_no_file(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(flythrough, "colorize_rendering", interrupt)
    with pytest.raises(KeyboardInterrupt):
        core.write_flythrough(make_sphere_state(), tmp_path / "out/video.mp4")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--size", "big"], "WIDTHxHEIGHT"),
        (["--size", "33x32"], "must be even"),
        (["--panels", "provenance"], "`panels` must name"),
        (["--panels", "uncertainty"], "needs a state with uncertainty"),
        (["--only", "rgb"], "--only needs --cameras"),
        (["--seconds", 1, "--cameras", "cameras.json"], "exclude --cameras"),
    ],
)
def test_invalid_flags_are_refused(sphere_path, tmp_path, flags, message):
    assert message in assert_cli_fails("render", sphere_path, "--out", tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()
