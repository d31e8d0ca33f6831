"""Exports a `SceneState` as images, video, a mesh or splats, and serves the viewer."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
