"""What refinement reads of each context view."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from core.inference.fusion.consistency import ViewMaps
from core.inference.refinement.coverage import classify_pixels
from core.records import Cameras, SceneState, Views


class TargetView(NamedTuple):
    """A context image with its camera in grid coordinates, and what the initial state renders there."""

    image: Float[Tensor, "3 height width"]
    valid_mask: Bool[Tensor, "height width"]
    cameras: Cameras
    color: Float[Tensor, "3 height width"]
    depth: Float[Tensor, "height width"]
    confidence: Float[Tensor, "height width"]
    uncertainty: Float[Tensor, "height width"]
    # The valid pixels whose depth the other views accept, and those of them that seed Gaussians.
    surface_mask: Bool[Tensor, "height width"]
    seed_mask: Bool[Tensor, "height width"]


def build_target_views(
    state: SceneState, views: Views, valid_mask: Bool[Tensor, "view height width"]
) -> list[TargetView]:
    """Render `state` at each of its context `views`, and test the depths against each other."""
    cameras, images = state.volume.localize(views.cameras), views.images[0]
    maps = {
        "rgb": torch.empty_like(images, dtype=torch.half),
        "confidence": torch.empty_like(valid_mask, dtype=torch.half),
    }
    maps |= {name: torch.empty_like(images[:, 0]) for name in ("depth", "uncertainty")}
    for index in range(cameras.count):
        rendered = state.render_measurements(cameras.select([index]), maps.keys())
        for name, values in maps.items():
            values[index] = rendered[name].view_as(values[index])
    color, confidence, depth, uncertainty = maps.values()
    masks = classify_pixels(ViewMaps(cameras, images, valid_mask, depth, uncertainty))
    view_cameras = [cameras.select([index]) for index in range(cameras.count)]
    return list(map(TargetView, images, valid_mask, view_cameras, color, depth, confidence, uncertainty, *masks))
