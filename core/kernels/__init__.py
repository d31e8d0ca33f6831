"""Compilation and dispatch of the fused Numba kernels, on CPU and CUDA."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
