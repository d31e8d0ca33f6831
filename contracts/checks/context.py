"""Checks of context samplers and context transforms."""

import torch

from contracts.adapters.data import DataAdapter
from contracts.assertions import require_close, require_finite
from contracts.outcomes import define_check, require
from contracts.samples import Case, sample_views
from core.randomness import generator

SEED_COUNT = 12


@define_check(
    "past_frames_only",
    "sampler",
    fix="Choose among frames before min(targets), repeat them if there are too few, and use the given generator.",
)
def check_past_frames_only(adapter: DataAdapter) -> None:
    """A sampler returns the requested number of frames, all before every target, and the same ones for one seed."""
    cameras, accepted_count = sample_views(Case(batch=1), 30).views.cameras, 0
    for targets, count in (([1, 2], 3), ([12, 15], 1), ([27, 28, 29], 5)):
        for step in range(SEED_COUNT):
            first, second = (
                adapter.plugin().choose(cameras, targets, count, step / SEED_COUNT, generator(0, step, "contract"))
                for _ in range(2)
            )
            require(first == second, f"one seed gave {first} and then {second}")
            if first is not None:
                accepted_count += 1
                is_valid = len(first) == count and all(0 <= frame < targets[0] for frame in first)
                require(is_valid, f"for {count} frames before {targets}, it returned {first}")
    require(accepted_count, "it returned None for every window")


@define_check(
    "masks_what_it_drops",
    "transform",
    fix="Return copies, set the mask to False wherever context is dropped, and use the given generator.",
)
def check_dropped_context_is_masked(adapter: DataAdapter) -> None:
    """A transform keeps shapes and its inputs, masks what it zeroes, unmasks nothing, and repeats for one seed."""
    context = sample_views(Case(), 5).views.images
    mask = (torch.arange(context.shape[-1]) > 2).expand_as(context[:, :, 0])
    inputs = {"context": context, "mask": mask}
    for step in range(SEED_COUNT):
        arguments = {name: tensor.clone() for name, tensor in inputs.items()}
        first, second = (
            dict(zip(inputs, adapter.plugin()(*arguments.values(), generator(0, step, "contract")), strict=True))
            for _ in range(2)
        )
        require_close(arguments, inputs, "after the call")
        require_close(second, first, "in a second run")
        for name, tensor in inputs.items():
            require(first[name].shape == tensor.shape, f"the {name} has shape {tuple(first[name].shape)}")
        require_finite(first, "the output")
        require(not (first["mask"] & ~mask).any(), "it unmasked pixels that were masked")
        zeroed_count = (first["mask"] & (first["context"] == 0).all(2)).sum()
        require(not zeroed_count, f"{zeroed_count} zeroed pixels are still unmasked")
