"""Adds retrieval losses to DiffSynth-Studio's flow-matching loss. DiffSynth itself is not imported."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor, nn

from core.extension import Loss
from core.retrieval import flow_record
from core.training import Objective
from plugins.losses.denoising import DenoisingLoss
from plugins.losses.retrieval_uncertainty import RetrievalUncertainty, UncertaintyConfig


def add_retrieval_arguments(parser: ArgumentParser) -> None:
    """Add the flags that `DiffSynthLoss.from_arguments` reads to `parser`."""
    parser.add_argument("--use_retrieval_uncertainty", action="store_true", help="Train the uncertainty head.")
    parser.add_argument("--retrieval_uncertainty_weight", type=float, default=1.0, help="The weight of its term.")


class DiffSynthLoss(nn.Module):
    """Runs `loss_function`, which is DiffSynth's `FlowMatchSFTLoss`, and evaluates `losses` on the same step.

    As an attribute of the training module, its heads are optimized and saved with the model. `metrics` holds the
    terms of the latest step by name.
    """

    def __init__(self, loss_function: Callable[..., Tensor], losses: Iterable[Loss] = ()) -> None:
        super().__init__()
        self.loss_function, losses = loss_function, list(losses)
        self.objective = Objective([DenoisingLoss(), *losses]) if losses else None
        self.metrics: dict[str, Tensor] = {}

    @classmethod
    def from_arguments(cls, loss_function: Callable[..., Tensor], arguments: Namespace, *, channels: int) -> Self:
        """Return the loss that the parsed `arguments` select, for latents with `channels` channels."""
        config = UncertaintyConfig(channels=channels, weight=arguments.retrieval_uncertainty_weight)
        return cls(loss_function, [RetrievalUncertainty(config)] if arguments.use_retrieval_uncertainty else [])

    def forward(
        self, pipe: Any, record_fields: Mapping[str, Any] | None = None, **inputs: Any
    ) -> Float[Tensor, ""]:
        """Return the total loss. `pipe` and `inputs` go to `loss_function`, `record_fields` to `flow_record`."""
        if self.objective is None:
            return self.loss_function(pipe, **inputs)
        step = _capture_step(self.loss_function, pipe, inputs)
        scheduler, timestep, clean = pipe.scheduler, step["timestep"].cpu(), step["clean"]
        # The timestep was rounded to the model's dtype, and the scheduler applied the sigma nearest to it.
        sigma = scheduler.sigmas[(scheduler.timesteps - timestep).abs().argmin()]
        mask = torch.ones_like(clean[:, 0, :, 0, 0], dtype=torch.bool)
        # A given first frame is not noised, and is excluded from DiffSynth's loss.
        mask[:, 0] = "first_frame_latents" not in inputs
        record = flow_record(
            step["velocity"],
            clean=clean,
            noise=step["noise"],
            sigma=sigma,
            weight=scheduler.training_weight(timestep),
            mask=mask,
            **(record_fields or {}),
        )
        total: Tensor
        total, metrics = self.objective(record)
        self.metrics = {name: value.detach() for name, value in metrics.items()}
        return total


def _capture_step(loss_function: Callable[..., Tensor], pipe: Any, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """Run `loss_function` on a shallow copy of `pipe` that records the step's latents, timestep and velocity."""
    step: dict[str, Tensor] = {}

    def add_noise(clean: Tensor, noise: Tensor, timestep: Tensor) -> Any:
        step.update(clean=clean, noise=noise, timestep=timestep)
        return pipe.scheduler.add_noise(clean, noise, timestep)

    def run_model(**arguments: Any) -> Tensor:
        step["velocity"] = pipe.model_fn(**arguments)
        return step["velocity"]

    recording_pipe = copy(pipe)
    recording_pipe.scheduler, recording_pipe.model_fn = copy(pipe.scheduler), run_model
    recording_pipe.scheduler.add_noise = add_noise
    loss_function(recording_pipe, **inputs)
    return step
