"""A separable recursive filter whose weights decay at edges: a reference and its fused kernels."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numba import prange
from torch import Tensor
from torch.autograd.function import once_differentiable

from core.kernels import (
    LANE_INDICES,
    SIMD_WIDTH,
    Kernel,
    add_to,
    can_fuse,
    copy_with_simd_padding,
    inlined,
    kernel,
    load,
    load_like,
    reduce_add,
    store,
)
from core.precision import full_precision

Values = Float[Tensor, "image height width channel"]
# The cost of the step to each pixel from its upper neighbor, and from its left neighbor.
EdgeCosts = Float[Tensor, "image 2 height width"]

VERTICAL, HORIZONTAL = 0, 1


def compute_color_edges(images: Float[Tensor, "image 3 height width"]) -> EdgeCosts:
    """Return each pixel's RGB distance from its upper and left neighbors."""
    differences = [images.diff(dim=axis, prepend=images.narrow(axis, 0, 1)) for axis in (-2, -1)]
    return torch.stack(differences, 1).square().sum(2).sqrt()


@full_precision
def apply_edge_aware_filter(values: Values, edge_costs: EdgeCosts) -> Values:
    """Sum all `values` weighted by exp(-path cost), over the row-then-column and the column-then-row path."""
    fused = can_fuse(values)
    filter_lines = _FilterLines.apply if fused else _filter_lines_reference
    inputs = copy_with_simd_padding(values) if fused and values.is_cpu else values

    def filter_in_order(first: int, second: int) -> Tensor:
        return filter_lines(filter_lines(inputs, edge_costs[:, first], first), edge_costs[:, second], second)

    return (filter_in_order(HORIZONTAL, VERTICAL) + filter_in_order(VERTICAL, HORIZONTAL))[..., : values.shape[-1]]


def _filter_lines_reference(
    values: Values, edge_cost: Float[Tensor, "image height width"], direction: int
) -> Values:
    """Filter along one `direction`, with a dense matrix for each line."""
    path_cost = edge_cost.movedim(1 + direction, 2).cumsum(-1)
    affinity = (path_cost[..., None] - path_cost[..., None, :]).abs().neg().exp()
    return (affinity @ values.movedim(1 + direction, 2)).movedim(2, 1 + direction)


class _FilterLines(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, edge_cost: Tensor, direction: int) -> Tensor:
        values, decay, output = values.contiguous(), (-edge_cost).exp().contiguous(), values.new_empty(values.shape)
        pixel_indices = torch.arange(edge_cost.numel(), device=edge_cost.device).view(edge_cost.shape)
        lines = pixel_indices.movedim(1 + direction, 2).flatten(0, 1).contiguous()
        _forward(len(lines) * values.shape[-1], lines, *map(torch.flatten, (decay, values, output)))
        context.save_for_backward(lines, decay, values)
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        lines, decay, values = context.saved_tensors
        prefix_sum, grad_values = torch.empty_like(values), torch.empty_like(values)
        grad_edge_cost = torch.zeros_like(decay)
        tensors = (decay, values, grad_output, prefix_sum, grad_values, grad_edge_cost)
        _backward(len(lines) * values.shape[-1], lines, *map(torch.flatten, tensors))
        return grad_values, grad_edge_cost, None


# Added to the running sum so that it never decays to a denormal number, which is slow.
_FLOOR = np.float32(1e-25)
_ZERO = np.float32(0)


@inlined
def _store_prefix_sums(lanes: Any, line: Any, channel: int, decay: Any, values: Any, prefix_sum: Any) -> None:
    """Store the decayed sum of the values that precede each pixel of `line`."""
    stride, total = len(values) // len(decay), _ZERO * lanes
    for pixel in line:
        total = decay[pixel] * total + _FLOOR
        store(prefix_sum, pixel * stride + channel, total)
        total = total + load_like(values, pixel * stride + channel, lanes)


@inlined
def _forward_line(lanes: Any, line: Any, channel: int, decay: Any, values: Any, output: Any) -> None:
    _store_prefix_sums(lanes, line, channel, decay, values, output)
    stride, total = len(values) // len(decay), _ZERO * lanes
    for pixel in line[::-1]:
        offset = pixel * stride + channel
        total = total + load_like(values, offset, lanes)
        store(output, offset, total + load_like(output, offset, lanes))
        total = decay[pixel] * total + _FLOOR


@inlined
def _backward_line(lanes: Any, line: Any, channel: int, decay: Any, arrays: Any, grad_edge_cost: Any) -> None:
    """The filter is symmetric. An edge's gradient is the values on each side times the gradients on the other."""
    values, grad_output, prefix_sum, grad_values = arrays
    _store_prefix_sums(lanes, line, channel, decay, values, prefix_sum)
    _store_prefix_sums(lanes, line, channel, decay, grad_output, grad_values)
    stride, suffix, grad_suffix = len(values) // len(decay), _ZERO * lanes, _ZERO * lanes
    for pixel in line[::-1]:
        offset = pixel * stride + channel
        suffix = suffix + load_like(values, offset, lanes)
        grad_suffix = grad_suffix + load_like(grad_output, offset, lanes)
        prefix, grad_prefix = load_like(prefix_sum, offset, lanes), load_like(grad_values, offset, lanes)
        store(grad_values, offset, grad_suffix + grad_prefix)
        add_to(grad_edge_cost, pixel, -reduce_add((prefix * grad_suffix + grad_prefix * suffix,))[0])
        suffix, grad_suffix = decay[pixel] * suffix + _FLOOR, decay[pixel] * grad_suffix + _FLOOR


@kernel
def _forward_loop(lines: Any, decay: Any, values: Any, output: Any) -> None:
    for line in prange(len(lines)):
        for channel in range(0, len(values) // len(decay), SIMD_WIDTH):
            _forward_line(load(LANE_INDICES, 0), lines[line], channel, decay, values, output)


@inlined
def _forward_thread(index: int, lines: Any, decay: Any, values: Any, output: Any) -> None:
    stride = len(values) // len(decay)
    _forward_line(_ZERO, lines[index // stride], index % stride, decay, values, output)


@kernel
def _backward_loop(
    lines: Any, decay: Any, values: Any, grad_output: Any, prefix_sum: Any, grad_values: Any, grad_edge_cost: Any
) -> None:
    for line in prange(len(lines)):
        for channel in range(0, len(values) // len(decay), SIMD_WIDTH):
            arrays = (values, grad_output, prefix_sum, grad_values)
            _backward_line(load(LANE_INDICES, 0), lines[line], channel, decay, arrays, grad_edge_cost)


@inlined
def _backward_thread(
    index: int,
    lines: Any,
    decay: Any,
    values: Any,
    grad_output: Any,
    prefix_sum: Any,
    grad_values: Any,
    grad_edge_cost: Any,
) -> None:
    stride, arrays = len(values) // len(decay), (values, grad_output, prefix_sum, grad_values)
    _backward_line(_ZERO, lines[index // stride], index % stride, decay, arrays, grad_edge_cost)


_forward, _backward = Kernel(_forward_loop, _forward_thread), Kernel(_backward_loop, _backward_thread)
