"""Per-view depth of whole captures."""

import pytest
import torch

import core
from core import Views
from plugins.datasets.scenes import generate_capture
from plugins.evidence_fine import architecture as architecture_module
from plugins.evidence_fine.pyramid import WorkingSizes, resize_maps
from tests.helpers.rooms import make_room_window
from tests.helpers.stereo import CASCADE_OPTIONS, make_fine_model, transform_world

BOTH_NETWORKS = pytest.mark.parametrize("options", [{}, CASCADE_OPTIONS], ids=["single scale", "cascade"])


@pytest.fixture(scope="module")
def views():
    return make_room_window(3, image_size=(48, 64), context_views=6).context


def make_architecture(options):
    return make_fine_model(weight_scale=0.03, **options | {"image_pixels": 48 * 64}).architecture


@BOTH_NETWORKS
def test_each_view_is_encoded_once_whatever_the_chunk_size(options, views, monkeypatch):
    architecture, chunk_sizes, progress = make_architecture(options), [], []
    expected = architecture.estimate_depth(views).validate()
    monkeypatch.setattr(architecture_module, "CPU_CHUNK_PIXELS", 4 * expected.depth[0, 0].numel())
    architecture.aggregation.register_forward_hook(lambda _, __, logits: chunk_sizes.append(len(logits)))
    actual = architecture.estimate_depth(views, advance=lambda: progress.append(1))
    assert (chunk_sizes, len(progress)) == ([4, 2], 6)
    for (_, first), (_, second) in zip(actual.named_tensors(), expected.named_tensors(), strict=True):
        assert (first - second).abs().mean() < 1e-3 * second.mean()


@BOTH_NETWORKS
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_depth_scales_with_the_units_and_ignores_the_world_frame(scale, options, views):
    architecture = make_architecture(options)
    expected = architecture.estimate_depth(views)
    actual = architecture.estimate_depth(Views(views.images, transform_world(views.cameras, scale, (3, -2, 1))))
    assert (actual.depth / scale / expected.depth - 1).abs().mean() < 2e-3
    assert (actual.confidence - expected.confidence).abs().mean() < 2e-3


@BOTH_NETWORKS
@pytest.mark.parametrize("indices", [[0], [0, 0], [0, 1], [0] * 5], ids=str)
def test_few_or_repeated_views_give_valid_maps(indices, options, views):
    maps = make_architecture(options).estimate_depth(views.select(indices)).validate()
    assert maps.depth.shape[1] == len(indices)
    assert (maps.confidence.max() > 0.1) == (len(set(indices)) > 1)


@BOTH_NETWORKS
def test_masked_pixels_have_no_confidence_and_give_none(options, views):
    architecture, valid_mask = make_architecture(options), torch.ones(1, 2, 48, 64, dtype=torch.bool)
    valid_mask[:, 0, :, :32] = False
    confidence = architecture.estimate_depth(views.select([0, 1]), valid_mask=valid_mask).confidence
    assert not confidence[0, 0, :, : confidence.shape[-1] // 2 - 2].any()
    assert confidence[0, 0].max() > 0.1
    valid_mask[:, 0] = False
    assert not architecture.estimate_depth(views.select([0, 1]), valid_mask=valid_mask).confidence.any()


@pytest.mark.parametrize(("size", "level_count"), [((256, 384), 1), ((512, 768), 2), ((1536, 1024), 3)])
def test_cascade_doubles_up_to_the_input_size(size, level_count):
    sizes = WorkingSizes.for_cascade(*size, 96 * 128)
    assert (sizes.output, len(sizes.refinements)) == (size, level_count)
    assert [size[1] // width for _, width in sizes.refinements] == [2**n for n in range(level_count, 0, -1)]


def test_cascade_runs_its_shared_refinement_on_every_level():
    views = make_room_window(image_size=(128, 192), context_views=2).context
    assert make_fine_model(**CASCADE_OPTIONS).architecture.estimate_depth(views).validate().depth.shape == (
        1,
        2,
        128,
        192,
    )


@pytest.mark.slow
def test_pretrained_weights_beat_the_plane_sweep():
    truth = generate_capture("garden", 1, 24, (144, 192)).map(lambda tensor: tensor[:, :5])
    maps = core.load_scene_model("pretrained", device="cpu").architecture.estimate_depth(truth.views).validate()
    mask = truth.depth.isfinite()
    error, base_error = (
        (resize_maps(depth, (144, 192)) / truth.depth).log().abs()[mask] for depth in (maps.depth, maps.base_depth)
    )
    assert error.median() < 0.7 * base_error.median()
    assert error.mean() < 0.8 * base_error.mean()
