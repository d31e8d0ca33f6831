"""Compiler options, CPU threading, and the choice between the CPU kernel, the CUDA kernel and the reference."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, wraps
from importlib import import_module
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from core.kernels.cache import DispatcherCache
from core.kernels.simd.arithmetic import floor, to_int32, where

logger = logging.getLogger(__name__)

# The no-NaN and no-infinity flags are omitted, so that comparisons still keep invalid input in bounds.
_COMPILER_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc", "arcp", "nsz"}, "error_model": "numpy"}

# The decorator for functions that kernels call, on the CPU and on CUDA.
inlined = numba.njit(forceinline=True, **_COMPILER_OPTIONS)

# The CUDA kernels and graphs have not run on a real GPU, so CUDA uses the references unless this variable is 1.
CUDA_SWITCH = "SCENE_STATE_CUDA_KERNELS"

_reference_only: ContextVar[bool] = ContextVar("reference_only", default=False)
# Numba's `workqueue` threading layer aborts the process if two threads enter it at once.
_workqueue_lock = threading.Lock()


def _create_dispatcher(function: Callable[..., Any], *, parallel: bool) -> Any:
    dispatcher = numba.njit(parallel=parallel, nogil=True, **_COMPILER_OPTIONS)(function)
    dispatcher._cache = DispatcherCache(dispatcher)
    return dispatcher


def serial_kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on first use into a cached single-threaded CPU function, which releases the GIL."""
    return _create_dispatcher(function, parallel=False)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` on first use into a cached parallel CPU loop, which any Python thread may call."""
    dispatcher = _create_dispatcher(function, parallel=True)

    @wraps(function)
    def run_loop(*arguments: Any) -> Any:
        sync_thread_count()
        with _workqueue_lock if numba.threading_layer() == "workqueue" else nullcontext():
            return dispatcher(*arguments)

    return run_loop


class Kernel(NamedTuple):
    """One computation with two schedules: a `@kernel` loop for the CPU, and an `@inlined` CUDA thread.

    Both take the same arguments, and `thread` takes its index first. With `threads_per_index=WARP_SIZE`, all
    threads of a warp get the same index and cooperate through the primitives in `simd.warp`.
    """

    loop: Any
    thread: Any
    threads_per_index: int = 1

    def __call__(self, count: int, *arguments: Any) -> None:
        """Process `count` indices on the device of the first argument. Output tensors must be contiguous."""
        values = [value.detach().contiguous() if isinstance(value, Tensor) else value for value in arguments]
        if is_on_gpu(values[0]):
            launch_threads(self, count, values)
        else:
            self.loop(*(value.numpy() if isinstance(value, Tensor) else value for value in values))


def launch_threads(kernel: Kernel, count: int, arguments: list[Any]) -> None:
    """Queue the CUDA threads of `kernel`."""
    from core.kernels.cuda import launch

    launch(kernel.thread, count, kernel.threads_per_index, arguments)


@contextmanager
def reference_operations() -> Iterator[None]:
    """Use the plain torch references instead of the fused kernels."""
    token = _reference_only.set(True)
    try:
        yield
    finally:
        _reference_only.reset(token)


def can_fuse(tensor: Tensor) -> bool:
    """Return whether a fused kernel supports the dtype and device of `tensor`, and is not disabled."""
    if tensor.dtype != torch.float32 or _reference_only.get():
        return False
    is_cuda_enabled = is_on_gpu(tensor) and os.environ.get(CUDA_SWITCH) == "1"
    return tensor.is_cpu or (is_cuda_enabled and is_cuda_compiler_available())


def is_on_gpu(tensor: Tensor) -> bool:
    """Return whether a `Kernel` runs as CUDA threads on `tensor`."""
    return tensor.is_cuda


@cache
def is_cuda_compiler_available() -> bool:
    """Return whether the `cuda` extra imports, and log a warning once if it does not."""
    try:
        import_module("core.kernels.cuda")
    # numba-cuda raises AttributeError under a NumPy that is newer than the extra allows.
    except (ImportError, AttributeError) as error:
        logger.warning("Using the slower torch references on CUDA (%s). Run `pip install '.[cuda]'`.", error)
        return False
    return True


def sync_thread_count() -> int:
    """Set Numba's thread count to torch's, and return it."""
    torch_thread_count = torch.get_num_threads()
    thread_count: int = min(torch_thread_count, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(thread_count)
    # Both use one OpenMP runtime, whose thread count Numba overwrites when it starts.
    if torch.get_num_threads() != torch_thread_count:
        torch.set_num_threads(torch_thread_count)
    return thread_count


def get_partition_count(tensor: Tensor) -> int:
    """Return how many accumulation buffers a scatter needs: one per CPU thread, or one for a GPU's atomics."""
    return 1 if is_on_gpu(tensor) else sync_thread_count()


def as_array(tensor: Tensor) -> np.ndarray:
    """Return a C-contiguous array, which shares the memory of `tensor` if that is contiguous."""
    return tensor.detach().contiguous().numpy()


@inlined
def is_in_frustum(x: Any, y: Any, z: Any, height: int, width: int) -> Any:
    """Return whether the homogeneous pixel (x, y, z) has positive depth and lies inside the image."""
    is_x_inside = (x > np.float32(0)) & (x < np.float32(width) * z)
    return is_x_inside & (y > np.float32(0)) & (y < np.float32(height) * z)


@inlined
def locate_sample(position: Any, size: int) -> tuple[Any, Any]:
    """Return the index of the sample below `position`, and the interpolation weight of the next sample.

    There are `size` >= 2 samples, centered at +0.5. `position` is clamped to them, and NaN maps to the first.
    """
    shifted, last = position - np.float32(0.5), np.float32(size - 1)
    shifted = where(shifted > np.float32(0), shifted, np.float32(0))
    shifted = where(shifted < last, shifted, last)
    lower = where(shifted < last, floor(shifted), last - np.float32(1))
    return to_int32(lower), shifted - lower
