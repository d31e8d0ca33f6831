import attrs
import numpy as np
import pytest
import torch
import trimesh

import core
from core.export import depth_fusion, poisson
from tests.helpers.meshes import CENTER, RADIUS, make_orbit_cameras, make_sphere_state
from tests.helpers.surfels import FACING, SOURCE, TILTED, make_surfel_grid, make_surfel_state, pattern


@attrs.frozen(eq=False)
class UnmeshedState(core.DenseState):
    """A representation without a mesher of its own."""

    def extract_mesh(self, *, whole=False):
        return None


def to_trimesh(surface, origin=0):
    return trimesh.Trimesh(surface.vertices - origin, surface.faces, process=False)


def test_orbit_gives_one_closed_sphere():
    cameras = make_orbit_cameras(np.arange(8) * np.pi / 4, size=(48, 48), focal=130)
    # Four more views, rotated about x, see the poles.
    poses = cameras.camera_to_world[:, :8:2].clone()
    axes = torch.tensor([[0.0, 1, 0], [-1, 0, 0], [0, 0, 1]]).double()
    poses[..., :3, :3] = axes @ poses[..., :3, :3]
    poses[..., :3, 3] = (poses[..., :3, 3] - torch.tensor(CENTER)) @ axes.T + torch.tensor(CENTER)
    cameras = attrs.evolve(cameras.select([0] * 12), camera_to_world=torch.cat([cameras.camera_to_world, poses], 1))
    surface = core.extract_surface(make_sphere_state(cameras, UnmeshedState))
    mesh = to_trimesh(surface, CENTER)
    radii = np.linalg.norm(mesh.vertices, axis=1)
    np.testing.assert_allclose(radii, RADIUS, atol=0.0025)
    assert mesh.is_watertight
    assert mesh.body_count == 1
    assert mesh.volume == pytest.approx(4 / 3 * np.pi * radii.mean() ** 3, rel=0.02)
    right_mask, left_mask = mesh.vertices[:, 0] > 0.015, mesh.vertices[:, 0] < -0.015
    assert surface.confidence[right_mask].min() > 0.9 > 0.1 > surface.confidence[left_mask].max()
    assert np.median(surface.support[right_mask]) == 2
    assert np.median(surface.support[left_mask]) == 1


def test_plane_seen_twice_is_meshed_once_and_trimmed():
    state = make_surfel_state(make_surfel_grid(), make_surfel_grid())
    surface = core.extract_surface(attrs.evolve(state, context_cameras=SOURCE.select([0, 0])))
    mesh = to_trimesh(surface)
    errors = np.abs(mesh.vertices @ TILTED.numpy() / (3 * TILTED[2].item()) - 1)
    assert np.quantile(errors, 0.9) < 5e-3
    assert errors.max() < 2e-2
    assert np.quantile(mesh.face_normals @ TILTED.numpy(), 0.01) > 0.9
    assert np.abs(surface.colors - pattern(torch.from_numpy(surface.vertices)).numpy()).mean() < 0.02
    corners = make_surfel_grid()[0].T[[0, 79, -1, -80]].numpy()
    assert mesh.area == pytest.approx(trimesh.Trimesh(corners, [[0, 1, 2], [0, 2, 3]]).area, rel=0.12)
    assert surface.confidence is surface.support is None


@pytest.mark.parametrize("background", [[], [make_surfel_grid(FACING, 200, lambda points: points[0] > 60)]])
def test_backdrop_and_sky_are_not_meshed(background):
    state = make_surfel_state(make_surfel_grid(FACING, 3, lambda points: points[0] < 0.5), *background)
    vertices = core.extract_surface(state).vertices
    np.testing.assert_allclose(vertices[:, 2], 3, rtol=0.03)
    assert vertices[:, 0].max() < 0.7


def test_small_component_is_removed():
    large, medium, small = (trimesh.creation.icosphere(subdivisions) for subdivisions in (4, 2, 0))
    mesh = large + medium + small
    surface = poisson.trim_surface(
        core.Surface(mesh.vertices, mesh.faces, mesh.vertices, None), mesh.vertices[:, 0] < 2
    )
    assert len(surface.faces) == len(large.faces) + len(medium.faces)
    np.testing.assert_array_equal(surface.colors, surface.vertices)


def test_trimming_opens_large_holes_only():
    mesh = trimesh.creation.icosphere(4)
    height = mesh.vertices[:, 2]
    surface = core.Surface(mesh.vertices, mesh.faces, mesh.vertices, None)
    vertices = poisson.trim_surface(surface, (height > -0.5) & (height < 0.98)).vertices
    assert len(vertices) == (height > -0.5).sum()
    assert vertices[:, 2].max() == pytest.approx(1)


def test_cell_limit_bounds_mesh_size(monkeypatch):
    state = make_surfel_state(make_surfel_grid())
    vertex_count = len(core.extract_surface(state).vertices)
    monkeypatch.setattr(poisson, "MAX_OCCUPIED_CELLS", 1500)
    assert len(core.extract_surface(state).vertices) < min(2000, vertex_count / 2)


def test_transparent_state_is_refused():
    state = make_surfel_state(make_surfel_grid())
    with pytest.raises(core.UserError, match="no surface"):
        core.extract_surface(attrs.evolve(state, density_logits=state.density_logits - 15))


def test_solver_failure_is_reported(monkeypatch):
    monkeypatch.setattr(poisson, "SOLVER_SCRIPT", "raise MemoryError('std::bad_alloc')")
    with pytest.raises(core.UserError, match="failed: MemoryError: std::bad_alloc"):
        core.extract_surface(make_surfel_state(make_surfel_grid()))


def test_views_average_depth_errors_and_refute_floaters(monkeypatch):
    """Five views see the plane z = 3. The first renders it 2% too far, with a floater at z = 2."""
    poses = torch.eye(4).double().repeat(1, 5, 1, 1)
    poses[0, :, 0, 3] = torch.tensor([0, -0.02, 0.02, -0.04, 0.04])
    cameras = attrs.evolve(SOURCE.select([0] * 5), camera_to_world=poses)

    def render_view(state, camera, names):
        depth = torch.full((1, 1, camera.height, camera.width), 3.0)
        if not camera.position.any():
            depth *= 1.02
            depth[..., 20:35, 30:50] = 2
        return core.Rendering(rgb=torch.zeros(1, 1, 3, *depth.shape[2:]), depth=depth, opacity=depth * 0 + 1)

    monkeypatch.setattr(depth_fusion, "render", render_view)
    state = attrs.evolve(make_surfel_state(make_surfel_grid(FACING)), context_cameras=cameras)
    depth = state.volume.to_world(depth_fusion.fuse_rendered_depth(state).position[None])[0, :, 2]
    assert depth.min() > 2.99
    assert depth.quantile(0.99) < 3.03
