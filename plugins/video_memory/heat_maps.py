"""Plots revisit tails and their heat maps."""

from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from plugins.video_memory.revisit_metrics import ANCHOR_COPY_ROW, MODEL_ROW, RevisitTail, TokenErrors

# For each map: its field of `TokenErrors`, its colormap, and its range (None for that of the data).
HEAT_MAPS = {
    "um": ("log_error", "magma", (None, None)),
    "reprojection confidence": ("confidence", "viridis", (0, 1)),
}


def draw_tails(
    tails: Sequence[RevisitTail], token_errors: Sequence[TokenErrors], map_names: Sequence[str]
) -> Image.Image:
    """Plot the last frame of each of `tails` in a column, above the heat maps `map_names`. NaN is blank."""
    images = {
        "anchor": [tail.predictions[ANCHOR_COPY_ROW] for tail in tails],
        "target": [tail.truth for tail in tails],
        "generated": [tail.predictions[MODEL_ROW] for tail in tails],
    }
    height, width = tails[0].truth.shape[-2:]
    row_count, extent = len(images) + len(map_names), (0, len(tails) * width, height, 0)
    figure = Figure(figsize=(1.5 + 1.6 * len(tails), 0.2 + 1.7 * row_count * height / width), layout="compressed")
    panels = dict(zip([*images, *map_names], figure.subplots(row_count), strict=True))
    for name, frames in images.items():
        panels[name].imshow(torch.cat([video[0, -1] for video in frames], -1).movedim(0, -1).numpy(), extent=extent)
    for name in map_names:
        field, colormap, (low, high) = HEAT_MAPS[name]
        values = torch.cat([getattr(errors, field)[-1] for errors in token_errors], -1).numpy()
        figure.colorbar(
            panels[name].imshow(values, colormap, vmin=low, vmax=high, extent=extent), pad=0.01, aspect=8
        )
    for name, panel in panels.items():
        panel.set(xticks=[], yticks=[], ylabel=name.replace(" ", "\n"))
        panel.vlines(range(width, extent[1], width), 0, height, "white")
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
