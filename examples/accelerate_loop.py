"""A flow-matching loop on diffusers and Accelerate that uses the retrieval losses, with no trainer or registry.

    accelerate launch examples/accelerate_loop.py --steps 200

Replace `make_panning_batch` with your data, and the transformer with `WanTransformer3DModel.from_pretrained(...)`.
"""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import FlowMatchEulerDiscreteScheduler, WanTransformer3DModel
from scipy.spatial.transform import Rotation

import core
from plugins.losses.anchor_consistency import AnchorConsistency
from plugins.losses.denoising import DenoisingLoss
from plugins.losses.reprojection_weight import ReprojectionWeight
from plugins.losses.retrieval_uncertainty import RetrievalUncertainty, UncertaintyConfig
from plugins.losses.reweight_hard import ReweightHard

BATCH, CHANNELS, HEIGHT, WIDTH, TEXT_WIDTH = 2, 16, 48, 80, 8
# The camera has panned away, and returns to within 4 degrees of its first orientation.
TARGET_YAWS, CONTEXT_YAWS = [30.0, 15.0, 4.0], [0.0, 45.0]


def make_panning_batch(device: torch.device) -> tuple[torch.Tensor, core.Cameras]:
    """Return (batch, channel, frame, height, width) latents of a random smooth pattern, and their cameras."""
    rotations = Rotation.from_euler("z", [[yaw] for yaw in TARGET_YAWS + CONTEXT_YAWS], degrees=True).as_matrix()
    rt = torch.nn.functional.pad(torch.from_numpy(rotations).flatten(1), (3, 0)).expand(BATCH, -1, -1)
    poses = core.rt_to_poses(rt, axes="unreal", units_per_metre=100)
    cameras = core.LatentLayout().cameras(poses, HEIGHT, WIDTH, horizontal_degrees=52.67)
    points = core.unproject(cameras, torch.ones(BATCH, cameras.count, cameras.height, cameras.width)).float()
    directions = torch.nn.functional.normalize(points, dim=2)
    latents = torch.einsum("bck,bfkhw->bcfhw", 3 * torch.randn(BATCH, CHANNELS, 3), directions).sin()
    return latents.to(device), cameras.to(device)


def main(steps: int) -> None:
    """Train for `steps` steps, and print the metrics every 20."""
    accelerator = Accelerator()
    set_seed(0, device_specific=True)
    sigmas = FlowMatchEulerDiscreteScheduler(shift=5.0).sigmas.to(accelerator.device)
    transformer = WanTransformer3DModel(
        num_attention_heads=4, attention_head_dim=24, text_dim=TEXT_WIDTH, freq_dim=32, ffn_dim=192, num_layers=2
    )
    uncertainty = RetrievalUncertainty(UncertaintyConfig(channels=CHANNELS))
    objective = core.Objective(
        [DenoisingLoss(), uncertainty, ReweightHard(), ReprojectionWeight(), AnchorConsistency()]
    )
    optimizer = torch.optim.AdamW([*transformer.parameters(), *objective.parameters()], lr=3e-3)
    transformer, objective, optimizer = accelerator.prepare(transformer, objective, optimizer)

    target_count = len(TARGET_YAWS)
    for step in range(1, steps + 1):
        latents, cameras = make_panning_batch(accelerator.device)
        clean, context = latents.tensor_split([target_count], dim=2)
        noise, sigma = torch.randn_like(clean), sigmas[torch.randint(len(sigmas), (BATCH,))]
        noisy = (clean + sigma.view(-1, 1, 1, 1, 1) * (noise - clean)).to(clean.dtype)
        prompt = clean.new_zeros(BATCH, 1, TEXT_WIDTH)
        velocity = transformer(torch.cat([noisy, context], dim=2), 1000 * sigma, prompt).sample

        record = core.flow_record(
            velocity,
            clean=clean,
            noise=noise,
            sigma=sigma,
            layout="suffix",
            context=context,
            cameras=cameras.select(range(target_count)),
            context_cameras=cameras.select(range(target_count, cameras.count)),
        )
        total, metrics = objective(record)
        accelerator.backward(total)
        # The head is excluded from the norm, so that its gradient cannot shrink the transformer's update.
        accelerator.clip_grad_norm_(transformer.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        if step in (1, steps) or step % 20 == 0:
            metric_names = (
                "denoising/velocity_error",
                "loss/retrieval_uncertainty",
                "reprojection_weight/coverage",
            )
            accelerator.print(f"step {step}", *(f"{name}={metrics[name]:.3f}" for name in metric_names))
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a tiny Wan transformer with the retrieval losses.")
    parser.add_argument("--steps", type=int, default=200)
    main(parser.parse_args().steps)
