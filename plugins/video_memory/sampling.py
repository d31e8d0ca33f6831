"""Generates video: one chunk by Euler integration, and a camera path autoregressively by chunks."""

from itertools import pairwise

import attrs
import torch

from core.errors import UserError
from core.records import Cameras, TensorRecord, Views, concatenate_records
from core.retrieval import retrieve_context_frames
from plugins.video_memory.codecs import Frames
from plugins.video_memory.flow_model import FlowModel
from plugins.video_memory.schedule import compute_sigmas


@torch.no_grad()
def generate_chunk(model: FlowModel, context: Views, cameras: Cameras, *, use_context: bool = True) -> Frames:
    """Return the frames at `cameras`. The noise is from torch's CPU generator, so it is device-independent."""
    conditioning = model.build_conditioning(context.to(model.device), cameras.to(model.device))
    conditioning = attrs.evolve(conditioning, context_mask=conditioning.context_mask & use_context)
    batch, channels, _, *size = conditioning.context.shape
    latents = torch.randn(batch, channels, conditioning.cameras.count, *size).to(model.device)
    sigmas = [*compute_sigmas(model.config.sampling_steps, model.config.shift).tolist(), 0.0]
    for sigma, next_sigma in pairwise(sigmas):
        with torch.autocast("cuda", torch.bfloat16, enabled=latents.is_cuda):
            velocity = model.denoiser(latents, latents.new_full((batch,), sigma), conditioning).velocity
        latents = latents + (next_sigma - sigma) * velocity
    return model.codec.decode(latents, cameras.height, cameras.width).to(context.images.device)


def roll_out(
    model: FlowModel, past: Views, cameras: Cameras, *, chunk: int, context_frames: int, use_context: bool = True
) -> Frames:
    """Generate the frames at `cameras`, `chunk` at a time, continuing from the `past` frames.

    Each chunk retrieves `context_frames` frames from `past` and the earlier chunks. `use_context=False` masks them.
    """
    if cameras.count % chunk:
        raise UserError(f"A path of {cameras.count} cameras is not a whole number of chunks of {chunk}.")
    for start in range(0, cameras.count, chunk):
        chunk_cameras = cameras.select(range(start, start + chunk))
        pairs = [
            (_select_batch_item(chunk_cameras, index), _select_batch_item(past, index))
            for index in range(len(past.images))
        ]
        context = concatenate_records(
            [
                past_views.select(retrieve_context_frames(target_cameras, past_views.cameras, context_frames))
                for target_cameras, past_views in pairs
            ]
        )
        past = _append_views(
            past, Views(generate_chunk(model, context, chunk_cameras, use_context=use_context), chunk_cameras)
        )
    return past.images[:, -cameras.count :]


def _select_batch_item[R: TensorRecord](record: R, index: int) -> R:
    return record.map(lambda tensor: tensor[index : index + 1])


def _append_views(past: Views, new_views: Views) -> Views:
    tensors = (tensor for _, tensor in new_views.named_tensors())
    return past.map(lambda tensor: torch.cat([tensor, next(tensors).to(tensor.dtype)], 1))
