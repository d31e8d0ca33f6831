import numpy as np
import pytest
import torch

import core
from contracts.samples import Case, sample_views
from core.training.trainer import Trainer
from plugins.context.curriculum import Curriculum, CurriculumConfig
from plugins.context.degradation import ContextDropout, ContextNoise, DropoutConfig, NoiseConfig
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.latents import make_latent_cameras

# A pure rotation with a period of 120 frames.
PANNING_CAMERAS = make_latent_cameras(3 * np.arange(200))


def sample_contexts(targets, count=3, progress=0.0, draw_count=200, **options):
    sampler, random = Curriculum(CurriculumConfig(**options)), np.random.default_rng(0)
    return [sampler.choose(PANNING_CAMERAS, targets, count, progress, random) for _ in range(draw_count)]


@pytest.mark.parametrize(("progress", "max_gap"), [(0, 1), (0.25, 11), (0.5, 21), (1, 21)])
def test_maximum_gap_grows_over_training(progress, max_gap):
    contexts = sample_contexts([60, 61], progress=progress, last_gap=21, skip_unvisited=0)
    assert {60 - frames[-1] for frames in contexts} == set(range(1, max_gap + 1))
    assert all(np.diff(frames).tolist() == [1, 1] for frames in contexts)


def test_overlap_selection_covers_every_target():
    assert sample_contexts(
        [100, 135, 160], count=2, draw_count=1, select="overlap", skip_unvisited=0, revisit_age=999
    ) == [[15, 99]]


def test_revisits_are_oversampled_and_include_their_anchor():
    assert all(27 <= frames[0] <= 33 for frames in sample_contexts([150]))
    assert np.mean([frames is None for frames in sample_contexts([60], skip_unvisited=0.75)]) == pytest.approx(
        0.75, abs=0.08
    )


def test_short_history_is_repeated_and_empty_history_is_skipped():
    assert sample_contexts([2], count=5, draw_count=1, skip_unvisited=0) == [[0, 0, 1, 1, 1]]
    assert sample_contexts([0], draw_count=1) == [None]


def test_dropout_masks_whole_frames_and_tokens_per_sample():
    context, mask = torch.ones(400, 5, 1, 4, 6), torch.ones(400, 5, 4, 6, dtype=torch.bool)
    dropped, keep_mask = ContextDropout(DropoutConfig(frames=0.3, tokens=0.5))(
        context, mask, np.random.default_rng(0)
    )
    assert torch.equal(dropped[:, :, 0].bool(), keep_mask)
    assert torch.equal(keep_mask[..., ::2, ::2], keep_mask[..., 1::2, 1::2])
    assert keep_mask.float().mean().item() == pytest.approx(0.35, abs=0.02)
    _, keep_mask = ContextDropout(DropoutConfig(frames=1))(context, mask, np.random.default_rng(0))
    assert (keep_mask[..., 0, 0].sum(1) == 1).all()


def test_noise_has_its_std_and_masks_frames_only_above_the_threshold():
    context, mask = torch.zeros(8, 4, 3, 9, 9), torch.ones(8, 4, 9, 9, dtype=torch.bool)
    noisy, keep_mask = ContextNoise(NoiseConfig(deviation=0.1))(context, mask, np.random.default_rng(0))
    assert (noisy.std().item(), keep_mask.all()) == (pytest.approx(0.1, rel=0.05), True)
    noisy, keep_mask = ContextNoise(NoiseConfig(deviation=2, frames=0.5))(context, mask, np.random.default_rng(0))
    assert torch.equal(keep_mask, noisy[:, :, 0] == 0)


def test_batches_are_identical_after_a_resume(tmp_path):
    data = core.write_capture(tmp_path / "capture", sample_views(Case(batch=1), 24))
    overrides = [
        f"data.path={data}",
        "sampler.curriculum={last_gap: 6}",
        "transforms={context_dropout: {tokens: 0.1}, context_noise: {}}",
    ]
    config = core.load_config(plugin="evidence_residual", preset="smoke", overrides=overrides)
    report = core.train(config, tmp_path / "run")
    first, resumed = (
        Trainer(config, core.Registry()).batches,
        Trainer(core.Run(report.run).config, core.Registry()).batches,
    )
    windows = [first[step] for step in range(6)]
    torch.testing.assert_close(dict(resumed[5].named_tensors()), dict(windows[5].named_tensors()), rtol=0, atol=0)
    assert not torch.equal(windows[4].context_mask, windows[5].context_mask)
    assert "curriculum" in assert_cli_succeeds("plugins")


def test_a_sampler_needs_sequences():
    assert "needs sequences" in assert_cli_fails("train", "--preset", "smoke", "--set", "sampler.curriculum={}")
