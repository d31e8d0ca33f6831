import re

import numpy as np
import pytest
import torch

import core
from plugins.datasets.scenes import KINDS, generate_capture, generate_scene
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.paths import ROOT


def get_surface_points(labels, view):
    is_surface = labels.depth[0, view].isfinite()
    points = core.unproject(labels.views.cameras, labels.depth.nan_to_num(posinf=1))[0, view]
    return points[:, is_surface].T, labels.views.images[0, view][:, is_surface]


@pytest.mark.parametrize("kind", KINDS)
def test_neighboring_frames_overlap_and_agree_in_color_at_true_depth(kind):
    arguments = kind, 0, 2, (60, 80)
    capture, (scene, cameras) = generate_capture(*arguments).validate(), generate_scene(*arguments)
    points, colors = get_surface_points(capture, 0)
    is_visible = scene.compute_visibility(points, cameras)
    assert is_visible[0].float().mean() > 0.999
    assert is_visible[1].float().mean() > 0.5

    x, y, z = cameras.intrinsics[0, 1] @ cameras.rotation[0, 1].T @ (points - cameras.position[0, 1]).T

    def compute_color_error(dx, dy):
        grid = torch.stack([(x / z + dx) / 40 - 1, (y / z + dy) / 30 - 1], -1).float()[None, None]
        sampled = torch.nn.functional.grid_sample(capture.views.images[:, 1], grid, "bilinear", "border", False)
        return (sampled[0, :, 0] - colors)[:, is_visible[1]].abs().mean()

    assert compute_color_error(0, 0) < 0.7 * compute_color_error(1, 1)
    assert compute_color_error(0, 0) < min(
        compute_color_error(*shift) for shift in 0.25 * np.vstack([np.eye(2), -np.eye(2)])
    )


@pytest.mark.parametrize("kind", KINDS)
def test_capture_trajectory_is_smooth(kind):
    cameras = generate_scene(kind, 0, 36, (8, 8))[1].validate()
    steps = cameras.position[0].diff(dim=0).norm(dim=1)
    cosines = ((cameras.rotation[0, 1:] * cameras.rotation[0, :-1]).sum((1, 2)) - 1) / 2
    assert steps.max() < 2 * steps.min()
    assert cosines.clamp(max=1).acos().rad2deg().max() < 15


def test_capture_is_independent_of_thread_count():
    thread_count = torch.get_num_threads()
    try:
        captures = [
            (torch.set_num_threads(count), generate_capture("studio", 0, 4, (16, 16)))[1] for count in (1, 3)
        ]
    finally:
        torch.set_num_threads(thread_count)
    torch.testing.assert_close(*(dict(capture.named_tensors()) for capture in captures), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "gardn"}, "garden"),
        ({"seed": -1}, "`seed`"),
        ({"frame_count": 0}, "`frame_count`"),
        ({"frame_count": 10**9}, "`frame_count`"),
        ({"image_size": (7, 100)}, "`image_size`"),
        ({"image_size": (4096, 4096)}, "pixels"),
    ],
)
def test_invalid_capture_arguments_are_rejected(arguments, message):
    with pytest.raises(core.UserError, match=message):
        generate_capture(**arguments)


def test_generate_command_writes_readable_capture_and_keeps_existing_files(tmp_path):
    directory = tmp_path / "new capture"
    command = "data", "generate", directory, "--kind", "studio", "--frames", 3, "--size", 32, 24, "--seed", 2
    assert_cli_succeeds(*command)
    expected = generate_capture("studio", 2, 3, (32, 24))
    loaded = core.load_labelled_views(core.open_capture(directory).frames, (32, 24))
    torch.testing.assert_close(loaded.views.images, expected.views.images)
    torch.testing.assert_close(loaded.views.cameras.camera_to_world, expected.views.cameras.camera_to_world)
    is_surface = expected.depth.isfinite()
    assert torch.equal(loaded.depth.isfinite() & (loaded.depth > 0), is_surface)
    torch.testing.assert_close(loaded.depth[is_surface], expected.depth[is_surface])
    assert "not empty" in assert_cli_fails(*command)


def test_documented_example_runs_and_table_matches_kinds():
    page = (ROOT / "docs/scenes.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], scope := {})
    assert scope["is_visible"].any(0).float().mean() > 0.999
    for name, (weight, (low, high)) in KINDS.items():
        assert re.search(rf"\| `{name}` \|.*\| {low} to {high} \| {weight:.2f} \|", page)
