"""Hashes a kernel together with every function and constant that the compiler inlines into it.

Numba's own cache key covers the kernel's file only, so it would reuse a binary after an edit to an imported helper.
"""

import hashlib
import inspect
import sys
from collections.abc import Iterator
from enum import Enum
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.extending import is_jitted

# These are identified by name, since the toolchain's versions are part of every fingerprint.
_TOOLCHAIN_PACKAGES = frozenset({"numba", "numba_cuda", "llvmlite", "numpy", *sys.stdlib_module_names})
_TOOLCHAIN_VERSIONS = (sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__)


def compute_fingerprint(function: Any, *settings: object) -> str:
    """Return a hex digest of `function`, its transitive dependencies, the toolchain and the reprs of `settings`.

    Bytecode is hashed, not text, so comments, line numbers and unrelated functions do not change the digest.
    """
    tokens = (repr((_TOOLCHAIN_VERSIONS, settings)), *_tokenize_value(function, set()))
    return hashlib.sha256("\0".join(tokens).encode()).hexdigest()


def _tokenize_value(value: Any, visited: set[object]) -> Iterator[str]:
    if is_jitted(value):
        yield from _tokenize_value(value.targetoptions, visited)
        yield from _tokenize_value(value.locals, visited)
        yield from _tokenize_function(value.py_func, visited)
    elif isinstance(value, FunctionType) and not _is_toolchain(value.__module__):
        # A plain function is a primitive: its module registers the code that the compiler emits for it.
        yield from _tokenize_function(value, visited)
        yield from _tokenize_module(sys.modules[value.__module__], visited)
    elif isinstance(value, CodeType):
        yield repr((value.co_code, value.co_exceptiontable, value.co_names, value.co_varnames, value.co_argcount))
        yield from _tokenize_value(value.co_consts, visited)
    elif isinstance(value, np.ndarray | np.generic):
        yield repr((value.dtype, value.shape, value.tobytes()))
    elif isinstance(value, tuple | list | dict):
        yield repr((type(value).__name__, len(value), getattr(value, "_fields", None)))
        for item in value.items() if isinstance(value, dict) else value:
            yield from _tokenize_value(item, visited)
    elif isinstance(value, set | frozenset):
        yield repr(sorted(map(repr, value)))
    elif isinstance(value, type):
        yield repr((value, getattr(value, "_fields", None), list(value) if issubclass(value, Enum) else None))
    elif isinstance(value, ModuleType | FunctionType):
        yield value.__name__
    else:
        # A repr that holds an address causes a cache miss, never a stale hit.
        yield repr(value)


def _tokenize_function(function: FunctionType, visited: set[object]) -> Iterator[str]:
    yield f"{function.__module__}.{function.__qualname__}"
    if function in visited:
        return
    visited.add(function)
    yield from _tokenize_value((function.__code__, function.__defaults__), visited)
    names = list(dict.fromkeys(_list_names(function.__code__)))
    references = [function.__globals__[name] for name in names if name in function.__globals__]
    references += [cell.cell_contents for cell in function.__closure__ or ()]
    expanded_modules = set()
    # The list grows during the loop, because `module.name` reaches a value that is not a global of the function.
    for value in references:
        yield from _tokenize_value(value, visited)
        if isinstance(value, ModuleType) and not _is_toolchain(value.__name__) and value not in expanded_modules:
            expanded_modules.add(value)
            references.extend(getattr(value, name) for name in names if hasattr(value, name))


def _tokenize_module(module: ModuleType, visited: set[object]) -> Iterator[str]:
    """Yield the source and numeric constants of `module`, and of the modules whose functions it imports."""
    if module in visited:
        return
    visited.add(module)
    yield _read_source(module)
    for name, value in list(vars(module).items()):
        if isinstance(value, int | float | np.number):
            yield f"{name}={value!r}"
        elif isinstance(value, FunctionType) and not _is_toolchain(value.__module__):
            yield from _tokenize_module(sys.modules[value.__module__], visited)


@cache
def _read_source(module: ModuleType) -> str:
    try:
        return inspect.getsource(module)
    except (OSError, TypeError):
        # An interactive session has no source file. The function's bytecode is hashed regardless.
        return module.__name__


def _list_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)


def _is_toolchain(module_name: str) -> bool:
    return module_name.partition(".")[0] in _TOOLCHAIN_PACKAGES
