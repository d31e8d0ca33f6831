"""From photographs, a video or a capture to a state, splats, a mesh, a video and a report."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
