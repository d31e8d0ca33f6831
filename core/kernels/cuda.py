"""Compiles a kernel's thread function with numba-cuda, and launches it on torch's memory and stream.

Launches go straight to the CUDA driver. numba-cuda's own launcher builds an array object for every argument,
and its cache does not cover inlined functions. A launch never synchronizes, so a CUDA graph can capture it.
"""

import ctypes
import inspect
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from typing import Any

import numba
import numpy as np
import torch
from cuda.bindings import driver, nvjitlink
from numba import cuda, types
from torch import Tensor

from core.kernels.cache import read_binary, report_compilation, write_binary
from core.kernels.fingerprint import compute_fingerprint

# Raises an ImportError without numba-cuda, in which case `numba.cuda` is Numba's own deprecated target.
NUMBA_CUDA_VERSION = version("numba-cuda")
BLOCK_SIZE = 128
# The `struct` format of each scalar type, padded to one 8-byte slot.
_SLOT_FORMATS = {
    bool: "?7x",
    int: "q",
    float: "d",
    np.bool_: "?7x",
    np.int32: "i4x",
    np.int64: "q",
    np.uint32: "I4x",
    np.uint64: "Q",
    np.float32: "f4x",
    np.float64: "d",
}

# Describes one argument: (Tensor, dtype, ndim), (tuple class, member signatures) or (scalar class,).
type Signature = tuple[Any, ...]


def launch(thread: Any, count: int, threads_per_index: int, arguments: Sequence[Any]) -> None:
    """Queue `thread(index, *arguments)` for each index below `count`, on the first argument's device."""
    if count == 0:
        return
    device, thread_count = arguments[0].device, count * threads_per_index
    signature, values = flatten_arguments((thread_count, tuple(arguments)), device)
    function, layout, slot_offsets = _load_function(thread, threads_per_index, signature, device.index)
    slots = ctypes.create_string_buffer(layout.pack(*values))
    slot_addresses = slot_offsets + ctypes.addressof(slots)
    grid, block = (-(-thread_count // BLOCK_SIZE), 1, 1), (BLOCK_SIZE, 1, 1)
    stream = driver.CUstream(torch.cuda.current_stream(device).cuda_stream)
    with _push_context(device.index):
        _check_status(driver.cuLaunchKernel(function, *grid, *block, 0, stream, slot_addresses.ctypes.data, 0))


def flatten_arguments(arguments: tuple[Any, ...], device: torch.device) -> tuple[Signature, list[Any]]:
    """Return the signature of `arguments`, and the scalars that represent them in Numba's calling convention."""
    values: list[Any] = []

    def flatten(value: Any) -> Signature:
        if isinstance(value, Tensor):
            if value.device != device or not value.is_contiguous():
                raise ValueError(f"A kernel on {device} got a tensor on {value.device}, strides {value.stride()}.")
            item_size = value.element_size()
            # The first two fields point to the owner of the memory, which device code does not use.
            values.extend((0, 0, value.numel(), item_size, value.data_ptr(), *value.shape))
            values.extend(stride * item_size for stride in value.stride())
            return Tensor, value.dtype, value.ndim
        if isinstance(value, tuple):
            return type(value), tuple(map(flatten, value))
        if type(value) not in _SLOT_FORMATS:
            raise TypeError(f"A CUDA kernel takes tensors, numbers and tuples, got {type(value).__name__}.")
        values.append(value)
        return (type(value),)

    return flatten(arguments), values


def get_slot_format(signature: Signature) -> str:
    """Return the `struct` format of the scalars from `flatten_arguments`."""
    if signature[0] is Tensor:
        return "q" * (5 + 2 * signature[2])
    return _SLOT_FORMATS.get(signature[0]) or "".join(map(get_slot_format, signature[1]))


def _get_numba_type(signature: Signature) -> Any:
    if signature[0] is Tensor:
        return types.Array(numba.from_dtype(torch.empty(0, dtype=signature[1]).numpy().dtype), signature[2], "C")
    if issubclass(signature[0], tuple):
        return types.BaseTuple.from_types([_get_numba_type(member) for member in signature[1]], signature[0])
    return numba.typeof(signature[0](0))


def compile_ptx(thread: Any, threads_per_index: int, signature: Signature, capability: tuple[int, int]) -> str:
    """Return the PTX of the kernel that calls `thread`, for a compute `capability` such as (9, 0)."""

    def run_grid(thread_count: int, arguments: tuple[Any, ...]) -> None:
        thread_index = cuda.grid(1)
        if thread_index < thread_count:
            thread(thread_index // threads_per_index, *arguments)

    ptx: str = cuda.compile_ptx(run_grid, tuple(_get_numba_type(signature)), cc=capability)[0]
    return ptx


def assemble_cubin(ptx: str, capability: tuple[int, int]) -> bytes:
    """Assemble `ptx` with the toolkit's linker. A driver rejects PTX from a toolkit newer than itself."""
    linker = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx.encode(), len(ptx.encode()), "kernel.ptx")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin)


@cache
def _load_function(
    thread: Any, threads_per_index: int, signature: Signature, device_index: int
) -> tuple[Any, struct.Struct, np.ndarray]:
    capability = torch.cuda.get_device_capability(device_index)
    toolchain = (NUMBA_CUDA_VERSION, inspect.getsource(compile_ptx))
    key = compute_fingerprint(thread, threads_per_index, signature, capability, toolchain)
    if (binary := read_binary(key)) is None:
        report_compilation(thread)
        with _select_compilation_device(device_index):
            ptx = compile_ptx(thread, threads_per_index, signature, capability)
        (entry_name,) = re.findall(r"\.entry\s+([\w$]+)", ptx)
        write_binary(key, binary := entry_name.encode() + b"\0" + assemble_cubin(ptx, capability))
    name, _, cubin = binary.partition(b"\0")
    with _push_context(device_index):
        (module,) = _check_status(driver.cuModuleLoadData(cubin))
        (function,) = _check_status(driver.cuModuleGetFunction(module, name))
    layout = struct.Struct("<" + get_slot_format(signature))
    return function, layout, np.arange(0, layout.size, 8, dtype=np.uint64)


@contextmanager
def _select_compilation_device(device_index: int) -> Iterator[None]:
    """numba-cuda compiles device functions for its current device, and changes torch's when it selects one."""
    with torch.cuda.device(device_index), cuda.gpus[device_index]:
        yield


@cache
def _get_primary_context(device_index: int) -> Any:
    (device,) = _check_status(driver.cuDeviceGet(device_index))
    return _check_status(driver.cuDevicePrimaryCtxRetain(device))[0]


@contextmanager
def _push_context(device_index: int) -> Iterator[None]:
    """Make torch's context current. An autograd thread may have none, and the caller may have another device's."""
    _check_status(driver.cuCtxPushCurrent(_get_primary_context(device_index)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _check_status(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"A CUDA driver call failed with {result[0].name}.")
    return result[1:]
