"""Learned blocks that several plugins use. `legacy` pins their parameter names and output."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
