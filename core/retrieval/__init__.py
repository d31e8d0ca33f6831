"""Co-visibility, reprojection and latent layouts as functions of plain tensors, independent of the trainer."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
