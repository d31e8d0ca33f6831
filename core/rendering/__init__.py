"""The parameter-free renderer."""

from core.rendering.renderer import render

__all__ = ["render"]
