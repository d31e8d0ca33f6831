"""The parameter-free evidence at each voxel."""

import numpy as np
import pytest
import torch
from scipy.stats import mannwhitneyu

import core
from core import Views, VolumeConfig, fit_volume, project
from core.geometry.projection import Projection
from plugins.evidence_residual.cost_volume_sampling import sample_frustum_volumes
from plugins.evidence_residual.voxel_evidence import EvidenceConfig, compute_voxel_evidence
from tests.helpers.rooms import make_room_window

GRID = VolumeConfig(shape=(24, 16, 24))


def compute_evidence(context, metric=True, **options):
    volume = fit_volume(context, torch.tensor([metric]), GRID)
    views = Views(context.images, volume.localize(context.cameras))
    projection = project(views.cameras, volume.voxel_centres())
    return compute_voxel_evidence(views, volume, projection, EvidenceConfig(**options)), projection, volume


def test_the_sampling_kernel_matches_its_reference_and_is_zero_outside_the_frustum():
    generator = torch.Generator().manual_seed(0)
    volumes, points = (
        torch.rand(2, 3, 2, 5, 7, 4, generator=generator),
        torch.rand(2, 3, 90, 3, generator=generator),
    )
    projection, slice_position = (
        Projection(points[..., :2], points[..., 2], points[..., 2] > 0.2),
        6 * points[..., 2] - 1,
    )
    actual = sample_frustum_volumes(volumes, projection, slice_position)
    torch.testing.assert_close(
        actual, core.reference_operations()(sample_frustum_volumes)(volumes, projection, slice_position)
    )
    assert torch.equal(actual.any(2), projection.visible)


def test_competing_confidence_finds_surfaces_and_per_voxel_confidence_does_worse():
    scores = {"competing": [], "per_voxel": []}
    for index in range(8):
        window = make_room_window(index)
        for method, aurocs in scores.items():
            evidence, _, volume = compute_evidence(window.context, confidence=method)
            projection = project(volume.localize(window.target.views.cameras), volume.voxel_centres())
            true_depth = core.sample_images(window.target.depth[:, :, None], projection.place)[:, :, 0] / 0.25
            distance, confidence = (
                (true_depth - projection.depth)[0, 0][projection.visible[0, 0]],
                evidence.confidence[0][projection.visible[0, 0]],
            )
            surface_confidence, distant_confidence = (
                confidence[distance.abs() < 0.5],
                confidence[distance.abs() > 1.5],
            )
            aurocs.append(
                mannwhitneyu(surface_confidence, distant_confidence).statistic
                / len(surface_confidence)
                / len(distant_confidence)
            )
    assert np.mean(scores["competing"]) > 0.8 > np.mean(scores["per_voxel"]) > 0.5


@pytest.mark.parametrize("method", ["competing", "per_voxel"])
def test_provenance_and_confidence_respect_which_views_see_a_voxel(method):
    evidence, projection, _ = compute_evidence(make_room_window(3).context, confidence=method)
    count = projection.visible.sum(1)
    assert set(count.unique().tolist()) == {0, 1, 2, 3, 4}
    assert not evidence.provenance[~projection.visible].any()
    torch.testing.assert_close(evidence.provenance.sum(1), (count > 0).float())
    assert not evidence.confidence[count < 2].any()
    assert evidence.confidence[count >= 2].max() > 0.5


def test_an_outlier_view_loses_provenance_and_color_follows_provenance():
    context = make_room_window().context
    colors = torch.tensor([[0.2, 0.4, 0.6]] * 3 + [[0.9, 0.1, 0.1]])
    evidence, projection, _ = compute_evidence(
        Views(colors[None, :, :, None, None].expand_as(context.images), context.cameras)
    )
    covisible_mask = projection.visible[0].all(0)
    assert evidence.provenance[0, 3, covisible_mask].max() < 0.1
    torch.testing.assert_close(
        evidence.color[0][:, covisible_mask], colors.T @ evidence.provenance[0][:, covisible_mask]
    )


def test_a_textureless_scene_has_low_confidence():
    context = make_room_window().context
    assert (
        compute_evidence(Views(torch.full_like(context.images, 0.5), context.cameras))[0].confidence.quantile(0.99)
        < 0.15
    )
