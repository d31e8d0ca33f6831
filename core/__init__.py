"""scene-state: auditable 3D scene states from calibrated images.

The public names are listed in `__init__.pyi`, and each is imported on first use.
"""

import os

import lazy_loader

# By default an idle OpenMP thread spins for milliseconds. On a busy machine that takes the core from the thread it
# waits for, at every parallel operation. These limits still cover the usual gap between two operations.
# The runtimes read them when torch loads: GOMP_SPINCOUNT is in iterations, and KMP_BLOCKTIME in milliseconds.
_OPENMP_SPIN_COUNT = 3000
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", str(_OPENMP_SPIN_COUNT))
    os.environ.setdefault("KMP_BLOCKTIME", "1")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
