"""Runs CUDA thread functions under NUMBA_DISABLE_JIT=1, with one Python thread for each lane of a warp."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import torch

BARRIER_TIMEOUT_SECONDS = 60


def emulate_launch(kernel, count, arguments):
    """Replaces `launch_threads`. Lanes synchronize only where the kernel says so."""
    values = [value.numpy() if torch.is_tensor(value) else value for value in arguments]
    lane_count, local = kernel.threads_per_index, threading.local()
    barrier, operands = threading.Barrier(lane_count, timeout=BARRIER_TIMEOUT_SECONDS), [None] * lane_count

    def reduce_over_warp(reduction, value):
        operands[local.lane] = value
        barrier.wait()
        result = reduction(operands)
        barrier.wait()
        return result

    def run_lane(lane):
        local.lane = lane
        for index in range(count):
            kernel.thread(index, *values)

    primitives = {
        "get_warp_lane": lambda: local.lane,
        "get_warp_size": lambda: lane_count,
        "sync_warp": barrier.wait,
        "reduce_warp_min": lambda value: reduce_over_warp(min, value),
        "reduce_warp_sum": lambda value: reduce_over_warp(sum, value),
    }
    with patch.dict(kernel.thread.__globals__, primitives), ThreadPoolExecutor(lane_count) as pool:
        list(pool.map(run_lane, range(lane_count)))
