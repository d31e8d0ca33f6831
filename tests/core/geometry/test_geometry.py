"""Projection and 3x3 matrices against OpenCV, NumPy and closed forms."""

import cv2
import numpy as np
import pytest
import torch

from core import project, unproject
from core.geometry import compute_determinant_3x3, compute_frustum_mask, invert_3x3
from core.geometry.projection import compute_relative_projections
from core.kernels import is_in_frustum
from tests.helpers.geometry import make_camera
from tests.helpers.rooms import make_room_window


def test_projection_agrees_with_opencv():
    rotation_vector, position = np.array([0.2, -0.4, 0.1]), np.array([0.5, -1.0, 0.25])
    cameras = make_camera(position, rotation_vector, size=(48, 80), focal=70)
    points = np.random.default_rng(0).normal((0, 0, 4), 0.5, (20, 3))
    expected, _ = cv2.projectPoints(
        points - position, -rotation_vector, np.zeros(3), cameras.intrinsics[0, 0].numpy(), None
    )
    actual = project(cameras, torch.from_numpy(points)[None]).place[0, 0] * torch.tensor([80, 48])
    np.testing.assert_allclose(actual, expected[:, 0], atol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_unprojected_points_project_to_pixel_centers(seed):
    rng = np.random.default_rng(seed)
    cameras = make_camera(rng.normal(size=3), rng.normal(size=3), size=(3, 5), skew=rng.uniform(-5, 5))
    depth = torch.from_numpy(rng.uniform(1, 9, (1, 1, 3, 5)))
    projection = project(cameras, unproject(cameras, depth)[:, 0].flatten(2).mT)
    assert projection.visible.all()
    torch.testing.assert_close(projection.depth, depth.flatten(2))
    np.testing.assert_allclose(projection.place[0, 0, [0, -1]], [[0.5 / 5, 0.5 / 3], [4.5 / 5, 2.5 / 3]])


def test_a_point_behind_the_camera_is_not_visible():
    points = torch.tensor([[[0, 0, 2.0], [0, 0, -2.0], [0, 0, 0]]])
    assert project(make_camera((0, 0, 0)), points).visible.flatten().tolist() == [True, False, False]


def test_relative_projection_equals_unprojection_then_projection():
    cameras = make_room_window().context.cameras
    point = unproject(cameras, torch.full((1, 4, 96, 128), 3.0))[:, 1, :, 20, 70]
    homogeneous = compute_relative_projections(cameras)[0, 1] @ torch.tensor([70.5 * 3, 20.5 * 3, 3, 1]).double()
    expected = project(cameras, point[:, None]).place[0, :, 0] * torch.tensor([128, 96])
    torch.testing.assert_close(homogeneous[:, :2] / homogeneous[:, 2:], expected)


def test_projection_keeps_its_precision_under_autocast():
    cameras = make_camera((0, 0, 0), (0.1, 0.2, 0), size=(768, 1024), focal=900).map(torch.Tensor.float)
    points = torch.tensor([[[0.731, 0.113, 2.37]]])
    with torch.autocast("cpu", torch.bfloat16):
        actual = project(cameras, points).place
    assert torch.equal(actual, project(cameras, points).place)


@pytest.mark.parametrize("seed", range(20))
def test_projection_inverts_unprojection_for_any_camera(seed):
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(1, 20, 2).tolist())
    cameras = make_camera(rng.normal(0, 1e4, 3), rng.normal(size=3), size, rng.uniform(2, 900), rng.normal())
    depth = torch.from_numpy(rng.lognormal(0, 2, (1, 1, *size)))
    projection = project(cameras, unproject(cameras, depth).flatten(3)[:, 0].mT)
    rows, columns = np.mgrid[: size[0], : size[1]] + 0.5
    np.testing.assert_allclose(
        projection.place[0, 0], np.c_[columns.ravel() / size[1], rows.ravel() / size[0]], atol=1e-5
    )
    np.testing.assert_allclose(projection.depth.flatten(), depth.flatten(), rtol=1e-6)


def test_the_torch_and_kernel_frustum_tests_agree_and_exclude_the_border():
    x, y, z = torch.cartesian_prod(
        *[torch.tensor([-2, 0, 1, 3, 6, 10, torch.nan])] * 2, torch.tensor([-1.0, 0, 2])
    ).T
    expected = [
        c > 0 and 0 < a / c < 5 and 0 < b / c < 3
        for a, b, c in zip(x.tolist(), y.tolist(), z.tolist(), strict=True)
    ]
    assert any(expected)
    assert compute_frustum_mask(x, y, z, 3, 5).tolist() == expected
    assert is_in_frustum.py_func(x.numpy(), y.numpy(), z.numpy(), 3, 5).tolist() == expected


def test_the_closed_form_inverse_and_determinant_match_numpy(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    matrices = np.random.default_rng(0).normal(size=(2, 3, 3, 3))
    np.testing.assert_allclose(invert_3x3(torch.from_numpy(matrices)), np.linalg.inv(matrices))
    np.testing.assert_allclose(compute_determinant_3x3(torch.from_numpy(matrices)), np.linalg.det(matrices))
