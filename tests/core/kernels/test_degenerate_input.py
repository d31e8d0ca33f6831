"""Seeded property tests: kernels terminate and stay in bounds for any input, and oversized input is rejected."""

import json

import attrs
import numpy as np
import pytest
import safetensors.torch
import torch

import core
from contracts.samples import Case, sample_views
from core import UserError, Views, render
from core.stereo.plane_sweep import compute_cost_volume, compute_sgm_depth_probability
from core.stereo.source_views import select_source_views
from tests.helpers.geometry import make_camera, make_random_state
from tests.helpers.stereo import make_pyramid_level
from tests.helpers.surfels import make_surfel_grid, make_surfel_state

DEGENERATE_VALUES = (np.nan, np.inf, -np.inf, 1e30, -1e30, 1e-30, 0)
STATES = {"dense": lambda: make_random_state(1), "surfels": lambda: make_surfel_state(make_surfel_grid())}


def corrupt_last_camera(cameras, seed):
    """Write degenerate values into the last view's pose and intrinsics."""
    rng, cameras = np.random.default_rng(seed), cameras.map(torch.clone)
    for _ in range(rng.integers(1, 4)):
        matrix = (cameras.camera_to_world, cameras.intrinsics)[rng.integers(2)]
        matrix[0, -1, rng.integers(3), rng.integers(matrix.shape[-1])] = rng.choice(DEGENERATE_VALUES)
    return cameras


@pytest.mark.parametrize("kind", STATES)
def test_a_degenerate_camera_does_not_affect_other_views(kind):
    state = STATES[kind]()
    state = attrs.evolve(state, color=state.color.clone().requires_grad_())
    cameras = make_camera((0.8, 0.6, -1)).map(lambda tensor: torch.cat([tensor, tensor], 1))
    expected = render(state, cameras).rgb[:, 0]
    for seed in range(60):
        rgb = render(state, corrupt_last_camera(cameras, seed)).rgb
        torch.testing.assert_close(rgb[:, 0], expected)
        rgb.sum().backward()


def test_the_sweep_is_bounded_for_degenerate_cameras_and_depths():
    views = sample_views(Case(batch=1), 3).views.map(lambda tensor: tensor.float())
    depths = torch.tensor([1.0, 2.5, *DEGENERATE_VALUES]).expand(1, 3, -1)
    for seed in range(60):
        cost = compute_cost_volume(Views(views.images, corrupt_last_camera(views.cameras, seed)), depths)
        assert ((cost >= 0) & (cost <= 1)).all()
        assert compute_sgm_depth_probability(cost, views.images).isfinite().all()


def test_matching_is_bounded_for_degenerate_cameras_and_depths():
    views = sample_views(Case(batch=1), 3).views.map(lambda tensor: tensor.float())
    depths, source_indices = (
        torch.tensor([1.0, 2.5, *DEGENERATE_VALUES]).expand(1, 3, -1),
        select_source_views(views.cameras, torch.ones(1)),
    )
    for seed in range(30):
        cost, _ = make_pyramid_level(
            Views(views.images, corrupt_last_camera(views.cameras, seed)), source_indices
        ).match(depths.flatten(0, 1)[..., None, None])
        assert ((cost >= 0) & (cost <= 1)).all()


def list_leaf_paths(node, path=()):
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else None
    return (
        [path]
        if children is None
        else [leaf for key, child in children for leaf in list_leaf_paths(child, (*path, key))]
    )


@pytest.mark.parametrize("kind", STATES)
def test_a_modified_state_file_is_rejected_or_renders(kind, tmp_path):
    path, rng, rejected_count = tmp_path / "state.safetensors", np.random.default_rng(0), 0
    core.save_state(STATES[kind](), path)
    with safetensors.safe_open(path, "pt") as file:
        original = file.metadata()["scene_state"]
    tensors = safetensors.torch.load(path.read_bytes())
    for iteration in range(120):
        header, modified = json.loads(original), dict(tensors)
        if iteration % 2:
            leaf_paths = list_leaf_paths(header["layout"])
            *parents, key = leaf_paths[rng.integers(len(leaf_paths))]
            node = header["layout"]
            for parent in parents:
                node = node[parent]
            node[key] = (None, -1, 0, 3, 10**12, 2.5, "Views", [], {})[rng.integers(9)]
        else:
            name = rng.choice(list(tensors))
            edits = (
                lambda t: torch.atleast_1d(t)[..., 1:],
                lambda t: t[None],
                lambda t: t * np.nan,
                torch.Tensor.long,
                torch.Tensor.half,
            )
            modified[name] = edits[rng.integers(len(edits))](tensors[name]).contiguous()
        safetensors.torch.save_file(modified, path, {"scene_state": json.dumps(header)})
        try:
            state = core.load_state(path)
        except UserError:
            rejected_count += 1
        else:
            render(state, make_camera((0.8, 0.6, -1))).validate()
    assert rejected_count > 80


def test_an_oversized_rendering_is_rejected_before_allocation():
    with pytest.raises(UserError, match=r"at most .* pixels"):
        render(make_random_state(1), make_camera((0, 0, 0), size=(10**6, 10**6)))
