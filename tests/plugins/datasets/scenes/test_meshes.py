import math

import numpy as np
import pytest
import trimesh

from plugins.datasets.scenes.assets import shapes, vegetation
from plugins.datasets.scenes.assets.meshes import get_box, get_cylinder, get_superellipsoid, get_torus


@pytest.mark.parametrize(
    ("mesh", "expected_volume", "tolerance"),
    [
        (get_box(), 8, 1e-6),
        (get_box((1, 0)), 4, 1e-6),
        (get_cylinder(6), 3 * math.sqrt(3), 1e-6),
        (get_cylinder(48, 0), 2 * math.pi / 3, 0.005),
        (get_superellipsoid(24), 4 * math.pi / 3, 0.01),
        (get_superellipsoid(24, 4), 8 * math.gamma(1.25) ** 3 / math.gamma(1.75), 0.01),
        (get_torus(), 2 * math.pi**2 * 0.75 * 0.25, 0.12),
    ],
)
def test_closed_primitives_are_watertight_with_closed_form_volume(mesh, expected_volume, tolerance):
    solid = trimesh.Trimesh(mesh.vertices[:, :3].round(6), mesh.triangles)
    assert mesh.is_closed
    assert solid.is_volume
    assert solid.volume == pytest.approx(expected_volume, rel=tolerance)


def test_sculptures_are_outward_facing_and_some_have_holes():
    random = np.random.default_rng(0)
    meshes = [shapes.sample_sculpture(random, 24) for _ in range(12)]
    solids = [trimesh.Trimesh(mesh.vertices[:, :3], mesh.triangles, process=False) for mesh in meshes]
    assert all(solid.is_winding_consistent and solid.volume > 0 for solid in solids)
    assert any(solid.is_watertight and solid.euler_number <= 0 for solid in solids)


@pytest.mark.parametrize(
    "sample_mesh",
    [
        *(shapes.sample_vessel, shapes.sample_wire, shapes.sample_height_field, shapes.sample_lattice),
        *(vegetation.sample_plant, vegetation.sample_branches, vegetation.sample_grass),
        lambda random: vegetation.sample_crown(random, 100),
    ],
)
def test_sampled_meshes_fill_unit_cube(sample_mesh):
    random = np.random.default_rng(0)
    for _ in range(8):
        vertices = sample_mesh(random).vertices
        assert np.isfinite(vertices).all()
        np.testing.assert_allclose([vertices[:, :3].min(0), vertices[:, :3].max(0)], [[-1] * 3, [1] * 3], atol=1e-6)
