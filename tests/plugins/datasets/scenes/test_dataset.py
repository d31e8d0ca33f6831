import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch

from core import DataConfig, UserError, unproject
from plugins.datasets.scenes import KINDS
from plugins.datasets.scenes.dataset import Scenes, ScenesConfig


def make_dataset(image_size=(12, 16), context_views=4, **options):
    return Scenes(DataConfig(image_size=image_size, context_views=context_views), ScenesConfig(**options))


@pytest.mark.parametrize("kind", KINDS)
def test_windows_have_positive_depth_and_front_facing_unit_normals(kind):
    for index, (image_size, context_views) in enumerate([((12, 16), 1), ((20, 9), 4), ((8, 30), 16)]):
        window = make_dataset(image_size, context_views, kind_weights={kind: 1}).window("train", index).validate()
        target = window.target
        assert (target.depth > 0).all()
        assert (window.context_depth > 0).all()
        assert kind not in ("room", "tabletop") or window.context_depth.isfinite().all()
        torch.testing.assert_close(target.normal.norm(dim=2), target.depth.isfinite().float())
        points = unproject(target.views.cameras, torch.ones_like(target.depth))
        assert (((points - target.views.cameras.position[..., None, None]) * target.normal).sum(2) < 1e-5).all()


def test_kinds_follow_their_weights():
    dataset = make_dataset(kind_weights={"room": 3, "street": 0, "heap": 1})
    counts = Counter(dataset.get_kind("train", index) for index in range(800))
    assert counts.keys() == {"room", "heap"}
    assert counts["heap"] == pytest.approx(200, abs=40)


@pytest.mark.parametrize("baseline", [2.0, 20.0])
def test_orbit_baseline_matches_option(baseline):
    data = DataConfig(image_size=(8, 8), context_views=1, target_views=1)
    dataset = Scenes(data, ScenesConfig(kind_weights={"studio": 1}, baseline_degrees=(baseline, baseline)))
    angles = []
    for index in range(12):
        window = dataset.window("validation", index)
        positions = torch.cat([window.context.cameras.position[0], window.target.views.cameras.position[0]])
        offsets = positions - torch.tensor([0, 0, 0.12])
        angles.append(torch.cosine_similarity(*offsets, dim=0).acos().rad2deg())
    assert np.median(angles) == pytest.approx(baseline, rel=0.2)


@pytest.mark.parametrize("split", ["train", "validation"])
def test_pose_noise_rotates_only_training_context(split):
    exact, noisy = (
        make_dataset(kind_weights={"studio": 1}, pose_noise_pixels=pixels).window(split, 0) for pixels in (0, 50)
    )
    assert torch.equal(exact.context.cameras.rotation, noisy.context.cameras.rotation) == (split != "train")
    assert torch.equal(exact.context.cameras.position, noisy.context.cameras.position)
    assert torch.equal(exact.context.images, noisy.context.images)
    assert torch.equal(exact.target.views.cameras.camera_to_world, noisy.target.views.cameras.camera_to_world)


def test_altered_targets_leave_context_unchanged():
    dataset = make_dataset(kind_weights={"garden": 1})
    window, altered = dataset.window("train", 0), dataset.window_with_altered_targets("train", 0).validate()
    torch.testing.assert_close(
        dict(altered.context.named_tensors()), dict(window.context.named_tensors()), atol=0, rtol=0
    )
    assert not torch.equal(altered.target.views.images, window.target.views.images)


def test_scenes_differ_between_splits_indices_and_seeds():
    position_sums = {
        make_dataset(seed=seed, kind_weights={"studio": 1})
        .window(split, index)
        .context.cameras.position.sum()
        .item()
        for seed in (0, 1)
        for split in ("train", "validation", "test")
        for index in range(2)
    }
    assert len(position_sums) == 12


@pytest.mark.slow
def test_window_is_independent_of_cached_assets(tmp_path):
    dataset, path = make_dataset(), tmp_path / "images.npy"
    expected = [dataset.window("train", index) for index in range(20)][-1]
    program = (
        "import sys, numpy, core; from plugins.datasets.scenes.dataset import Scenes; "
        "window = Scenes(core.DataConfig(image_size=(12, 16))).window('train', 19); "
        "numpy.save(sys.argv[1], window.context.images.numpy())"
    )
    subprocess.run([sys.executable, "-c", program, path], check=True)
    np.testing.assert_array_equal(np.load(path), expected.context.images)


@pytest.mark.parametrize(
    "options",
    [
        {"kind_weights": {"rooms": 1}},
        {"kind_weights": {}},
        {"kind_weights": {"room": 2, "heap": -1}},
        {"kind_weights": {"room": float("nan")}},
        {"baseline_degrees": (0, 5)},
        {"baseline_degrees": (9, 5)},
    ],
)
def test_invalid_options_are_rejected(options):
    with pytest.raises(UserError, match=r"kind|baseline_degrees"):
        ScenesConfig(**options)
