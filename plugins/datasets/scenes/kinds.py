"""The kinds of scenes. This module imports nothing heavy, so that the command line can list them."""

from typing import NamedTuple


class SceneKind(NamedTuple):
    """A kind's default weight in the data set, and its fields of view in degrees along the image's longer side."""

    weight: float
    field_of_view: tuple[float, float]


KINDS = {
    "tabletop": SceneKind(0.15, (40, 80)),
    "garden": SceneKind(0.16, (40, 90)),
    "facade": SceneKind(0.11, (30, 85)),
    "street": SceneKind(0.07, (55, 90)),
    "foliage": SceneKind(0.08, (40, 80)),
    "room": SceneKind(0.30, (50, 90)),
    "studio": SceneKind(0.06, (25, 55)),
    "heap": SceneKind(0.07, (25, 75)),
}
DEFAULT_KIND, DEFAULT_FRAME_COUNT, DEFAULT_IMAGE_SIZE = "tabletop", 36, (360, 480)
