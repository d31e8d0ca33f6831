"""Runs code that uses pycolmap in a child process.

pycolmap's OpenMP runtime conflicts with torch's, it prints to the terminal, and its calls cannot be interrupted.
"""

import platform
import subprocess
import sys
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from tempfile import TemporaryFile

from core.errors import UserError


def is_pycolmap_installed() -> bool:
    """Return whether pycolmap is installed, without importing it. Some platforms have no wheel."""
    return find_spec("pycolmap") is not None


def require_pycolmap(description: str) -> None:
    """Raise `UserError` unless pycolmap is installed. `description` names the operation that needs it."""
    if not is_pycolmap_installed():
        raise UserError(
            f"{description} needs pycolmap, which is not installed. It may have no wheel for "
            f"{platform.system()} on {platform.machine()}: build it from COLMAP's source, or use another machine."
        )


def run_pycolmap_process(
    description: str, arguments: Iterable[object], on_output: Callable[[str], None] = lambda line: None
) -> None:
    """Run Python with the command-line `arguments`, and call `on_output` with each line of its standard output.

    A failure raises `UserError`, whose message starts with `description`. An exception here kills the child.
    """
    require_pycolmap(description)
    # -P keeps modules in the working directory from shadowing pycolmap.
    command = [sys.executable, "-P", *map(str, arguments)]
    with TemporaryFile() as log:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, errors="replace") as process:
            try:
                for line in process.stdout or ():
                    on_output(line.rstrip())
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            log.seek(0)
            last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise UserError(f"{description} failed: {last_line or f'exit status {process.returncode}'}")
