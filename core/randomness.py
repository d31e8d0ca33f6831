"""Random number generators keyed by seed, step and purpose, so that checkpoints need no generator state."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def generator(seed: int, step: int, purpose: str) -> np.random.Generator:
    """Return the NumPy generator for the run's `seed`, a `step` or index, and the stream name `purpose`."""
    return np.random.default_rng([seed, step, zlib.crc32(purpose.encode())])


@contextmanager
def fork_seeded_rng(seed: int, step: int, purpose: str) -> Iterator[None]:
    """Seed torch's CPU and CUDA generators as `generator` would, and restore the CPU generator on exit."""
    torch_seed, previous_state = int(generator(seed, step, purpose).integers(2**63)), torch.get_rng_state()
    # `torch.manual_seed` formats a stack trace for each backend that is not initialized.
    torch.default_generator.manual_seed(torch_seed)
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(torch_seed)
    try:
        yield
    finally:
        torch.set_rng_state(previous_state)
