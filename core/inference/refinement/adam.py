"""Adam over blocks of Gaussians. Each Gaussian counts its own steps, and takes one only when it has a gradient."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Float
from numba import prange
from torch import Tensor

from core.kernels import Kernel, inlined, kernel
from core.kernels.simd import LANE_INDICES, SIMD_WIDTH, load, load_like, reduce_any, sqrt, store, where
from core.states.gaussian.layout import LOG_SCALE
from core.states.gaussian.projection import Parameters

BETAS = (0.9, 0.99)
EPSILON = 1e-12


class SparseAdam(NamedTuple):
    """The moments of each parameter, and the two bias corrections of each Gaussian, in the block layout."""

    mean: Parameters
    mean_square: Parameters
    corrections: Float[Tensor, "block 2 lane"]

    @classmethod
    def for_parameters(cls, parameters: Parameters) -> Self:
        """Return the state before the first step."""
        corrections = parameters.new_zeros(len(parameters), 2, SIMD_WIDTH)
        return cls(torch.zeros_like(parameters), torch.zeros_like(parameters), corrections)

    def step(
        self,
        parameters: Parameters,
        gradient: Parameters,
        active_mask: Float[Tensor, " gaussian"],
        rates: Float[Tensor, " channel"],
        position_scale: Float[Tensor, " gaussian"],
    ) -> None:
        """Update in place the Gaussians whose `active_mask` is 1. `position_scale` scales the position's rate."""
        _step(len(active_mask), parameters, gradient, active_mask, rates, position_scale, *self)


_ZERO, _ONE, _SQUARED_EPSILON = map(np.float32, (0, 1, EPSILON**2))
_MEAN_RATE, _SQUARE_RATE = (np.float32(1 - beta) for beta in BETAS)


@inlined
def _step_lanes(lanes: Any, block: int, lane: int, parameters: Any, inputs: Any, state: Any) -> None:
    (gradient, active_mask, rates, position_scale), (means, mean_squares, corrections) = inputs, state
    active = load_like(active_mask, block * SIMD_WIDTH + lane, lanes)
    if not reduce_any(active > _ZERO):
        return
    mean_rate, square_rate, offset = active * _MEAN_RATE, active * _SQUARE_RATE, 2 * block * SIMD_WIDTH + lane
    first, second = load_like(corrections, offset, lanes), load_like(corrections, offset + SIMD_WIDTH, lanes)
    first, second = first + mean_rate * (_ONE - first), second + square_rate * (_ONE - second)
    store(corrections, offset, first)
    store(corrections, offset + SIMD_WIDTH, second)
    scale = where(active > _ZERO, sqrt(second) / first, _ZERO)
    scaled_for_position = scale * load_like(position_scale, block * SIMD_WIDTH + lane, lanes)
    for channel in range(len(rates)):
        offset = (block * parameters.shape[1] + channel) * SIMD_WIDTH + lane
        value = where(active > _ZERO, load_like(gradient, offset, lanes), _ZERO)
        mean, mean_square = load_like(means, offset, lanes), load_like(mean_squares, offset, lanes)
        mean = mean + mean_rate * (value - mean)
        # The epsilon inside the average also keeps it from decaying to a denormal number, which is slow.
        mean_square = mean_square + square_rate * (value * value + _SQUARED_EPSILON - mean_square)
        store(means, offset, mean)
        store(mean_squares, offset, mean_square)
        rate = rates[channel] * (scaled_for_position if channel < LOG_SCALE else scale)
        change = where(active > _ZERO, rate * mean / sqrt(mean_square), _ZERO)
        store(parameters, offset, load_like(parameters, offset, lanes) - change)


@kernel
def _step_all(
    parameters: Any, gradient: Any, mask: Any, rates: Any, scale: Any, mean: Any, mean_square: Any, corrections: Any
) -> None:
    for block in prange(len(parameters)):
        inputs, state = (gradient, mask, rates, scale), (mean, mean_square, corrections)
        _step_lanes(load(LANE_INDICES, 0), np.int64(block), 0, parameters, inputs, state)


@inlined
def _step_one(
    index: int,
    parameters: Any,
    gradient: Any,
    mask: Any,
    rates: Any,
    scale: Any,
    mean: Any,
    mean_square: Any,
    corrections: Any,
) -> None:
    inputs, state = (gradient, mask, rates, scale), (mean, mean_square, corrections)
    _step_lanes(_ZERO, index // SIMD_WIDTH, index % SIMD_WIDTH, parameters, inputs, state)


_step = Kernel(_step_all, _step_one)
