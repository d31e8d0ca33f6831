"""Builders of procedural room windows."""

from core import DataConfig
from plugins.datasets.rooms.dataset import Rooms


def make_room_window(index=0, split="validation", **data):
    return Rooms(DataConfig(**data)).window(split, index)


def make_room_views(index=0, count=8, size=(24, 32)):
    """Return labelled views of one room that share their intrinsics."""
    return make_room_window(index, context_views=1, target_views=count, image_size=size).target
