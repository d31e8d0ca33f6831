"""Writes a small data set in this layout, from procedural rooms."""

import csv
import json
from pathlib import Path

import numpy as np

from core.io import to_pil_image
from core.randomness import generator
from core.retrieval import LatentLayout, frustum_overlap, read_unreal_rt, rt_to_poses, write_overlap_labels
from plugins.datasets.rooms.furnishing import generate_room
from plugins.datasets.rooms.rendering import render_room
from plugins.datasets.video_segments.scenes import DEPTH, FRAMES, LABELS, POSES, SegmentsConfig

TABLE = "metadata_full.csv"
SEGMENT_FRAMES, SEGMENT_STRIDE = 9, 4


def write_example_dataset(
    directory: Path, *, scenes: int = 3, frames: int = 13, size: tuple[int, int] = (36, 64)
) -> Path:
    """Render `scenes` rooms of `frames` frames each into `directory`. The camera translates, pans and returns."""
    rows = []
    for index in range(scenes):
        name = f"room_{index}"
        _write_scene(directory, name, generator(0, index, "example room"), frames, size)
        for start in range(0, frames - SEGMENT_FRAMES + 1, SEGMENT_STRIDE):
            paths = "|".join(f"{name}/{frame:04d}.png" for frame in range(start, start + SEGMENT_FRAMES))
            rows.append(
                (f"{FRAMES}/{paths}", "A furnished room, seen twice.", name, start, start + SEGMENT_FRAMES - 1)
            )
    with (directory / TABLE).open("x", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("video", "prompt", "video_name", "start_frame", "end_frame"), *rows])
    return directory


def _write_scene(
    directory: Path, name: str, random: np.random.Generator, frames: int, size: tuple[int, int]
) -> None:
    for subdirectory in (directory / POSES, directory / FRAMES / name, directory / DEPTH / name):
        subdirectory.mkdir(parents=True, exist_ok=True)
    displacement, config = np.sin(np.linspace(0, 0.9 * np.pi, frames)), SegmentsConfig()
    poses_by_frame = {
        frame: {
            "position": [100, -250 + 120 * fraction, 130],
            "rotation": [0, 0, -30 * fraction],
            "scale": [1, 1, 1],
        }
        for frame, fraction in enumerate(displacement.tolist())
    }
    pose_file = directory / POSES / f"{name}.json"
    pose_file.write_text(json.dumps({"CineCameraActor": poses_by_frame}))
    poses = rt_to_poses(read_unreal_rt(pose_file), axes="unreal", units_per_metre=config.units_per_metre)
    cameras = LatentLayout(spatial=1).cameras(poses[None], *size, horizontal_degrees=config.horizontal_degrees)
    rendered = render_room(generate_room(random, np.array([4.5, 4.0, 2.6]), poses[:, :3, 3].numpy()), cameras)
    assert rendered.depth is not None
    for frame in range(frames):
        to_pil_image(rendered.views.images[0, frame]).save(directory / FRAMES / name / f"{frame:04d}.png")
        np.save(directory / DEPTH / name / f"{frame:04d}.npy", rendered.depth[0, frame].numpy())
    write_overlap_labels(directory / LABELS / name, frustum_overlap(cameras, cameras)[0])
