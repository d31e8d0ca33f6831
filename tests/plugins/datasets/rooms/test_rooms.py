import numpy as np
import pytest
import torch

from core import DataConfig, unproject
from plugins.datasets.rooms.dataset import Rooms, RoomsConfig
from plugins.datasets.rooms.furnishing import generate_room
from plugins.datasets.rooms.rendering import render_room
from plugins.datasets.rooms.solids import BOX, CYLINDER, ELLIPSOID, SHELL_SOLID_COUNT, SOLID
from tests.helpers.geometry import make_camera
from tests.helpers.rooms import make_room_window


@pytest.mark.parametrize("kind", [BOX, ELLIPSOID, CYLINDER])
def test_depth_and_normals_satisfy_implicit_equation(kind):
    room = generate_room(np.random.default_rng(0), np.full(3, 8.0), np.zeros((1, 3)))
    half_size, center = np.array([0.8, 0.5, 0.6]), np.array([4.0, 4, 4])
    axes = make_camera((0, 0, 0), (0.9, 0.5, 0.2)).rotation[0, 0].numpy()
    solids = np.concatenate(
        [room.solids[:SHELL_SOLID_COUNT], np.array([(kind, center, half_size, axes, 0)], SOLID)]
    )
    cameras = make_camera((4, 4, 1), size=(40, 50), focal=60)
    labels = render_room(room._replace(solids=solids), cameras)

    hit_mask = labels.depth[0, 0] < 6
    np.testing.assert_allclose(labels.depth[0, 0][~hit_mask], 7, rtol=1e-6)
    assert hit_mask.sum() > 200
    local = (unproject(cameras, labels.depth)[0, 0][:, hit_mask].T - torch.tensor(center)) @ torch.tensor(axes.T)
    unit = local.requires_grad_() / torch.tensor(half_size)
    gauge = {
        BOX: unit.abs().amax(1),
        ELLIPSOID: unit.norm(dim=1),
        CYLINDER: torch.maximum(unit[:, :2].norm(dim=1), unit[:, 2].abs()),
    }[kind]
    np.testing.assert_allclose(gauge.detach(), 1, atol=1e-5)
    normal = torch.nn.functional.normalize(torch.autograd.grad(gauge.sum(), local)[0] @ torch.tensor(axes))
    np.testing.assert_allclose(labels.normal[0, 0][:, hit_mask].T, normal, atol=1e-4)


@pytest.mark.parametrize("index", range(12))
def test_every_pixel_has_depth_and_front_facing_normal(index):
    target = make_room_window(index, "train", image_size=(24, 40), context_views=1 + index).validate().target
    assert ((target.depth > 0.1) & (target.depth < 13)).all()
    directions = unproject(target.views.cameras, target.depth) - target.views.cameras.position[..., None, None]
    assert ((directions * target.normal).sum(2) < 1e-5).all()


def test_lifelike_rooms_are_valid_and_only_in_train_split():
    for index in range(60):
        window = make_room_window(index, "train", image_size=(24, 32), lifelike=True).validate()
        assert (window.target.depth > 0).all()
    for split, expect_equal in (("train", False), ("validation", True)):
        images = (
            make_room_window(0, split, image_size=(8, 8), lifelike=flag).context.images for flag in (False, True)
        )
        assert torch.equal(*images) == expect_equal


def test_rooms_differ_between_splits_indices_and_seeds():
    data = DataConfig(image_size=(8, 8))
    position_sums = [
        Rooms(data, RoomsConfig(seed=seed)).window(split, index).target.views.cameras.position.sum().item()
        for seed in (0, 1)
        for split in ("train", "validation", "test")
        for index in range(5)
    ]
    assert len(set(position_sums)) == 30


def test_baselines_and_fields_of_view_span_their_ranges():
    cameras = [make_room_window(index, image_size=(8, 8)).context.cameras for index in range(60)]
    baselines = [camera.position[0].diff(dim=0).norm(dim=1).mean().item() for camera in cameras]
    fields_of_view = [np.degrees(2 * np.arctan(4 / camera.intrinsics[0, 0, 0, 0].item())) for camera in cameras]
    assert min(baselines) < 0.1 < 0.9 < max(baselines)
    assert min(fields_of_view) < 50 < 95 < max(fields_of_view)


@pytest.mark.parametrize(
    ("split", "index", "expected_means"),
    [
        ("validation", 0, (0.397912, 0.409073, 5.212845)),
        ("validation", 7, (0.519494, 0.516904, 1.916699)),
        ("test", 3, (0.42335, 0.426846, 1.81925)),
    ],
)
def test_held_out_rooms_match_version_0_1_0(split, index, expected_means):
    window = make_room_window(index, split, image_size=(24, 32))
    tensors = window.context.images, window.target.views.images, window.target.depth
    np.testing.assert_allclose([tensor.double().mean() for tensor in tensors], expected_means, atol=2e-6)
