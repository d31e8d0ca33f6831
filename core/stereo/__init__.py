"""Parameter-free multi-view stereo: source view selection, plane sweeps and volume fitting."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
