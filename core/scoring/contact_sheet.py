"""A contact sheet of a few windows, for visual inspection of a run."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageOps

from core.geometry.labels import get_valid_depth
from core.io.images import colorize_depth, colorize_normal, to_pil_image
from core.records import Record

TILE_WIDTH = 160
HEADING_HEIGHT = 18
COLUMN_HEADINGS = (
    "first context view",
    "last context view",
    "target",
    "rendered",
    "true depth",
    "rendered depth",
    "rendered normal",
)


def draw_window_tiles(record: Record) -> list[Image.Image]:
    """Return one tile for each of `COLUMN_HEADINGS`, showing the first target view of `record`."""
    true_depth, valid_mask = (values[0, 0] for values in get_valid_depth(record.require_scene().truth))
    depth = record.rendered("depth")[0, 0]
    far = 1.1 * float((true_depth[valid_mask] if valid_mask.any() else depth).max())
    images = [*record.require("context")[0, [0, -1]], record.target[0, 0], record.prediction[0, 0]]
    return [
        *map(to_pil_image, images),
        colorize_depth(true_depth * valid_mask, far),
        colorize_depth(depth, far),
        colorize_normal(record.rendered("normal")[0, 0], record.require("cameras").rotation[0, 0]),
    ]


def draw_contact_sheet(rows: Sequence[Sequence[Image.Image]]) -> Image.Image:
    """Arrange `rows` of tiles under the column headings. Each tile keeps its aspect ratio."""
    row_height = max(1, *(TILE_WIDTH * tiles[-1].height // tiles[-1].width for tiles in rows))
    sheet = Image.new("RGB", (TILE_WIDTH * len(COLUMN_HEADINGS), HEADING_HEIGHT + row_height * len(rows)), "white")
    for column, heading in enumerate(COLUMN_HEADINGS):
        ImageDraw.Draw(sheet).text((column * TILE_WIDTH + 4, 2), heading, fill="black", font_size=12)
        for row, tiles in enumerate(rows):
            tile = ImageOps.pad(tiles[column], (TILE_WIDTH, row_height), color="white")
            sheet.paste(tile, (column * TILE_WIDTH, HEADING_HEIGHT + row * row_height))
    return sheet
