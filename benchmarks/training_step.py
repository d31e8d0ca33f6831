"""Times and profiles the training step of one config: `python -m benchmarks.training_step PLUGIN PRESET`."""

import json
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any

import click
import torch
from torch.autograd import DeviceType

import core
from core.training.trainer import Trainer

# Enough updates for most window shapes to run once eagerly and then be captured.
WARMUP_UPDATES = 12
PRELOADED_WINDOWS = 4
PROFILED_UPDATES = 4
REPORTED_KERNELS = 40


class PreloadedBatches:
    """Cycles through a few windows, which excludes data loading from a timing."""

    def __init__(self, batches: Any) -> None:
        self._windows = [batches[step] for step in range(PRELOADED_WINDOWS)]

    def __getitem__(self, step: int) -> core.Window:
        return self._windows[step % len(self._windows)]


class StepRunner:
    """Runs consecutive updates of `trainer`."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self._accumulation = trainer, trainer.config.accumulation
        self._first_steps = count(0, self._accumulation)

    def run_updates(self, update_count: int) -> None:
        """Queue `update_count` updates without waiting for the device."""
        for _ in range(update_count):
            first_step = next(self._first_steps)
            list(self.trainer.update(range(first_step, first_step + self._accumulation)))

    def time_micro_step(self, seconds: float, warmup_updates: int = WARMUP_UPDATES) -> dict[str, float]:
        """Return the mean wall time and main-thread CPU time of a micro-step, over at least `seconds`."""
        self.run_updates(warmup_updates)
        self._synchronize()
        start, cpu_start, step_count = time.perf_counter(), time.thread_time(), 0
        while time.perf_counter() - start < seconds:
            self.run_updates(1)
            step_count += self._accumulation
        cpu_seconds = time.thread_time() - cpu_start
        self._synchronize()
        return {
            "wall_ms": 1e3 * (time.perf_counter() - start) / step_count,
            "host_ms": 1e3 * cpu_seconds / step_count,
        }

    def count_host_waits(self) -> dict[str, int]:
        """Return how often each source line synchronizes with the device during one update."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            self.run_updates(1)
            torch.cuda.set_sync_debug_mode("default")
        return Counter(f"{item.filename}:{item.lineno}" for item in caught if "called a sync" in str(item.message))

    def profile_kernels(self) -> dict[str, Any]:
        """Return the device kernels of a micro-step: their number, their total time, and the most expensive."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.run_updates(PROFILED_UPDATES)
            self._synchronize()
        step_count = PROFILED_UPDATES * self._accumulation
        kernels = [
            (event.device_time_total / 1e3 / step_count, event.count / step_count, event.key[:200])
            for event in profile.key_averages()
            if event.device_type == DeviceType.CUDA
        ]
        return {
            "launches": sum(launches for _, launches, _ in kernels),
            "device_ms": sum(milliseconds for milliseconds, _, _ in kernels),
            "slowest": [f"{ms:.3f} ms, {n:g} x {name}" for ms, n, name in sorted(kernels)[::-1][:REPORTED_KERNELS]],
        }

    def _synchronize(self) -> None:
        if self.trainer.device.type == "cuda":
            torch.cuda.synchronize()


def measure_training_step(trainer: Trainer, seconds: float) -> Iterator[tuple[str, Any]]:
    """Yield named measurements. A CPU gets only the last one, which includes data loading."""
    runner, batches = StepRunner(trainer), trainer.batches
    if trainer.device.type == "cuda":
        trainer.batches = PreloadedBatches(batches)
        trainer.model.capturable = False
        yield "eager", runner.time_micro_step(seconds / 2, PRELOADED_WINDOWS)
        yield "host_waits", runner.count_host_waits()
        yield "kernels", runner.profile_kernels()
        del trainer.model.capturable
        yield "graphs", runner.time_micro_step(seconds / 2)
        yield "peak_device_mb", torch.cuda.max_memory_allocated() / 1e6
        trainer.batches = batches
    with trainer.prefetch_batches():
        # The longer warm-up on a GPU drains the batches that the workers loaded while they started.
        yield (
            "with_data",
            runner.time_micro_step(seconds, 4 * WARMUP_UPDATES if trainer.device.type == "cuda" else 2),
        )


@click.command()
@click.argument("plugin")
@click.argument("preset")
@click.option("--set", "overrides", multiple=True, help="A config override, as in `core train`.")
@click.option("--seconds", default=3.0, help="The duration of the timing with data.")
def main(plugin: str, preset: str, overrides: tuple[str, ...], seconds: float) -> None:
    """Print one line of JSON for each measurement."""
    trainer = Trainer(core.load_config(plugin=plugin, preset=preset, overrides=overrides), core.Registry())
    for name, value in measure_training_step(trainer, seconds):
        click.echo(json.dumps({name: value}))


if __name__ == "__main__":
    main()
