"""`core view` in headless Chromium. Screenshots stay in the test's temporary directory."""

import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch

import core
from core.records.rendering import SUPPORT_COLORS
from tests.helpers.browser import open_page
from tests.helpers.files import compute_psnr, read_png
from tests.helpers.meshes import make_orbit_cameras, make_sphere_state

pytestmark = pytest.mark.slow

# The control panel covers the columns to the right of `CANVAS_WIDTH`.
HEIGHT, WIDTH, CANVAS_WIDTH = 400, 1000, 660


@contextmanager
def run_viewer(*arguments):
    command = [Path(sys.executable).with_name("core"), "view", *arguments, "--port", "18471"]
    # A shell starts background jobs with SIGINT ignored, and children inherit that.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=restore_sigint) as process:
        try:
            yield next(line for line in process.stdout if line.startswith("Open ")).split()[1]
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=60) == 0
        finally:
            process.kill()


def wait_for_screenshot(page, path, predicate):
    for _ in range(60):
        page.screenshot(path=path)
        if predicate(read_png(path)[:, :CANVAS_WIDTH, :3]):
            return
        page.wait_for_timeout(500)
    pytest.fail(f"The viewer never showed the expected image: see {path}")


def compute_color_fraction(image, color):
    return (np.abs(image - color).max(-1) < 0.12).mean()


def select_measurement(page, previous, name):
    page.locator(f"input[value='{previous}']:visible").click()
    page.get_by_role("option", name=name, exact=True).click()


def test_viewer_shows_renderings_legends_and_input_images(tmp_path):
    # The third camera is behind the sphere, and visible beside it from the first.
    cameras = make_orbit_cameras([0, 0.2, 2.4], focal=50)
    state = make_sphere_state(cameras)
    core.save_state(state, tmp_path / "state.safetensors")
    green_images = torch.tensor([0.0, 1, 0]).view(1, 1, 3, 1, 1).expand(1, 3, 3, 32, 32)
    capture = core.write_capture(tmp_path / "capture", core.LabelledViews(core.Views(green_images, cameras)))

    def matches_rendering(index):
        focal_length = cameras.intrinsics[0, index, 1, 1] * HEIGHT / cameras.height
        intrinsics = torch.tensor([[focal_length, 0, WIDTH / 2], [0, focal_length, HEIGHT / 2], [0, 0, 1]])
        camera = attrs.evolve(
            cameras.select([index]), intrinsics=intrinsics[None, None], height=HEIGHT, width=WIDTH
        )
        expected = core.render(state, camera).rgb[0, 0].movedim(0, -1)[:, :CANVAS_WIDTH].numpy()
        return lambda image: compute_psnr(image, expected) > 35

    with run_viewer(tmp_path / "state.safetensors", "--data", capture) as url, open_page(WIDTH, HEIGHT) as page:
        assert url.startswith("http://127.0.0.1:")
        page.goto(url)
        # Without a GPU, a notification about software rendering covers part of the canvas.
        page.add_style_tag(content=".mantine-Notifications-root {display: none}")
        wait_for_screenshot(
            page, tmp_path / "frustum.png", lambda image: compute_color_fraction(image, (0, 1, 0)) > 1e-4
        )
        page.get_by_role("checkbox").last.click()
        wait_for_screenshot(page, tmp_path / "first_view.png", matches_rendering(0))
        page.get_by_label("Go to view").fill("2")
        wait_for_screenshot(page, tmp_path / "third_view.png", matches_rendering(2))
        page.get_by_label("Go to view").fill("0")

        select_measurement(page, "rgb", "support")
        wait_for_screenshot(
            page,
            tmp_path / "support.png",
            lambda image: all(
                compute_color_fraction(image, 0.6 * np.array(color) / 255 + 0.4 / 3) > 0.01
                for color in SUPPORT_COLORS[1:]
            ),
        )
        assert "Triangulated" in page.inner_text("#legend")
        assert page.eval_on_selector("#legend", "legend => legend.scrollWidth <= legend.clientWidth")

        select_measurement(page, "support", "depth")
        page.wait_for_function("document.querySelector('#legend').innerText.includes('Planar depth')")
        near, _, far = map(float, page.locator("#legend span").all_inner_texts())
        assert 0.168 < near < far < 0.22

        select_measurement(page, "depth", "rgb")
        page.get_by_role("slider").press("End")
        page.get_by_role("slider").press("ArrowLeft")
        wait_for_screenshot(
            page,
            tmp_path / "threshold.png",
            lambda image: (
                compute_color_fraction(image, (1, 0, 0)) > 0.01 and not compute_color_fraction(image, (0, 0, 1))
            ),
        )
        assert not page.errors
        assert not page.external_urls
