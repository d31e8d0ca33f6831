"""The on-disk cache of compiled kernels. Each file is named by its fingerprint, so none is ever stale."""

import hashlib
import os
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from numba.core import compiler, serialize
from numba.core.caching import NullCache
from numba.core.runtime import rtsys
from platformdirs import user_cache_path

from core.kernels.fingerprint import compute_fingerprint

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    """Return the directory of compiled kernels: under `NUMBA_CACHE_DIR` if it is set, or the user's cache."""
    return Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache_path()) / "scene-state" / "kernels"


def read_binary(fingerprint: str) -> bytes | None:
    """Return the cached binary, or None if it is missing, unreadable or corrupt."""
    try:
        contents = (get_cache_directory() / fingerprint).read_bytes()
    except OSError:
        return None
    checksum, binary = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
    return binary if hashlib.sha256(binary).digest() == checksum else None


def write_binary(fingerprint: str, binary: bytes) -> None:
    """Store `binary` atomically. If the directory is not writable, each process compiles for itself."""
    temporary_path = get_cache_directory() / f"{uuid4().hex}.tmp"
    try:
        temporary_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_bytes(hashlib.sha256(binary).digest() + binary)
        temporary_path.replace(temporary_path.with_name(fingerprint))
    except OSError:
        with suppress(OSError):
            temporary_path.unlink()


def report_compilation(function: Any) -> None:
    """Tell an interactive user why the program pauses."""
    from rich.console import Console

    console = Console(stderr=True)
    if console.is_terminal or console.is_jupyter:
        name = f"{function.__module__.rpartition('.')[2]}.{function.__name__.lstrip('_')}"
        console.print(f"Compiling the kernel {name} (first use only)", style="dim", markup=False, highlight=False)


class DispatcherCache(NullCache):
    """Connects the Numba dispatcher of a CPU kernel to the cache."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return the compiled function for `signature`, or None to make the dispatcher compile it."""
        # Numba's own cache refreshes the whole context here, which imports every lowering rule. Loading needs none.
        rtsys.initialize(target_context)
        if (binary := read_binary(self._compute_key(signature, target_context))) is None:
            report_compilation(self._dispatcher)
            return None
        if b"_numba_hashsecret" in binary:
            # The one exception: string hashing links to symbols that its lowering module defines.
            target_context.refresh()
        return compiler.CompileResult._rebuild(target_context, *pickle.loads(binary))

    def save_overload(self, signature: Any, result: Any) -> None:
        """Store a compiled function, unless it embeds addresses of this process."""
        if not result.library.has_dynamic_globals:
            write_binary(self._compute_key(signature, result.target_context), serialize.dumps(result._reduce()))

    def _compute_key(self, signature: Any, target_context: Any) -> str:
        settings = [os.environ.get(name) for name in ("NUMBA_BOUNDSCHECK", "NUMBA_OPT", "NUMBA_DEBUGINFO")]
        return compute_fingerprint(self._dispatcher, signature, target_context.codegen().magic_tuple(), settings)
