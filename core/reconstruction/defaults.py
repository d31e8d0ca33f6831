"""Defaults and limits. This module imports nothing, so that the command line can show them."""

# The working size: the area, in pixels, to which images are reduced for encoding and refinement.
DEFAULT_MAX_PIXELS = 512 * 384
MIN_IMAGE_COUNT, MAX_IMAGE_COUNT = 3, 2000
