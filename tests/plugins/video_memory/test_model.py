"""The video model: its schedule, codecs, conditioning, sampler and pretrained weights."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

from contracts.samples import Case, sample_window
from core import Cameras, DataConfig, UserError, Views, reprojection_confidence
from core.geometry.projection import compute_pixel_centers
from core.randomness import fork_seeded_rng
from core.records import concatenate_records
from core.retrieval.covisibility import find_revisits
from core.retrieval.selection import retrieve_context_frames
from plugins.datasets.rooms.returns import RoomReturns
from plugins.video_memory import sampling
from plugins.video_memory.codecs import CosineCodec
from plugins.video_memory.config import WAN, VideoConfig
from plugins.video_memory.denoiser import DenoiserOutput
from plugins.video_memory.evaluation import compute_rank_correlations
from plugins.video_memory.model import VideoMemory
from plugins.video_memory.rays import compute_ray_rotations, compute_token_rays
from plugins.video_memory.revisit_metrics import ANCHOR_COPY_ROW, TokenErrors, compare_frames, generate_revisit_tail
from plugins.video_memory.rollout_metrics import LOOPS, build_panning_path
from plugins.video_memory.schedule import compute_sigmas, compute_training_weights
from tests.helpers.cli import assert_cli_fails
from tests.helpers.geometry import make_camera, make_rotation
from tests.helpers.latents import make_latent_cameras

diffusers = pytest.importorskip("diffusers", reason="the video extra is not installed")

ROOMS = RoomReturns(DataConfig(image_size=(36, 48), target_views=4))
SIGMAS = torch.tensor([0.5, 0.5])


def make_perturbed_model(**options):
    """Return a model whose zero-initialized layers are randomized, so that every input affects the output."""
    with fork_seeded_rng(0, 0, "test"):
        model = VideoMemory(VideoConfig(layers=2, **options))
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter) * (not parameter.any())
    return model.eval().requires_grad_(False)


def denoise_window(model, window, needs=()):
    with fork_seeded_rng(0, 0, "test"):
        return model.denoise(window, SIGMAS[: len(window.metric)], needs)


@pytest.mark.parametrize(
    ("shift", "sigmas", "weights"),
    [
        (1, (0.75, 0.5, 0.001), (1.1079, 1.5796, 0.0049)),
        (5, (0.9375, 0.8333, 0.0050), (0.3980, 1.0249, 0.0319)),
        (15, (0.9783, 0.9375, 0.0148), (0.2212, 0.6328, 0.1505)),
    ],
)
def test_the_schedule_has_the_published_values_and_is_that_of_diffusers(shift, sigmas, weights):
    table = compute_sigmas(1000, shift)
    assert table[[250, 500, 999]].tolist() == pytest.approx(sigmas, abs=1e-4)
    assert compute_training_weights(table)[[0, 250, 500, 999]].tolist() == pytest.approx((0, *weights), abs=1e-4)
    torch.testing.assert_close(table, diffusers.FlowMatchEulerDiscreteScheduler(shift=shift).sigmas)


@pytest.mark.parametrize("size", [(36, 48), (15, 21), (9, 13)])
def test_codec_samples_a_smooth_image_at_latent_pixel_centers(size):
    def make_cosine_image(height, width):
        x, y, _ = compute_pixel_centers(height, width, SIGMAS).view(3, height, width)
        return (0.45 + 0.2 * (2 * torch.pi * x / width).cos() * (torch.pi * y / height).cos()).expand(
            1, 1, 3, -1, -1
        )

    codec = CosineCodec(3)
    latents = codec.encode(make_cosine_image(*size), chunk=True)
    torch.testing.assert_close(latents, 5 * (make_cosine_image(*codec.latent_size(*size)) - 0.45).transpose(1, 2))
    torch.testing.assert_close(codec.decode(latents, *size), make_cosine_image(*size))


def test_parallel_rays_have_equal_rotary_positions():
    # The outer tokens of three look 45 degrees to either side.
    forward_camera, panned_camera = (
        make_camera((0, 0, 0), (0, angle, 0), size=(1, 3), focal=1.0) for angle in (0, np.pi / 4)
    )
    first, second = (
        compute_ray_rotations(compute_token_rays(c, forward_camera, (1, 3), 3.0).flatten(1, 3), 2, 16)[1]
        for c in (forward_camera, panned_camera)
    )
    torch.testing.assert_close(first[:, 1:], second[:, :2])
    assert (first - second).abs().max() > 0.5


def test_prediction_is_invariant_to_a_rigid_world_transform():
    model, window = make_perturbed_model(memory_grid=(2, 2)), sample_window(Case())
    world_transform = torch.eye(4, dtype=torch.float64)
    world_transform[:3, :3], world_transform[:3, 3] = make_rotation(1), torch.tensor([1e4, -300, 7])
    moved = window.map(lambda tensor: world_transform @ tensor if tensor.shape[2:] == (4, 4) else tensor)
    torch.testing.assert_close(
        denoise_window(model, moved).prediction, denoise_window(model, window).prediction, atol=1e-4, rtol=0
    )


def test_prefix_and_suffix_differ_only_in_their_grid_positions():
    def compute_predictions(positions):
        models = (
            make_perturbed_model(layout=layout, positions=positions, memory_grid=(2, 2))
            for layout in ("prefix", "suffix")
        )
        return [denoise_window(model, sample_window(Case())).prediction for model in models]

    torch.testing.assert_close(*compute_predictions("rays"), atol=1e-4, rtol=0)
    assert not torch.allclose(*compute_predictions("grid"), atol=1e-2)


def test_dropped_context_reaches_neither_the_prediction_nor_the_memory():
    model, window = make_perturbed_model(memory_grid=(2, 2)), sample_window(Case())
    mask = torch.ones_like(window.context.images[:, :, 0], dtype=torch.bool)
    mask[:, 1] = False
    images = window.context.images.where(mask[:, :, None], 1)
    other = attrs.evolve(window, context=Views(images, window.context.cameras))
    assert not torch.equal(denoise_window(model, window).prediction, denoise_window(model, other).prediction)
    first, second = (
        denoise_window(model, attrs.evolve(w, context_mask=mask), {"attention"}) for w in (window, other)
    )
    assert torch.equal(first.prediction, second.prediction)
    assert not first.attention.weights[..., 4:8].any()
    assert first.attention.slots[0, 0, [0, -1]][:, [0, -1]].tolist() == [[0, 1], [2, 3]]
    assert (first.attention.slots[:, 1] == -1).all()


def test_adding_a_memory_preserves_the_output_of_a_trained_model():
    plain, spatial, window = (
        make_perturbed_model(),
        VideoMemory(VideoConfig(layers=2, memory_grid=(2, 2))),
        sample_window(Case()),
    )
    spatial.load_state_dict(plain.state_dict())
    torch.testing.assert_close(denoise_window(spatial, window).prediction, denoise_window(plain, window).prediction)


def test_gradient_checkpointing_keeps_the_gradients():
    def compute_gradient(checkpointing):
        model = make_perturbed_model(gradient_checkpointing=checkpointing).requires_grad_()
        record = denoise_window(model, sample_window(Case()), {"features"})
        (record.prediction.square().mean() + record.features.context.square().mean()).backward()
        return model.denoiser.ray_embedding.weight.grad

    torch.testing.assert_close(compute_gradient(True), compute_gradient(False))


def test_euler_steps_follow_the_exact_flow_to_its_target(monkeypatch):
    model, window = make_perturbed_model(), ROOMS.window("test", 0)
    clean = model.codec.encode(window.target.views.images, chunk=True)
    monkeypatch.setattr(
        model.denoiser, "forward", lambda x, sigma, _: DenoiserOutput((x - clean) / sigma, *[None] * 4)
    )
    frames = sampling.generate_chunk(model, window.context, window.target.views.cameras)
    torch.testing.assert_close(frames, model.codec.decode(clean, 36, 48))


def test_rollout_retrieves_its_first_frame_at_loop_closure(monkeypatch):
    contexts = []

    def generate_index_frames(model, context, cameras, use_context):
        contexts.append(context.images[0, :, 0, 0, 0].tolist())
        return (torch.arange(1.0, 5) + 4 * (len(contexts) - 1)).view(1, 4, 1, 1, 1).expand(-1, -1, 3, 9, 13)

    monkeypatch.setattr(sampling, "generate_chunk", generate_index_frames)
    start = Views(torch.zeros(1, 1, 3, 9, 13), make_camera((1, 2, 3), (0.1, 0.2, 0.3), focal=12.0))
    path = build_panning_path(start.cameras, LOOPS["360 degree loop"], 4)
    frames = sampling.roll_out(VideoMemory(), start, path, chunk=4, context_frames=2)
    assert frames[0, :, 0, 0, 0].tolist() == list(range(1, 33))
    assert (contexts[0], contexts[-1]) == ([0, 0], [0, 28])
    with pytest.raises(UserError, match="whole number of chunks"):
        sampling.roll_out(VideoMemory(), start, path, chunk=5, context_frames=2)


@pytest.mark.parametrize("yaws", LOOPS.values())
def test_loops_turn_right_and_close(yaws):
    start = make_latent_cameras([20])
    path = build_panning_path(start, yaws, 3)
    torch.testing.assert_close(path.camera_to_world[:, 2], make_latent_cameras([65]).camera_to_world[:, 0])
    torch.testing.assert_close(path.camera_to_world[:, -1], start.camera_to_world[:, 0])


def test_retrieval_selects_the_latest_and_the_overlapping_frames():
    assert retrieve_context_frames(
        make_latent_cameras([2, 92]), make_latent_cameras([0, 45, 90, 135, 180, 225]), 3
    ) == [0, 2, 5]


def test_room_trajectories_return_and_most_are_offset():
    offset = []
    for index in range(400):
        cameras: Cameras = ROOMS.clip("test", index).cameras
        first, far, last = (cameras.select([frame]) for frame in (0, cameras.count // 2, -1))
        assert find_revisits(last, first, distance=0.4, degrees=16).all()
        assert not find_revisits(far, first, distance=10, degrees=20).any()
        offset.append(not find_revisits(last, first, distance=0.02, degrees=1).all())
    assert np.mean(offset) == pytest.approx(0.85, abs=0.05)


def test_the_rooms_latents_can_be_retrieved_by_their_depth():
    record = denoise_window(
        make_perturbed_model(), concatenate_records([ROOMS.window("test", index) for index in (0, 1)]), {"context"}
    )
    reprojection = reprojection_confidence(attrs.evolve(record, prediction=record.target))
    assert reprojection.coverage.mean() > 0.7
    assert reprojection.confidence[reprojection.coverage > 0].mean() > 0.9


def test_a_copy_is_exact_on_an_exact_return_and_not_on_an_offset_one():
    model = make_perturbed_model(sampling_steps=1)
    for fraction, is_offset in ((0, False), (1, True)):
        rooms = RoomReturns(ROOMS.data, RoomReturns.Config(offset_share=fraction))
        tail = generate_revisit_tail(model, rooms.window("test", 3), 3)
        assert tail.offset == is_offset
        assert (compare_frames(tail.predictions[ANCHOR_COPY_ROW], tail.truth)["psnr"] < 40) == is_offset


def test_rank_correlations_are_reported_across_and_within_windows():
    error = torch.arange(8.0).view(2, 1, 2, 2)
    token_errors = [TokenErrors(values, values.flip(1, 2), values) for values in error]
    expected = spearmanr(range(8), [3, 2, 1, 0, 7, 6, 5, 4]).statistic
    assert compute_rank_correlations(token_errors) == pytest.approx(
        {"um_spearman": expected, "um_spearman_within": -1}
    )
    assert compute_rank_correlations([TokenErrors(error[0], 0 * error[0], error[0])]) == {}


@pytest.fixture(scope="module")
def wan_directory(tmp_path_factory):
    """A tiny pipeline with the directory layout of Wan on the hub."""
    directory = tmp_path_factory.mktemp("wan")
    with fork_seeded_rng(0, 0, "test"):
        sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16}
        diffusers.WanTransformer3DModel(**sizes, num_layers=2).save_pretrained(directory / "transformer")
        diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1).save_pretrained(
            directory / "vae"
        )
    return directory


def test_initial_output_equals_that_of_diffusers(wan_directory):
    model = VideoMemory(
        VideoConfig(
            transformer=str(wan_directory), vae=str(wan_directory / "vae"), positions="grid", pack_frames=True
        )
    )
    window = sample_window(Case(target_views=5, height=16, width=32))
    record = denoise_window(model, window, {"context"})
    assert record.cameras.position.equal(window.target.views.cameras.position[:, [0, 4]])

    vae = diffusers.AutoencoderKLWan.from_pretrained(wan_directory / "vae")
    mean, std = torch.tensor([vae.config.latents_mean, vae.config.latents_std]).view(2, 16, 1, 1, 1)
    encoded = vae.encode(2 * window.target.views.images.transpose(1, 2) - 1).latent_dist.mode()
    torch.testing.assert_close(record.target.transpose(1, 2), (encoded - mean) / std)
    decoded = model.codec.decode((encoded - mean) / std, 16, 32)
    torch.testing.assert_close(decoded.transpose(1, 2), (vae.decode(encoded).sample + 1) / 2)

    latents = torch.cat([record.target + 0.5 * record.flow.true_velocity, record.context], 1).transpose(1, 2)
    reference_model = diffusers.WanTransformer3DModel.from_pretrained(wan_directory / "transformer")
    expected = reference_model(latents, 1000 * SIGMAS, torch.zeros(2, 1, 8)).sample[:, :, :2]
    torch.testing.assert_close(record.flow.velocity.transpose(1, 2), expected)
    assert not any("vae" in name for name in model.state_dict())


@pytest.mark.slow
def test_the_main_preset_runs_on_tiny_weights_found_by_their_hub_name(wan_directory, tmp_path):
    repository, commit = tmp_path / f"models--{WAN.replace('/', '--')}", "0" * 40
    shutil.copytree(wan_directory, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    changes = [
        "options.feature_block=0",
        "options.sampling_steps=1",
        "data.image_size=[16,32]",
        "data.target_views=5",
    ]
    changes += ["accumulation=1", "validation_windows=1", "steps=2"]
    command = [Path(sys.executable).with_name("core"), "train", "--plugin", "video_memory", "--preset", "main"]
    result = subprocess.run(
        [*command, *(f"--set={change}" for change in changes)],
        env=os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert "360 degree loop" in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["options.transformer={wan}"], "takes 16 channels"),
        (["options.transformer={wan}/vae"], "contains AutoencoderKLWan"),
        (["options.vae={wan}/transformer"], "contains WanTransformer3DModel"),
        (["options.vae={wan}/absent"], "Cannot load options.vae"),
        (["options.feature_block=2"], "must be below 2, got 2"),
        (["options.memory_grid=null", "losses.readout_attention={{}}"], "needs attention"),
    ],
)
def test_invalid_model_options_are_refused_before_step_0(wan_directory, tmp_path, changes, message):
    settings = (f"--set={change.format(wan=wan_directory)}" for change in changes)
    assert message in assert_cli_fails(
        "train", "--plugin", "video_memory", "--preset", "smoke", "--out", tmp_path / "r", *settings
    )
    assert not (tmp_path / "r").exists()
