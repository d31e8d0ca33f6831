import itertools

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

import core
from core.export import build_flythrough_cameras
from core.export.camera_path import _solve_shortest_path
from tests.helpers.meshes import CENTER, make_orbit_cameras, make_sphere_state


def build_orbit_path(angles, **options):
    """Return the cameras of a path, and their positions relative to the sphere."""
    cameras = build_flythrough_cameras(make_sphere_state(make_orbit_cameras(angles)), **options).validate()
    return cameras, cameras.position[0].numpy() - CENTER


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_path_follows_an_orbit_of_300_views_once(is_shuffled):
    random = np.random.default_rng(0)
    angles = np.linspace(0, 5, 300) + random.normal(0, 0.01, 300)
    cameras, positions = build_orbit_path(random.permutation(angles) if is_shuffled else angles)
    np.testing.assert_allclose(np.linalg.norm(positions, axis=1), 0.2, rtol=0.04)
    np.testing.assert_allclose(cameras.rotation[0, :, :, 2], -positions / 0.2, atol=0.05)
    steps = np.diff(np.unwrap(np.arctan2(positions[:, 0], positions[:, 2])))
    assert np.abs(steps).sum() == pytest.approx(5, rel=0.08)
    assert abs(steps.sum()) == pytest.approx(5, rel=0.08)
    assert np.abs(steps).max() < np.radians(30) / 24
    assert np.abs(np.diff(steps)).max() < 0.15 * np.abs(steps).max()


def test_path_starts_and_stops_at_the_end_views():
    cameras, _ = build_orbit_path([0, 0.3, 0.3, 1])
    np.testing.assert_allclose(
        cameras.position[0, [0, -1]], make_orbit_cameras([0, 1]).position[0], rtol=0, atol=1e-4
    )
    angles = Rotation.from_matrix(cameras.rotation[0].numpy()).as_rotvec()[:, 1]
    assert np.diff(angles)[0] < 0.1 * np.diff(angles).max()


@pytest.mark.parametrize("angles", [[0], [0, 0, 0]])
def test_single_pose_gives_lateral_path(angles):
    cameras, positions = build_orbit_path(angles)
    assert cameras.count == 48
    np.testing.assert_allclose(np.ptp(positions, axis=0), [0.1 * 0.175, 0, 0], atol=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_order_is_near_the_shortest_of_all_permutations(seed):
    points = 10 * np.random.default_rng(seed).random((7, 2))
    distances, order = cdist(points, points), _solve_shortest_path(points)
    permutations = np.array(list(itertools.permutations(range(7))))
    assert sorted(order) == list(range(7))
    shortest = distances[permutations[:, :-1], permutations[:, 1:]].sum(1).min()
    assert distances[order[:-1], order[1:]].sum() <= 1.15 * shortest


def test_size_crops_without_stretching():
    cameras, _ = build_orbit_path([0, 1], size=(20, 64), seconds=0.5)
    assert (cameras.count, cameras.height, cameras.width) == (12, 20, 64)
    np.testing.assert_allclose(cameras.intrinsics[0, 0], [[160, 0, 32], [0, 176, 10], [0, 0, 1]])


@pytest.mark.parametrize(("size", "expected"), [((31, 45), (32, 46)), ((3000, 4000), (1248, 1664))])
def test_default_size_is_even_and_bounded(size, expected):
    cameras = build_flythrough_cameras(make_sphere_state(make_orbit_cameras([0], size=size, focal=2 * size[0])))
    assert (cameras.height, cameras.width) == expected


@pytest.mark.parametrize("options", [{"seconds": 0}, {"seconds": np.nan}, {"size": (9, 8)}, {"size": (8, 10**6)}])
def test_invalid_options_are_refused(options):
    with pytest.raises(core.UserError, match="must be"):
        build_orbit_path([0], **options)
