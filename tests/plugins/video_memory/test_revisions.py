"""The training step of new runs, and that of runs whose config has no `revision`."""

import attrs
import pytest
import torch

import core
from core.randomness import fork_seeded_rng
from core.training.batches import Batches
from plugins.losses.anchor_consistency import AnchorConsistency
from plugins.video_memory.config import VideoConfig
from plugins.video_memory.flow_model import DEPTH_CHECK_COUNT
from plugins.video_memory.model import VideoMemory
from tests.helpers.paths import ROOT

pytest.importorskip("diffusers", reason="the video extra is not installed")

OVERRIDES = ["transforms.context_dropout={frames: 0, tokens: 0.3, patch: 6}", "batch_size=1"]


@pytest.fixture(scope="module")
def batches():
    config = core.load_config(plugin="video_memory", preset="smoke", overrides=OVERRIDES)
    return Batches.from_config(config, core.Registry())


def denoise_window(window, revision, weight=1.0):
    with fork_seeded_rng(0, 0, "test"):
        model = VideoMemory(VideoConfig(layers=2, revision=revision))
        return model.denoise(window, torch.tensor([0.5]), {"context"}, weight=torch.tensor([weight]))


def test_new_runs_have_revision_2_and_released_runs_revision_1(batches):
    assert batches.config.options["revision"] == 2
    assert core.Run(ROOT / "tests/fixtures/release_0_1/video_memory/finished").load_model().config.revision == 1


def test_token_dropout_leaves_the_remaining_latents_unchanged(batches):
    record, undropped = (denoise_window(source[0], 2) for source in (batches, attrs.evolve(batches, transforms=[])))
    keep_mask = record.context_mask[:, :, None].expand_as(record.context)
    assert 0.5 < keep_mask.float().mean() < 0.9
    assert torch.equal(record.context[keep_mask], undropped.context[keep_mask])


def test_revision_1_encodes_the_zeroed_images(batches):
    zeroed_images = attrs.evolve(batches, keeps_dropped_pixels=False)[0].context.images
    expected = VideoMemory().codec.encode(zeroed_images, chunk=False).transpose(1, 2)
    assert torch.equal(denoise_window(batches[0], 1).context, expected)


@pytest.mark.parametrize(("revision", "ratio"), [(1, 1), (2, 3)])
def test_schedule_weight_applies_to_the_anchor_loss_from_revision_2(batches, revision, ratio):
    loss = AnchorConsistency(AnchorConsistency.Config(distance=10, degrees=180))
    plain, weighted = (loss(denoise_window(batches[0], revision, weight)).terms[loss.name] for weight in (1.0, 3.0))
    assert (weighted / plain).item() == pytest.approx(ratio)


def test_training_refuses_depth_in_centimeters():
    batches, model = (
        Batches.from_config(core.load_config(plugin="video_memory"), core.Registry()),
        VideoMemory(VideoConfig(revision=2)),
    )

    def run_steps():
        for step in range(DEPTH_CHECK_COUNT):
            window = batches[step]
            target = attrs.evolve(window.target, depth=100 * window.target.depth)
            model(attrs.evolve(window, target=target, context_depth=100 * window.context_depth), {"context"})

    with pytest.raises(core.ContractError, match="not in the units of the poses"):
        run_steps()
