"""Loads training batches ahead of time in worker processes, so that a GPU does not wait for them.

Batches travel as temporary files. The pool's single result pipe is several times slower, and competes for the GIL.
"""

import pickle
import signal
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import loky
import torch
from loky.backend import resource_tracker

from core.config.schema import RunConfig
from core.records import Window
from core.registry.lookup import Registry
from core.training.batches import Batches

# The number of batches in flight for each worker.
PREFETCH_FACTOR = 2


class Prefetcher:
    """Returns the same windows as `Batches`, and prefetches the following steps at intervals of `stride`."""

    def __init__(self, config: RunConfig, registry: Registry, worker_count: int, stride: int) -> None:
        self._prefetch_count, self._stride, self._step_count = PREFETCH_FACTOR * worker_count, stride, config.steps
        self._pool = loky.ProcessPoolExecutor(
            worker_count, initializer=_initialize_worker, initargs=(config, registry.files)
        )
        self._futures: dict[int, Future[Path]] = {}
        self._directory = TemporaryDirectory(prefix="scene-state-batches-", ignore_cleanup_errors=True)
        # The tracker process removes the directory if this process is killed.
        resource_tracker.register(self._directory.name, "folder")

    def __getitem__(self, step: int) -> Window:
        steps = range(step, self._step_count, self._stride)[: self._prefetch_count + 1]
        self._futures = {
            index: self._futures.get(index) or self._pool.submit(_write_batch, index, self._directory.name)
            for index in steps
        }
        path = self._futures.pop(step).result()
        with path.open("rb") as file:
            window: Window = pickle.load(file)
        path.unlink()
        return window

    def close(self) -> None:
        """Terminate the workers, and remove their files."""
        self._pool.shutdown(kill_workers=True)
        self._directory.cleanup()
        resource_tracker.unregister(self._directory.name, "folder")


class _BatchPickler(pickle.Pickler):
    """Stores tensors as NumPy arrays, which protocol 5 writes and reads without an intermediate copy."""

    def reducer_override(self, value: Any) -> Any:
        is_array = type(value) is torch.Tensor and value.dtype != torch.bfloat16
        return (torch.from_numpy, (value.detach().numpy(),)) if is_array else NotImplemented


_worker_arguments: list[tuple[RunConfig, tuple[Path, ...]]] = []


def _initialize_worker(config: RunConfig, plugin_files: tuple[Path, ...]) -> None:
    # Ctrl-C signals the whole process group, and the trainer needs its workers until it has saved a checkpoint.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    torch.set_num_threads(1)
    _worker_arguments.append((config, plugin_files))


@cache
def _get_worker_batches() -> Batches:
    """Build the batches in the first task. An exception in the initializer would only break the pool."""
    config, plugin_files = _worker_arguments[0]
    batches = Batches.from_config(config, Registry(plugin_files))
    batches.dataset.prepare()
    return batches


def _write_batch(step: int, directory: str) -> Path:
    window, path = _get_worker_batches()[step], Path(directory, uuid4().hex)
    with path.open("wb") as file:
        _BatchPickler(file, protocol=5).dump(window)
    return path
