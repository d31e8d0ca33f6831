"""Times a workload and its peer alternately, so that both run under the same system load."""

import ctypes
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

import core

Workload = Callable[[], object]


class Result(NamedTuple):
    """The median seconds of a workload and of its peer, and the workload's peak additional memory."""

    name: str
    seconds: float
    peer: str | None = None
    peer_seconds: float | None = None
    peak_mb: float | None = None


def _time_workload(workload: Workload) -> float:
    start = time.perf_counter()
    workload()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _read_peak_memory_mb() -> float:
    """Return the peak resident set size of this process."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def _measure_added_memory_mb(workload: Workload) -> float | None:
    if sys.platform != "linux":
        return None
    # Freed memory is released first, or its reuse would not be counted. Writing 5 resets the peak.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    baseline_mb = _read_peak_memory_mb()
    workload()
    return round(_read_peak_memory_mb() - baseline_mb, 1)


def measure_workload(
    name: str,
    workload: Workload,
    peer: tuple[str, Workload] | None = None,
    *,
    repeats: int = 7,
    item_count: int = 1,
) -> Result:
    """Warm up once, which loads compiled code, then take medians. Times are divided by `item_count`."""
    workloads = [workload, *peer[1:]] if peer else [workload]
    rounds = [[_time_workload(candidate) / item_count for candidate in workloads] for _ in range(repeats + 1)][1:]
    medians = [median(column) for column in zip(*rounds, strict=True)]
    return Result(
        name,
        medians[0],
        peer[0] if peer else None,
        medians[1] if peer else None,
        _measure_added_memory_mb(workload),
    )


def build_reference_peer(workload: Workload) -> tuple[str, Workload]:
    """Return `workload` on the torch references, as a peer."""
    return "torch reference", core.reference_operations()(workload)
