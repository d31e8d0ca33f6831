"""Projected gradient descent on Gaussians, with splitting where the error is highest."""

import math

import torch

from core.geometry.quaternions import quaternion_to_matrix
from core.inference.refinement.adam import SparseAdam
from core.inference.refinement.bounds import Channels, compute_limits
from core.inference.refinement.budget import estimate_step_work
from core.inference.refinement.loss import compute_loss_gradient
from core.inference.refinement.seeding import Seeds
from core.inference.refinement.targets import TargetView
from core.states.gaussian.harmonics import COEFFICIENT_COUNTS
from core.states.gaussian.layout import (
    ABSOLUTE_GRADIENT,
    HARMONICS,
    PROJECTION_SIZE,
    Gaussians,
    from_blocks,
    to_blocks,
)
from core.states.gaussian.projection import pack_cameras
from core.states.gaussian.projection_kernel import project_backward_kernel, project_kernel
from core.states.gaussian.rasterization import build_tile_lists, rasterize_backward_fused, rasterize_fused

# A position's rate is in pixels of its source view, and grows with the root of the Gaussian's size in pixels.
LEARNING_RATES = {
    "position": 0.25,
    "log_scale": 0.05,
    "quaternion": 0.015,
    "opacity_logit": 0.2,
    "color": 0.008,
    "harmonics": 0.008,
}
HARMONICS_DECAY = 0.06
# A Gaussian is removed if its blending weights sum to less than this many pixels for each pass over the views.
MIN_PIXELS_PER_EPOCH = 0.1
# The two halves of a split lie this many standard deviations from its center, and keep this fraction of its length.
SPLIT_OFFSET, SPLIT_SCALE = 0.7, 0.7
# A Gaussian that is shorter, in pixels, hides within the low-pass filter and gains nothing from a split.
MIN_SPLIT_SIZE = 0.4
# Each half has this fraction of the optical depth.
SPLIT_OPTICAL_DEPTH = 0.75


class GaussianOptimizer:
    """Holds the Gaussians, each one's seed, and the optimizer's state."""

    def __init__(self, seeds: Seeds, harmonics_degree: int) -> None:
        harmonics = seeds.channels.new_zeros(3 * COEFFICIENT_COUNTS[harmonics_degree], len(seeds.confidence))
        self._set_gaussians(torch.cat([seeds.channels, harmonics]), seeds)
        self._adam = SparseAdam.for_parameters(self._parameters)
        rates = harmonics.new_empty(HARMONICS + len(harmonics), 1)
        for name, field in Gaussians.from_channels(rates)._asdict().items():
            field.fill_(LEARNING_RATES[name])
        self._rates = rates[:, 0]

    @property
    def count(self) -> int:
        """The number of Gaussians."""
        return len(self.seeds.confidence)

    def get_channels(self) -> Channels:
        """Return the Gaussians, within their limits."""
        self.apply_constraints()
        return from_blocks(self._parameters)[:, : self.count]

    def step(self, view: TargetView, rate_scale: float, *, keeps_statistics: bool) -> float:
        """Take one step on `view`, at `rate_scale` times the learning rates, and return its work."""
        camera, size, count = pack_cameras(view.cameras)[0, 0], view.valid_mask.shape, len(self._projections)
        project_kernel(count, self._parameters, camera, self._projections)
        tiles = build_tile_lists(self._projections, *size)
        composite = rasterize_fused(self._projections, tiles, *size)
        grad_composite = compute_loss_gradient(composite, view)
        grad_projections = rasterize_backward_fused(self._projections, tiles, composite, grad_composite)
        inputs = (self._parameters, camera, self._projections, grad_projections)
        project_backward_kernel(count, *inputs, self._gradient, self._active_mask)
        self._adam.step(
            self._parameters, self._gradient, self._active_mask, rate_scale * self._rates, self._position_scale
        )
        if keeps_statistics:
            self._statistics += grad_projections[:, ABSOLUTE_GRADIENT : ABSOLUTE_GRADIENT + 2]
        return estimate_step_work(self._projections, *size)

    def apply_constraints(self, rate_scale: float = 0.0) -> None:
        """Decay the harmonics, and project the Gaussians back into the boxes that their gates allow."""
        self._parameters[:, HARMONICS:] *= 1 - HARMONICS_DECAY * rate_scale
        self._parameters.clamp_(*self._limits)

    def split_and_prune(self, count: int, epoch_count: float) -> None:
        """Remove what `epoch_count` passes over the views hardly showed, and split until there are `count`."""
        error, weight = self._statistics[: self.count].T
        gaussians = Gaussians.from_channels(self.get_channels())
        keep_mask = weight >= (MIN_PIXELS_PER_EPOCH * epoch_count if weight.max() > epoch_count else 0)
        log_length, longest_axis = gaussians.log_scale.max(0)
        score = error * keep_mask * (log_length.exp() > MIN_SPLIT_SIZE * self.seeds.footprint)
        split_count = max(0, min(count - int(keep_mask.sum()), int((score > 0).sum()) // 3))
        copies = keep_mask.long().index_fill(0, score.topk(split_count).indices, 2)
        indices = torch.repeat_interleave(copies)

        channels = torch.cat(gaussians)[:, indices]
        children, halves = Gaussians.from_channels(channels), (copies[indices] == 2).nonzero()[:, 0]
        axis = longest_axis[indices[halves]]
        direction = (
            quaternion_to_matrix(children.quaternion[:, halves].T).take_along_dim(axis[:, None, None], 2)[..., 0].T
        )
        sign = 1 - 2 * (torch.arange(len(halves), device=halves.device) % 2)
        children.position[:, halves] += SPLIT_OFFSET * sign * log_length[indices[halves]].exp() * direction
        children.log_scale[axis, halves] += math.log(SPLIT_SCALE)
        transmittance = (-children.opacity_logit[:, halves]).sigmoid() ** SPLIT_OPTICAL_DEPTH
        children.opacity_logit[:, halves] = (1 - transmittance).logit(1e-3)
        self._set_gaussians(channels, self.seeds.select(indices))
        self._adam = SparseAdam(*(to_blocks(from_blocks(values)[:, indices]) for values in self._adam))

    def _set_gaussians(self, channels: Channels, seeds: Seeds) -> None:
        self.seeds, self._parameters = seeds, Gaussians.from_channels(channels).pack()
        self._limits = [Gaussians.from_channels(limit).pack() for limit in compute_limits(seeds, len(channels))]
        size = Gaussians.from_channels(channels).log_scale.amax(0).exp()
        self._position_scale = to_blocks((seeds.footprint * size.maximum(seeds.footprint)).sqrt()[None]).flatten()
        padded_count = len(self._position_scale)
        self._gradient, self._active_mask = torch.empty_like(self._parameters), channels.new_empty(padded_count)
        self._projections = channels.new_empty(padded_count, PROJECTION_SIZE)
        self._statistics = channels.new_zeros(padded_count, 2)
