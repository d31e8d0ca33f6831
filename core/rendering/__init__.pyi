from .renderer import (
    list_measurements as list_measurements,
    render as render,
    render_tiles as render_tiles,
    require_measurements as require_measurements,
)
from .support import colorize_support as colorize_support, compute_point_support as compute_point_support
from .tiles import Tile as Tile
