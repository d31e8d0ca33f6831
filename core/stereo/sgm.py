"""Semi-global matching, which propagates depth across textureless regions: a reference and its fused kernel."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numba import prange
from torch import Tensor
from torch.nn import functional

from core.kernels.dispatch import Kernel, can_fuse, inlined, kernel
from core.kernels.simd import WARP_SIZE, get_warp_lane, get_warp_size, reduce_warp_min, sync_warp

# The penalties P1 and P2, for adjacent pixels that differ by one depth plane and by more.
STEP_PENALTY = 0.08
JUMP_PENALTY = 3.0
# A color edge lowers the jump penalty, exponentially in its contrast, down to this fraction.
MIN_JUMP_FRACTION = 0.1
EDGE_CONTRAST = 0.05
# Scales the first pass, whose costs the second pass would otherwise count many times.
FIRST_PASS_WEIGHT = 0.6
# The axes of a cost volume for horizontal and vertical scanlines.
WIDTH_AXIS, HEIGHT_AXIS = 3, 2


def aggregate_costs_sgm(
    cost: Float[Tensor, "batch view height width depth"], images: Float[Tensor, "batch view 3 height width"]
) -> Float[Tensor, "batch view height width depth"]:
    """Aggregate the non-negative `cost` along rows and columns, up to a constant for each pixel.

    Edges in `images` lower the penalty for depth discontinuities.
    """
    scan = scan_fused if can_fuse(cost) else scan_reference
    penalties = {}
    for axis in (WIDTH_AXIS, HEIGHT_AXIS):
        contrast = images.diff(dim=axis + 1).abs().mean(2).movedim(axis, 3)
        smoothness = (-contrast / EDGE_CONTRAST).exp()
        penalties[axis] = JUMP_PENALTY * (MIN_JUMP_FRACTION + (1 - MIN_JUMP_FRACTION) * smoothness)

    def scan_axes(first: int, second: int) -> Tensor:
        return scan(scan(cost, penalties[first], first).mul_(FIRST_PASS_WEIGHT), penalties[second], second)

    return scan_axes(WIDTH_AXIS, HEIGHT_AXIS).add_(scan_axes(HEIGHT_AXIS, WIDTH_AXIS))


def scan_reference(
    cost: Float[Tensor, "batch view height width depth"],
    penalties: Float[Tensor, "batch view line edge"],
    axis: int,
) -> Float[Tensor, "batch view height width depth"]:
    """Add to `cost` the minimum path costs from both ends of each scanline along `axis`.

    `penalties` holds the jump penalty between each two adjacent pixels.
    """

    def compute_messages(cost: Tensor, penalties: Tensor) -> Tensor:
        messages = [torch.zeros_like(cost.select(axis, 0))]
        for pixel_cost, penalty in zip(cost.unbind(axis), penalties.unbind(-1), strict=False):
            path_cost = messages[-1] + pixel_cost
            path_cost = path_cost - path_cost.amin(-1, keepdim=True)
            padded = functional.pad(path_cost, (1, 1), value=torch.inf)
            step_cost = torch.minimum(padded[..., :-2], padded[..., 2:]) + STEP_PENALTY
            messages.append(torch.minimum(torch.minimum(path_cost, step_cost), penalty[..., None]))
        return torch.stack(messages, axis)

    reverse_messages = compute_messages(cost.flip(axis), penalties.flip(-1)).flip(axis)
    return cost + compute_messages(cost, penalties) + reverse_messages


def scan_fused(
    cost: Float[Tensor, "batch view height width depth"],
    penalties: Float[Tensor, "batch view line edge"],
    axis: int,
) -> Float[Tensor, "batch view height width depth"]:
    """Compute `scan_reference` for a non-negative `cost`."""
    output, line_count = cost.new_empty(cost.shape), penalties.shape[:-1].numel()
    pixel_indices = torch.arange(cost.shape[:-1].numel(), device=cost.device).view(cost.shape[:-1]).movedim(axis, 3)
    # The path costs have a sentinel plane at each end, which is never the minimum.
    scratch = cost.new_full((line_count, 2, cost.shape[-1] + 2), 1e9)
    _scan(line_count, *(tensor.flatten(0, -2) for tensor in (cost, penalties, pixel_indices, output)), scratch)
    return output


@inlined
def _minimum(first: float, second: float) -> float:
    return first if first < second else second


@inlined
def _scan_line(line: int, cost: Any, penalties: Any, pixel_indices: Any, output: Any, scratch: Any) -> None:
    """Scan one line in both directions. On a GPU, the threads of a warp divide the depth planes."""
    pixel_count, plane_count = pixel_indices.shape[1], cost.shape[1]
    path_cost, message, lane, stride = scratch[line, 0], scratch[line, 1], get_warp_lane(), get_warp_size()
    for position in range(pixel_count):
        pixel_cost, pixel_output = cost[pixel_indices[line, position]], output[pixel_indices[line, position]]
        for plane in range(lane, plane_count, stride):
            pixel_output[plane] = pixel_cost[plane]
    for direction in (1, -1):
        for plane in range(lane, plane_count, stride):
            message[plane] = 0
        for step in range(pixel_count - 1):
            position = step if direction == 1 else pixel_count - 1 - step
            pixel_cost = cost[pixel_indices[line, position]]
            next_output = output[pixel_indices[line, position + direction]]
            penalty = penalties[line, min(position, position + direction)]
            # Non-negative floats order as their bit patterns, and an integer minimum vectorizes.
            min_bits = np.int32(2**31 - 1)
            for plane in range(lane, plane_count, stride):
                path_cost[plane + 1] = value = message[plane] + pixel_cost[plane]
                min_bits = min(min_bits, np.float32(value).view(np.int32))
            min_cost = np.int32(reduce_warp_min(min_bits)).view(np.float32)
            sync_warp()
            for plane in range(lane, plane_count, stride):
                step_cost = _minimum(path_cost[plane], path_cost[plane + 2]) + np.float32(STEP_PENALTY)
                message[plane] = value = _minimum(_minimum(path_cost[plane + 1], step_cost) - min_cost, penalty)
                next_output[plane] += value
            sync_warp()


@kernel
def _scan_lines(cost: Any, penalties: Any, pixel_indices: Any, output: Any, scratch: Any) -> None:
    for line in prange(len(pixel_indices)):
        _scan_line(line, cost, penalties, pixel_indices, output, scratch)


_scan = Kernel(_scan_lines, _scan_line, WARP_SIZE)
