"""The stages of refinement, and its schedule."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Bool
from torch import Tensor
from torch.nn import functional

from core.errors import UserError
from core.inference.refinement.backdrop import build_backdrop
from core.inference.refinement.bounds import build_state, round_seeds
from core.inference.refinement.budget import Budget, compute_default_count, estimate_framed_fraction
from core.inference.refinement.config import RefinementConfig
from core.inference.refinement.optimization import GaussianOptimizer
from core.inference.refinement.provenance import measure_provenance
from core.inference.refinement.seeding import Quadtrees, Seeds
from core.inference.refinement.targets import TargetView, build_target_views
from core.kernels import can_fuse
from core.precision import full_precision
from core.progress import progress_bar
from core.randomness import generator
from core.records import SceneState, Views
from core.states.gaussian.layout import HARMONICS, Gaussians
from core.states.gaussian.state import GaussianState

# The seeds are this fraction of the Gaussians. The rest come from splits at these fractions of the budget.
SEED_FRACTION, SPLIT_TIMES = 0.5, (0.12, 0.24, 0.36, 0.48, 0.6)
# The learning rates fall linearly over the last part of the budget, to this fraction.
DECAY_FRACTION, FINAL_RATE_SCALE = 0.6, 0.04
# The limits and the decay of the harmonics are applied once in this many steps.
CONSTRAINT_INTERVAL = 25
# Seeds are shuffled in runs of this length, so that each thread gets its share of any view's Gaussians.
RUN_LENGTH = 512


@full_precision
@torch.no_grad()
def refine_state(
    state: SceneState,
    views: Views,
    valid_mask: Bool[Tensor, "1 view height width"] | None = None,
    config: RefinementConfig | None = None,
) -> GaussianState:
    """Start Gaussians from `state`, and optimize them against its context `views` where `valid_mask` holds.

    `state` needs evidence and an uncertainty, as that of `fuse_depth_maps` has. `views` are in its world frame.
    """
    if state.evidence is None or not hasattr(state, "uncertainty") or len(views.images) != 1:
        raise UserError("Refinement needs a batch of one, and a state with evidence and a depth uncertainty.")
    config, device = config or RefinementConfig(), views.images.device
    valid_mask = torch.ones_like(views.images[:, :, 0], dtype=torch.bool) if valid_mask is None else valid_mask
    if not can_fuse(views.images):
        # The optimizer exists only as kernels, which always run on the CPU.
        state, views, valid_mask = state.to("cpu"), views.to("cpu"), valid_mask.cpu()
    targets = build_target_views(state, views, valid_mask[0])
    quadtrees = Quadtrees(targets)
    framed_fraction = estimate_framed_fraction(targets, quadtrees.build_seeds(0).channels[:3])
    count = config.max_gaussians or compute_default_count(targets, framed_fraction)
    seeds = round_seeds(quadtrees.build_seeds(int(SEED_FRACTION * count)))
    runs = torch.arange(len(seeds.confidence), device=seeds.confidence.device).split(RUN_LENGTH)
    order = generator(config.seed, 0, "refinement/seeds").permutation(len(runs))
    optimizer = GaussianOptimizer(
        seeds.select(torch.cat([runs[index] for index in order])), config.harmonics_degree
    )

    _optimize(optimizer, targets, count, Budget(config, targets), config.seed)

    channels, seeds = optimizer.get_channels(), optimizer.seeds
    provenance, view_indices = measure_provenance(Gaussians.from_channels(channels), seeds.channels[:3], targets)
    backdrop = round_seeds(build_backdrop(targets, channels[:3]))
    backdrop_count = len(backdrop.confidence)
    return build_state(
        torch.cat([channels, functional.pad(backdrop.channels, (0, 0, 0, len(channels) - HARMONICS))], 1),
        Seeds.concatenate([seeds, backdrop]),
        functional.pad(provenance, (0, backdrop_count)),
        functional.pad(view_indices, (0, backdrop_count)),
        state.volume,
        views.cameras,
        backdrop_count,
    ).to(device)


def _optimize(
    optimizer: GaussianOptimizer, views: Sequence[TargetView], count: int, budget: Budget, seed: int
) -> None:
    """Take steps until `budget` is spent, and split until there are `count` Gaussians."""
    seed_count, stage, stage_start, percent = optimizer.count, 0, 0, 0
    with progress_bar("Refining, percent", 100) as bar:
        for step, index in enumerate(_iterate_view_indices(len(views), seed)):
            if (progress := budget.compute_progress()) >= 1:
                break
            due_stage = sum(progress >= time for time in SPLIT_TIMES)
            # A Gaussian can be judged only once every view has had the chance to show it.
            if due_stage > stage and step - stage_start >= 2 * len(views) - 1:
                stage_count = seed_count + (count - seed_count) * due_stage // len(SPLIT_TIMES)
                optimizer.split_and_prune(stage_count, (step - stage_start) / len(views))
                stage, stage_start = due_stage, step
            rate_scale = FINAL_RATE_SCALE + (1 - FINAL_RATE_SCALE) * min(1, (1 - progress) / DECAY_FRACTION)
            budget.record_step(optimizer.step(views[index], rate_scale, keeps_statistics=stage < len(SPLIT_TIMES)))
            if step % CONSTRAINT_INTERVAL == 0:
                optimizer.apply_constraints(rate_scale)
            bar.advance(int(100 * progress) - percent)
            percent = int(100 * progress)


def _iterate_view_indices(count: int, seed: int) -> Iterator[int]:
    for epoch in itertools.count():
        yield from generator(seed, epoch, "refinement/views").permutation(count).tolist()
