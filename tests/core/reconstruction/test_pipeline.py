"""`core reconstruct`, from its refusals to a whole run on images alone."""

import shutil

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import IFD, Base
from scipy.spatial.transform import Rotation

import core
from core.captures import stack_poses
from core.io import pycolmap_process
from core.reconstruction.pipeline import compute_flythrough_size
from core.registry import open_capture
from plugins.datasets.scenes import generate_capture
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds

needs_pycolmap = pytest.mark.skipif(
    not pycolmap_process.is_pycolmap_installed(), reason="pycolmap is not installed"
)


def write_noise_image(path, seed=0):
    path.parent.mkdir(exist_ok=True)
    noise = np.random.default_rng(seed).integers(0, 256, (24, 32), np.uint8)
    Image.fromarray(noise).resize((128, 96), Image.Resampling.BICUBIC).save(path)


@pytest.mark.parametrize(
    ("size", "expected"), [((1247, 1662), (1080, 1438)), ((3840, 2160), (1920, 1080)), ((255, 384), (254, 384))]
)
def test_flythrough_fits_1080p(size, expected):
    assert compute_flythrough_size(*size) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "does not exist"),
        (["images/0.png"], "not a capture, a directory of photographs"),
        (["images", "--video-frames", 10], "applies to a video"),
        (["images", "--pose-convention", "opencv-c2w"], "applies to a capture with poses"),
        (["images", "--max-pixels", 0], "`max_pixels` must be in"),
        (["images", "--held-out", -1], "`held_out` must be in"),
        (["images", "--flythrough-seconds", "nan"], "`flythrough_seconds` must be in"),
        (["out/capture"], "would replace the input"),
        pytest.param(["images"], "at least 3 readable, distinct images, got 1", marks=needs_pycolmap),
    ],
)
def test_invalid_input_is_refused_without_output(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_noise_image(tmp_path / "images/0.png")
    assert message in assert_cli_fails("reconstruct", *arguments, "--out", "out")
    assert not (tmp_path / "out").exists()


def test_missing_pycolmap_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(pycolmap_process, "find_spec", lambda name: None)
    write_noise_image(tmp_path / "0.png")
    assert "needs pycolmap" in assert_cli_fails("reconstruct", tmp_path, "--out", tmp_path / "out")


def test_foreign_output_is_kept(capture, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/mesh.glb").write_text("foreign")
    assert "mesh.glb exists and was not written" in assert_cli_fails(
        "reconstruct", capture, "--out", tmp_path / "out"
    )
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["foreign"]


def test_capture_is_rewritten_only_if_its_images_change(capture, tmp_path, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    def get_first_status():
        return assert_cli_fails("reconstruct", capture, "--out", tmp_path / "out").splitlines()[0]

    monkeypatch.setattr("core.reconstruction.pipeline.encode", interrupt)
    assert get_first_status() == "Stage capture: running"
    poses = [stack_poses(open_capture(path).frames) for path in (capture, tmp_path / "out/capture")]
    np.testing.assert_array_equal(*poses)
    assert get_first_status() == "Stage capture: up to date"
    Image.new("RGB", (64, 48)).save(capture / "images/0000.png")
    assert get_first_status() == "Stage capture: running"


@needs_pycolmap
def test_images_without_overlap_get_advice(tmp_path):
    for index in range(3):
        write_noise_image(tmp_path / f"{index}.png", index)
    output = assert_cli_fails("reconstruct", tmp_path, "--out", tmp_path / "out")
    assert "Only 0 of 3 images could be posed" in output
    assert "overlap by 70%" in output


@pytest.mark.slow
@needs_pycolmap
def test_images_alone_give_the_true_poses_and_every_output(tmp_path, caplog):
    true_frames = open_capture(
        core.write_capture(tmp_path / "truth", generate_capture("tabletop", 0, 16, (192, 256)))
    ).frames
    source, out = tmp_path / "private_directory", tmp_path / "private_output"
    write_noise_image(source / "unrelated.png")
    for frame in true_frames:
        exif = Image.Exif()
        exif[Base.Make], exif[Base.Orientation] = "private_make", 6 if frame.number % 2 else 1
        exif.get_ifd(IFD.Exif)[Base.FocalLengthIn35mmFilm] = round(frame.lens.intrinsics[0, 0] * 43.267 / 320)
        with Image.open(frame.image) as image:
            stored = image.rotate(90, expand=True) if frame.number % 2 else image
            stored.save(source / f"{frame.number}.jpg", exif=exif, quality=95)
    options = ("--max-pixels", 96 * 128, "--refine-steps", 30, "--flythrough-seconds", 0.25)

    output = assert_cli_succeeds("reconstruct", source, "--out", out, *options)

    assert "Left out 1 (not posed): unrelated.png" in caplog.text
    assert "Working size: 128x96" in output
    assert float(output.partition("Held-out PSNR: ")[2].split()[0]) > 17
    actual, expected = stack_poses(open_capture(out / "capture").frames), stack_poses(true_frames)
    offsets = Rotation.from_matrix(expected[:, :3, :3] @ actual[:, :3, :3].swapaxes(1, 2))
    assert np.degrees((offsets * offsets.mean().inv()).magnitude()).max() < 1
    positions = [offsets.mean().apply(actual[:, :3, 3]), expected[:, :3, 3]]
    positions = [(values - values.mean(0)) / np.linalg.norm(values.std(0)) for values in positions]
    np.testing.assert_allclose(*positions, atol=0.03)
    # The generated world has +z up, and the estimated one +y.
    assert offsets.mean().apply([0, 1, 0])[2] > np.cos(np.radians(5))
    names = {"capture", "state.safetensors", "splats.ply", "mesh.glb", "flythrough.mp4", "report.html"}
    assert {path.name for path in out.iterdir()} == {*names, ".stages", ".scene-state"}
    assert not [path for path in out.rglob("*") if path.is_file() and b"private_" in path.read_bytes()]

    (out / "splats.ply").unlink()
    moved = shutil.move(out, tmp_path / "moved")
    resumed = assert_cli_succeeds("reconstruct", source, "--out", moved, *options).splitlines()
    assert [line for line in resumed if line.endswith("running")] == ["Stage splats: running"]
    assert resumed[-1] == output.splitlines()[-1]
