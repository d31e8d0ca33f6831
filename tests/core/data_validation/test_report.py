import numpy as np
import pytest

import core
from tests.helpers.captures import edit_images, edit_matrices, make_transform, write_textured_capture
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.files import read_png


@pytest.fixture
def room(tmp_path):
    return write_textured_capture(tmp_path / "room")


def build_command(directory, *options):
    return ("data", "check", directory, "--out", directory.parent / "cameras.png", *options)


def test_capture_is_described_and_plotted_and_a_wrong_frame_is_named(room):
    edit_matrices(room, lambda matrix: matrix @ make_transform((4, 0, 0)), [2])
    output = assert_cli_succeeds(*build_command(room, "--metric"))
    for heading in ("frames", "left out", "intrinsics", "poses", "scale", "overlap", "volume", "depth labels"):
        assert f"\n{heading} " in output
    assert "images/0002.png (pose contradicts the images" in output
    assert read_png(room.parent / "cameras.png").std() > 0.02


def test_wrong_convention_fails_until_the_flag_is_given(room):
    edit_matrices(room, np.linalg.inv)
    assert "--pose-convention opengl-w2c" in assert_cli_fails(*build_command(room))
    assert_cli_succeeds(*build_command(room, "--pose-convention", "opengl-w2c"))


def test_metric_scene_outside_the_volume_is_a_problem(room):
    edit_matrices(room, lambda matrix: np.column_stack([matrix[:, :3], [*(15 * matrix[:3, 3]), 1]]))
    assert "cameras and the volume do not match" in core.check_data(room, metric=True).problems[0]


def test_plot_never_replaces_an_input_image(room):
    content = (image := room / "images/0000.png").read_bytes()
    (room / ".scene-state").unlink()
    assert "0000.png" in assert_cli_fails("data", "check", room, "--out", image)
    assert image.read_bytes() == content


def test_every_unreadable_image_is_named_and_blank_images_are_no_problem(capture):
    assert "no feature matches" in assert_cli_succeeds(*build_command(edit_images(capture, np.zeros_like)))
    (capture / "images/0000.png").unlink()
    for name in ("0001.png", "0003.png"):
        (path := capture / "images" / name).write_bytes(path.read_bytes()[:50])
    output = assert_cli_fails(*build_command(capture))
    assert all(text in output for text in ("0001.png", "0003.png", "no image file: 1; unreadable: 2"))


def test_data_set_reports_its_splits(hypersim):
    facts = core.check_data(hypersim, scenes=1).facts
    assert (facts["train"], facts["holdout"]) == ("4 windows", "sealed")
    assert facts["official train"] == "2 scenes, 4 windows"
