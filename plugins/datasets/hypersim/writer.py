"""Write small data sets in Hypersim's layout, for the contract suite and the audit."""

import csv
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import h5py
import numpy as np

from core.captures import Capture, Frame, generate_noise_image
from core.geometry import compute_ray_directions
from core.io import to_pil_image
from core.records import LabelledViews
from plugins.datasets.hypersim.boundary import BOUNDARY_FILE
from plugins.datasets.hypersim.frames import get_trajectory, read_hdf5_array
from plugins.datasets.hypersim.layout import CAMERA_TABLE, SCENE_TABLE, SPLIT_TABLE, get_frame_path, get_pose_path
from plugins.datasets.hypersim.metadata import CAMERA_COLUMNS, SPLIT_COLUMNS
from plugins.datasets.hypersim.pinhole import OPENGL_TO_OPENCV, compute_pixel_to_uv

CAMERA_NAME, METERS_PER_UNIT = "cam_00", 0.0254


def write_collection(root: Path, scenes: Mapping[str, tuple[str, LabelledViews]]) -> Path:
    """Write the two official tables and `scenes`, which maps a name to a partition and views with one lens."""
    split_rows: list[Sequence[object]] = [SPLIT_COLUMNS]
    camera_rows: list[Sequence[object]] = [CAMERA_COLUMNS]
    for scene, (partition, labelled_views) in scenes.items():
        cameras = labelled_views.views.cameras
        ray_to_uv = compute_pixel_to_uv(cameras.height, cameras.width) @ cameras.intrinsics[0, 0].numpy()
        uv_to_ray = OPENGL_TO_OPENCV @ np.linalg.inv(ray_to_uv)
        camera_rows.append((scene, cameras.height, cameras.width, METERS_PER_UNIT, *uv_to_ray.flat))
        split_rows += [(scene, CAMERA_NAME, number, True, partition) for number in range(cameras.count)]
        _write_scene(root / scene, labelled_views)
    _write_table(root / SPLIT_TABLE, split_rows)
    _write_table(root / CAMERA_TABLE, camera_rows)
    return root


def write_altered_scene(capture: Capture, altered_frames: Sequence[Frame], root: Path) -> Path:
    """Copy a capture's cameras and images into `root`, with noise and other poses for `altered_frames`."""
    camera, scene_directory = get_trajectory(capture).camera, root / capture.path.name
    scene_files = (f"{capture.path.name}/{name}" for name in (SCENE_TABLE, *(f.name for f in capture.frames)))
    for name in (SPLIT_TABLE, CAMERA_TABLE, BOUNDARY_FILE, *scene_files):
        if (capture.path.parent / name).exists():
            shutil.copyfile(capture.path.parent / name, _create_parent(root / name))
    positions = read_hdf5_array(capture.path / get_pose_path(camera, "positions"), (None, 3))
    orientations = read_hdf5_array(capture.path / get_pose_path(camera, "orientations"), (None, 3, 3))
    for frame in altered_frames:
        generate_noise_image(frame).save(scene_directory / frame.name)
        ray_length = np.asarray(generate_noise_image(frame), np.float16)
        write_hdf5_array(scene_directory / get_frame_path(camera, frame.number, "depth_meters"), ray_length)
        positions[frame.number] += 1
        orientations[frame.number] = np.roll(orientations[frame.number], 1, 1)
    write_hdf5_array(scene_directory / get_pose_path(camera, "positions"), positions)
    write_hdf5_array(scene_directory / get_pose_path(camera, "orientations"), orientations)
    return scene_directory


def write_hdf5_array(path: Path, values: np.ndarray) -> None:
    """Write `values` as the one dataset of an HDF5 file, as Hypersim does."""
    with h5py.File(_create_parent(path), "w") as file:
        file.create_dataset("dataset", data=values, compression="gzip")


def _write_scene(directory: Path, labelled_views: LabelledViews) -> None:
    cameras = labelled_views.views.cameras
    positions, orientations = cameras.position[0].numpy(), cameras.rotation[0].numpy() @ OPENGL_TO_OPENCV
    write_hdf5_array(directory / get_pose_path(CAMERA_NAME, "positions"), positions / METERS_PER_UNIT)
    write_hdf5_array(directory / get_pose_path(CAMERA_NAME, "orientations"), orientations)
    ray_length_per_depth = compute_ray_directions(cameras)[0].norm(dim=1)
    for number, image in enumerate(labelled_views.views.images[0]):
        image_path = _create_parent(directory / get_frame_path(CAMERA_NAME, number, "tonemap"))
        to_pil_image(image).save(image_path, quality=100, subsampling=0)
        maps = {}
        if labelled_views.depth is not None:
            maps["depth_meters"] = (labelled_views.depth[0, number] * ray_length_per_depth[number]).numpy()
        if labelled_views.normal is not None:
            maps["normal_cam"] = labelled_views.normal[0, number].movedim(0, -1).numpy() @ orientations[number]
        for modality, values in maps.items():
            write_hdf5_array(directory / get_frame_path(CAMERA_NAME, number, modality), values.astype(np.float16))


def _write_table(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def _create_parent(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
