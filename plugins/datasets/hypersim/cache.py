"""Cache resized frames in one file per trajectory, so that an interrupted build keeps most of its work."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import loky
import numpy as np
import torch

from core.errors import UserError
from core.io import read_header, save_tensors
from core.progress import progress_bar
from plugins.datasets.hypersim.frames import PixelKind, Trajectory

CONTENT_TYPE = "Hypersim cache"
# Starting a worker process costs about as much as decoding this many frames.
FRAMES_PER_WORKER = 500
# Each worker has one core.
WORKER_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class CacheEntry(NamedTuple):
    """One kind of pixels of one trajectory, at one (height, width)."""

    trajectory: Trajectory
    kind: PixelKind
    size: tuple[int, int]

    def compute_path(self, cache_directory: Path) -> Path:
        """Return a path keyed by the sources' sizes and times, so that a file in use is never replaced."""
        trajectory, digest = self.trajectory, hashlib.sha256()
        for number in trajectory.frame_numbers:
            for source in trajectory.get_source_paths(self.kind, number):
                stat = source.stat() if source.exists() else None
                digest.update(repr((source.name, stat and (stat.st_size, stat.st_mtime_ns))).encode())
        stem = f"{trajectory.scene_directory.name}.{trajectory.camera}.{self.kind}.{digest.hexdigest()[:16]}"
        return cache_directory / "x".join(map(str, self.size)) / f"{stem}.safetensors"


def prepare_cache(entries: Iterable[CacheEntry], cache_directory: Path) -> None:
    """Build the files of `entries` that are missing, stale or corrupt, and attach all to their trajectories."""
    paths = {entry: entry.compute_path(cache_directory) for entry in entries}
    if missing := {entry: path for entry, path in paths.items() if not _is_valid_cache_file(path)}:
        if not os.access(next(filter(Path.exists, (cache_directory, *cache_directory.parents))), os.W_OK):
            raise UserError(
                f"The cache directory {cache_directory} is not writable. "
                "Choose another with --set data.options.cache=DIR."
            )
        with progress_bar(f"Caching resized frames in {cache_directory}", len(missing)) as bar:
            for _ in _build_cache_files(missing):
                bar.advance()
    for entry, path in paths.items():
        entry.trajectory.cache_paths[entry.kind, entry.size] = path


def _is_valid_cache_file(path: Path) -> bool:
    try:
        return bool(read_header(path, CONTENT_TYPE))
    except UserError:
        return False


def _build_cache_files(paths: Mapping[CacheEntry, Path]) -> Iterator[None]:
    """Yield after each file. The workers are processes because h5py decodes under a global lock."""
    frame_count = sum(len(entry.trajectory.frame_numbers) for entry in paths)
    worker_count = min(loky.cpu_count(), 1 + frame_count // FRAMES_PER_WORKER)
    if worker_count == 1:
        yield from map(_build_cache_file, paths, paths.values())
        return
    executor = loky.ProcessPoolExecutor(worker_count, env=WORKER_ENVIRONMENT)
    try:
        yield from executor.map(_build_cache_file, paths, paths.values())
    finally:
        executor.shutdown(kill_workers=True)


def _build_cache_file(entry: CacheEntry, path: Path) -> None:
    trajectory = entry.trajectory
    pixels = np.stack([trajectory.read_pixels(entry.kind, n, entry.size) for n in trajectory.frame_numbers])
    save_tensors(path, CONTENT_TYPE, {"pixels": torch.from_numpy(pixels)})
