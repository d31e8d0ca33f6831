"""Threading of the CPU kernels, and OpenMP's settings."""

import os
import subprocess
import sys

import pytest

from tests.helpers.paths import ROOT

RENDER_IN_THREADS = """
from concurrent.futures import ThreadPoolExecutor
import numba, torch, core
from tests.helpers.geometry import make_camera, make_random_state

state, cameras = make_random_state(batch=1), make_camera((0.8, 0.6, -1), size=(128, 128), focal=150)
with ThreadPoolExecutor(2) as pool:
    images = list(pool.map(lambda _: core.render(state, cameras).rgb, range(40)))
assert numba.threading_layer() == "workqueue"
assert all(torch.equal(image, images[0]) for image in images)
"""


def run_python(source, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    result = subprocess.run(
        [sys.executable, "-c", source], cwd=ROOT, env=environment | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_two_threads_render_under_the_workqueue_layer():
    run_python(RENDER_IN_THREADS, NUMBA_THREADING_LAYER="workqueue")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, "3000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, "None")],
)
def test_importing_core_bounds_the_spin_count_unless_the_user_has_set_one(variables, expected):
    source = "import os, sys, core; assert 'torch' not in sys.modules; print(os.environ.get('GOMP_SPINCOUNT'))"
    assert run_python(source, **variables) == expected
