"""Builders and editors of captures on disk."""

import json
import math
from functools import cache

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

import core
from core.captures import load_frame_images
from core.data_validation import validate_frames
from tests.helpers.files import edit_json
from tests.helpers.rooms import make_room_views

COS, SIN = math.cos(math.radians(30)), math.sin(math.radians(30))
# OpenGL axes: rotated 30 degrees to the left about y, at (1, 2, 3).
POSE = [[COS, 0, SIN, 1], [0, 1, 0, 2], [-SIN, 0, COS, 3], [0, 0, 0, 1]]
LENS = {"fl_x": 50, "fl_y": 60, "cx": 22, "cy": 14, "w": 40, "h": 30}
ROOM_SIZE = (144, 192)


def write_single_frame(directory, lens=LENS, frame=None, image=None, name="a.png", **save_options):
    """Write a transforms.json with one frame at `POSE`, and return its path."""
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("RGB", (40, 30), (255, 51, 0))).save(directory / name, **save_options)
    frames = [{"file_path": name, "transform_matrix": POSE, **(frame or {})}]
    (directory / "transforms.json").write_text(json.dumps({**lens, "frames": frames}, indent=1))
    return directory / "transforms.json"


def load_labelled(path, size=(30, 40)):
    return core.load_labelled_views(core.open_capture(path).frames, size).validate()


def load_images(path, *arguments):
    return load_frame_images(core.open_capture(path).frames, *arguments)


@cache
def make_textured_views(count=6, index=1):
    """Return views of a procedural room that has enough texture for feature matching."""
    return make_room_views(index, count, ROOM_SIZE)


def write_textured_capture(directory, count=6, index=1):
    return core.write_capture(directory, make_textured_views(count, index))


def edit_frames(directory, change):
    """Call `change(index, entry)` on each frame entry of the transforms.json in `directory`."""
    edit_json(directory / "transforms.json", lambda d: [change(*item) for item in enumerate(d["frames"])])
    return directory


def edit_matrices(directory, change, indices=None):
    """Replace the stored matrix of the frames at `indices`, or of all frames, by `change(matrix)`."""

    def edit(index, entry):
        if indices is None or index in indices:
            entry["transform_matrix"] = change(np.array(entry["transform_matrix"])).tolist()

    return edit_frames(directory, edit)


def edit_images(directory, change, indices=None):
    """Replace each image, as a uint8 array, by `change(array)`."""
    for index, path in enumerate(sorted(directory.glob("images/????.png"))):
        if indices is None or index in indices:
            Image.fromarray(change(np.array(Image.open(path)))).save(path)
    return directory


def make_transform(degrees=(0, 0, 0), translation=(0, 0, 0)):
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = Rotation.from_rotvec(degrees, degrees=True).as_matrix(), translation
    return matrix


def rotate_frames(directory, indices):
    """Turn the images at `indices` a quarter turn counterclockwise, with their depth, lenses and poses."""
    height, width = ROOM_SIZE

    def edit(index, entry):
        if index in indices:
            np.save(path := directory / entry["depth_file_path"], np.rot90(np.load(path)))
            entry |= {"fl_x": entry["fl_y"], "fl_y": entry["fl_x"], "cx": entry["cy"], "cy": width - entry["cx"]}
            entry |= {"w": height, "h": width}

    edit_matrices(edit_images(directory, np.rot90, indices), lambda m: m @ make_transform((0, 0, -90)), indices)
    return edit_frames(directory, edit)


def validate_directory(directory, metric=False, **options):
    capture = core.open_capture(directory, **options)
    return validate_frames(capture, load_frame_images(capture.frames), metric=metric)
