"""Exclusive lock files, which keep two processes from modifying the same files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from core.errors import UserError


@contextmanager
def hold_lock(path: Path, busy_message: str) -> Iterator[None]:
    """Hold the lock file `path` and delete it afterwards. Raise `UserError(busy_message)` if it is already held."""
    with path.open("a") as lock_file:
        try:
            lock = FileLock(path, timeout=0).acquire()
        except Timeout:
            raise UserError(busy_message) from None
        with lock:
            # If the previous holder deleted the file after it was opened here, the lock may be on a stale inode.
            if os.fstat(lock_file.fileno()).st_nlink == 0:
                raise UserError(busy_message)
            try:
                yield
            finally:
                # Windows cannot delete an open file.
                with suppress(PermissionError):
                    path.unlink(missing_ok=True)
