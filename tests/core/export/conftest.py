import pytest

import core
from tests.helpers.meshes import make_orbit_cameras, make_sphere_state


@pytest.fixture
def sphere_path(tmp_path):
    """A state file of the sphere, with two context views from -z."""
    core.save_state(make_sphere_state(make_orbit_cameras([-0.1, 0.1])), tmp_path / "sphere.safetensors")
    return tmp_path / "sphere.safetensors"
