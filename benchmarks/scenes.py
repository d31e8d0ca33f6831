"""Prints the CPU time of one training window of the `scenes` data set, for each kind of scene."""

import time

import torch

from core import DataConfig
from core.cli import print_table
from plugins.datasets.scenes import KINDS
from plugins.datasets.scenes.dataset import Scenes, ScenesConfig

DATA = DataConfig(context_views=4, target_views=1, image_size=(128, 160))
WINDOW_COUNT = 16


def measure_window_milliseconds(kind: str) -> float:
    """Return the mean CPU time of a window. A first pass compiles the kernels and fills the asset caches."""
    dataset = Scenes(DATA, ScenesConfig(kind_weights={kind: 1}))
    for _ in range(2):
        start = time.process_time()
        for index in range(WINDOW_COUNT):
            dataset.window("train", index)
    return 1000 * (time.process_time() - start) / WINDOW_COUNT


if __name__ == "__main__":
    torch.set_num_threads(1)
    times = {kind: measure_window_milliseconds(kind) for kind in KINDS}
    times["default mix"] = sum(times[name] * kind.weight for name, kind in KINDS.items())
    print_table(
        ("kind", "CPU ms a window"), [(name, f"{value:.0f}") for name, value in times.items()], numeric=True
    )
