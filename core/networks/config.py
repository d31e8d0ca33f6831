"""The size of a lift-and-refine network."""

import attrs
from attrs.validators import ge, le


@attrs.frozen(kw_only=True)
class NetworkConfig:
    """Channels, depth and working resolution."""

    image_channels: int = attrs.field(default=8, validator=[ge(1), le(1024)])
    state_channels: int = attrs.field(default=16, validator=[ge(1), le(1024)])
    # Each block runs at half the resolution of the previous one.
    blocks: int = attrs.field(default=4, validator=[ge(1), le(8)])
    # Context images of any size are resized to about this many pixels.
    image_pixels: int = attrs.field(default=96 * 128, validator=[ge(256), le(2048**2)])
