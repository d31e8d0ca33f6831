"""View graphs: source selection, per-view depth ranges and warping."""

import numpy as np
import pytest
import torch

import core
from contracts.samples import Case, sample_views
from plugins.evidence_fine import source_selection
from plugins.evidence_fine.pyramid import ImagePyramid
from plugins.evidence_fine.source_selection import build_per_view_range_graph, select_sources
from tests.helpers.geometry import make_camera
from tests.helpers.stereo import concatenate_cameras, make_view_graph


def make_cameras(positions, yaws=None):
    poses = zip(positions, yaws or [0] * len(positions), strict=True)
    cameras = [make_camera(position, (0, yaw, 0), size=(36, 48), focal=45) for position, yaw in poses]
    return concatenate_cameras(*cameras).map(torch.Tensor.float)


def build_wall_graph(positions, frequency=2.0):
    """Return the graph of cameras that face a textured wall at z = 3, and their true depths."""
    cameras = make_cameras(positions)
    depth = 3 - cameras.position[..., 2]
    points = core.unproject(cameras, depth[..., None, None].expand(-1, -1, 36, 48))[0].movedim(1, -1)
    waves = (points @ (frequency * torch.randn(3, 24, generator=torch.manual_seed(0)))).sin()
    images = (0.5 + 0.08 * waves.unflatten(-1, (3, 8)).sum(-1)).movedim(-1, 1)
    return build_per_view_range_graph(cameras, ImagePyramid(images), 100.0), depth[0]


def test_warping_at_the_true_depth_finds_the_true_depth_of_the_sources():
    truth = sample_views(Case(batch=2), 3)
    graph, depth = make_view_graph(truth.views.cameras.map(torch.Tensor.float)), truth.depth.flatten(0, 1)
    values, source_depth, mask = graph.warp_sources(depth[:, None], depth)
    assert 0.4 < mask.float().mean() < 1
    torch.testing.assert_close(values[:, :, 0][mask], source_depth[mask], rtol=0.01, atol=0)


def test_sources_are_neither_duplicates_nor_facing_away():
    positions = [(0.0, 0, 0), (0.001, 0, 0), (0.3, 0, 0), (0.3, 0, 0), (-0.3, 0, 0), (0, 0.3, 0), (0.301, 0, 0)]
    sources = select_sources(make_cameras(positions, [0, 0, np.pi, 0, 0, 0, 0]), torch.full((1, 7), 3.0))
    assert sorted(sources.indices[0, 0].tolist()) in ([3, 4, 5], [4, 5, 6])
    assert sources.mask[0, 0].all()
    assert not sources.mask[0, 2].any()


def test_selection_does_not_depend_on_the_block_size(monkeypatch):
    cameras = make_cameras(np.random.default_rng(0).normal(0, 0.4, (20, 3)).tolist())
    expected = select_sources(cameras, torch.full((1, 20), 3.0))
    monkeypatch.setattr(source_selection, "MAX_BLOCK_PAIRS", 1)
    torch.testing.assert_close(select_sources(cameras, torch.full((1, 20), 3.0)), expected)


def test_dense_video_gets_sources_with_a_useful_baseline():
    positions = torch.cat([torch.zeros(40), 0.01 * torch.arange(60)])
    graph, _ = build_wall_graph([(x, 0, 0) for x in positions.tolist()])
    assert (positions[graph.source_indices] - positions[:, None]).abs().amax(1).min() > 0.2
    assert graph.typical_depth.flatten().tolist() == pytest.approx([3] * 100, rel=0.25)


def test_each_view_has_its_own_typical_depth():
    depths = (0.8 * 1.12 ** torch.arange(16)).tolist()
    graph, expected = build_wall_graph([(0.1 * z * (-1) ** index, 0, 3 - z) for index, z in enumerate(depths)], 3.0)
    torch.testing.assert_close(graph.typical_depth.flatten(), expected, rtol=0.3, atol=0)


@pytest.mark.parametrize("count", [1, 3, 6])
def test_coincident_cameras_get_the_default_depth(count):
    graph, _ = build_wall_graph([(0.5, 0, 0)] * count)
    assert graph.typical_depth.flatten().tolist() == [100] * count
