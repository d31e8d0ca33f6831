import math

import numpy as np
import pytest
import torch

from core import UserError, unproject
from plugins.datasets.scenes import KINDS, generate_scene
from plugins.datasets.scenes.assets.materials import MATERIAL
from plugins.datasets.scenes.assets.meshes import get_box, get_quad, get_superellipsoid
from plugins.datasets.scenes.assets.textures import TEXTURE_SIZE, load_texture
from tests.helpers.geometry import make_camera, make_rotation
from tests.helpers.scenes import make_scene


def compute_rays(cameras):
    """Return the world direction through each pixel center of the first view, scaled to unit planar depth."""
    y, x = np.mgrid[: cameras.height, : cameras.width] + 0.5
    pixels = np.stack([x, y, np.ones_like(x)], -1)
    return pixels @ np.linalg.inv(cameras.intrinsics[0, 0].numpy()).T @ cameras.rotation[0, 0].numpy().T


def test_plane_that_extends_behind_camera_has_closed_form_depth_below_horizon():
    cameras = make_camera((3, -2, 1.5), (-1.7, 0.3, -0.2), size=(30, 41), focal=25, skew=2)
    labels = make_scene((get_quad(), (0, 0, 0), 1e5)).render_radiance(cameras)
    ray_z = compute_rays(cameras)[..., 2]
    is_ground = ray_z < 0
    assert 0.2 < is_ground.mean() < 0.8
    np.testing.assert_allclose(labels.depth[0, 0], np.where(is_ground, -1.5 / ray_z, np.inf), rtol=1e-6)
    np.testing.assert_allclose(labels.normal[0, 0], np.array([0, 0, 1])[:, None, None] * is_ground, atol=1e-7)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("is_inside", [False, True])
def test_box_depth_matches_slab_method(seed, is_inside):
    rotation, half_size = make_rotation(seed).numpy(), np.array([0.9, 0.5, 0.7])
    center = np.array([0.1, -0.1, 0.2 if is_inside else 3])
    cameras = make_camera((0, 0, 0), size=(31, 40), focal=40)
    depth = make_scene((get_box(), center, half_size, rotation)).render_radiance(cameras).depth[0, 0]
    crossings = (center @ rotation + half_size * np.array([[-1], [1]])) / (compute_rays(cameras) @ rotation)[
        :, :, None
    ]
    near, far = crossings.min(2).max(2), crossings.max(2).min(2)
    np.testing.assert_allclose(depth, np.where(near < far, far if is_inside else near, np.inf), rtol=1e-6)


def test_sphere_depth_lies_between_circumscribed_and_inscribed_spheres():
    cameras = make_camera((0, 0, -4), size=(30, 30), focal=45)
    depth = make_scene((get_superellipsoid(24), (0, 0, 0), 1)).render_radiance(cameras).depth
    radii = unproject(cameras, depth)[0, 0].norm(dim=0)[depth[0, 0].isfinite()]
    assert len(radii) > 400
    assert math.cos(math.pi / 48) ** 2 <= radii.min() <= radii.max() <= 1 + 1e-6


def test_shared_edges_through_pixel_centers_leave_no_crack():
    cameras = make_camera((0, 0, -2), size=(9, 9), focal=2)
    cameras.intrinsics[..., 1, 1] = 2
    tiles = [(x, y, 0) for x in range(-5, 6, 2) for y in range(-5, 6, 2)]
    assert (make_scene((get_quad(), tiles, 1)).render_radiance(cameras).depth == 2).all()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("coverage", [0.2, 0.4, 0.6, 0.8])
def test_edge_pixel_radiance_equals_its_coverage(axis, coverage):
    cameras = make_camera((0, 0, -1), size=(4, 4), focal=1)
    cameras.intrinsics[..., 1, 1] = 1
    center = np.eye(3)[axis] * (coverage - 10)
    radiance = make_scene((get_quad(), center, 10)).render_radiance(cameras).views.images[0, 0, 0]
    np.testing.assert_allclose(radiance.T if axis else radiance, [[1, 1, coverage, 0]] * 4, atol=1e-6)


def test_lambertian_plane_is_dark_only_in_projected_shadow():
    direction = np.array([0.6, 0, 0.8])
    instances = (get_quad(), (0, 0, 0), 20), (get_quad(), 10 * direction, 1)
    scene = make_scene(*instances, light_direction=direction, light=2, ambient=0.25)
    cameras = make_camera((0, 0, 3), (math.pi, 0, 0), size=(40, 40), focal=25)
    labels = scene.render_radiance(cameras)
    distance, radiance = unproject(cameras, labels.depth)[0, 0, :2].abs().amax(0), labels.views.images[0, 0, 0]
    np.testing.assert_allclose(radiance[distance < 0.85], 0.25, atol=1e-5)
    np.testing.assert_allclose(radiance[distance > 1.25], 0.25 + 2 * 0.8, atol=1e-5)


def test_minified_texture_approximates_supersampled_rendering():
    materials = np.zeros(1, MATERIAL)
    materials["color"], materials["palette"], materials["has_pattern"] = 0.5, 0.1 * np.eye(3), True
    materials["textures"], materials["frequencies"] = load_texture("dead_leaves", 0), 1
    scene = make_scene((get_quad(), (0, 0, 0), 50), materials=materials)
    cameras = make_camera((0, 0, -1), (0.3, 0.2, 0.4), size=(24, 24), focal=TEXTURE_SIZE / 10)
    radiance = scene.render_radiance(cameras).views.images[0, 0]
    supersampled = scene.render_radiance(cameras.resized(24 * 15, 24 * 15)).views.images[0, 0]
    expected, point_sampled = torch.nn.functional.avg_pool2d(supersampled, 15), supersampled[:, 7::15, 7::15]
    assert (radiance - expected).abs().mean() < 0.6 * (point_sampled - expected).abs().mean()


@pytest.mark.parametrize("kind", KINDS)
def test_rasterized_depth_equals_ray_cast_depth(kind):
    scene, cameras = generate_scene(kind, 1, 1, (36, 48))
    distances = scene.cast_rays(cameras.position[0, 0], torch.from_numpy(compute_rays(cameras)))
    np.testing.assert_allclose(scene.render_radiance(cameras).depth[0, 0], distances, rtol=3e-6)


def test_visibility_accounts_for_occlusion_and_frustum():
    scene = make_scene((get_quad(), (0, 0, 2), 0.2), (get_quad(), (0, 0, 4), 9))
    expected = {
        (0, 0, 1): True,
        (0.1, 0, 2): True,
        (0.39, 0, 4): False,
        (0.41, 0, 4): True,
        (0.41, 0, 4.01): False,
        (1, 0, 4): False,
        (0, 0, -1): False,
    }
    is_visible = scene.compute_visibility(torch.tensor(list(expected)), make_camera((0, 0, 0)))
    assert is_visible.tolist() == [list(expected.values())]


def test_batched_cameras_are_rejected():
    cameras = make_camera((0, 0, -1)).map(lambda tensor: torch.cat([tensor, tensor]))
    with pytest.raises(UserError, match="batch size 1, got 2"):
        make_scene((get_quad(), (0, 0, 0), 1)).render_radiance(cameras)
