"""The schema of a run's config, the presets, and parsing of files and overrides."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
