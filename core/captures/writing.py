"""Writes transforms.json captures."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from core.captures.capture import Capture, stack_poses
from core.captures.frame import Frame
from core.captures.transforms import CONVENTION, DEFAULT_DEPTH_SCALE, SPLIT_KEYS, read_document
from core.errors import UserError
from core.geometry.labels import get_valid_depth
from core.io import to_pil_image, write_output_directory
from core.records import LabelledViews


def write_capture(directory: str | Path, labelled: LabelledViews) -> Path:
    """Write the images, depth, masks and cameras of `labelled`, of batch size 1, and return `directory`.

    An earlier output of this function in `directory` is replaced. No other file is.
    """
    directory, views = Path(directory), labelled.views.validate()
    if len(views.images) != 1 or views.cameras.intrinsics[..., 0, 1].any():
        raise UserError("transforms.json holds one batch item, and cameras without skew.")
    with write_output_directory(directory, ["transforms.json", "images/*"]) as staging_directory:
        _write_files(staging_directory, labelled)
    return directory


def _write_files(directory: Path, labelled: LabelledViews) -> None:
    (directory / "images").mkdir(parents=True)
    cameras, (depth, depth_mask), entries = labelled.views.cameras, get_valid_depth(labelled), []
    for index in range(cameras.count):
        (fx, _, cx), (_, fy, cy), _ = cameras.intrinsics[0, index].tolist()
        entry = {"file_path": f"images/{index:04d}.png", "fl_x": fx, "fl_y": fy, "cx": cx, "cy": cy}
        entry["transform_matrix"] = CONVENTION.write(cameras.camera_to_world[0, index].cpu().numpy()).tolist()
        to_pil_image(labelled.views.images[0, index]).save(directory / entry["file_path"])
        if depth_mask[0, index].any():
            entry["depth_file_path"] = f"images/{index:04d}_depth.npy"
            stored_depth = depth[0, index] * depth_mask[0, index] * (1 / DEFAULT_DEPTH_SCALE)
            np.save(directory / entry["depth_file_path"], stored_depth.cpu().numpy())
        if not (valid_mask := labelled.valid_mask[0, index]).all():
            entry["mask_path"] = f"images/{index:04d}_mask.png"
            Image.fromarray(valid_mask.cpu().numpy()).save(directory / entry["mask_path"])
        entries.append(entry)
    document = {"w": cameras.width, "h": cameras.height, "frames": entries}
    (directory / "transforms.json").write_text(json.dumps(document, indent=1))


def generate_noise_image(frame: Frame) -> Image.Image:
    """Return Gaussian noise at the size of the lens of `frame`."""
    return Image.effect_noise((frame.lens.width, frame.lens.height), 60)


def perturb_pose(frame: Frame, capture: Capture) -> np.ndarray:
    """Return the pose of `frame` with its axes permuted, translated by the extent of the cameras of `capture`."""
    pose = frame.camera_to_world[:, [1, 2, 0, 3]]
    pose[:3, 3] += np.ptp(stack_poses(capture.frames)[:, :3, 3], axis=0).max() or 1
    return pose


def copy_frame_files(frame: Frame, directory: Path, is_altered: bool) -> str:
    """Copy the image and mask of `frame` to `images` and `masks` under `directory`, and return the image's name.

    If `is_altered`, the image is noise. The names sort by `frame.number`.
    """
    assert frame.image is not None
    name = f"{frame.number:06d}{frame.image.suffix}"
    for subdirectory in ("images", "masks"):
        (directory / subdirectory).mkdir(exist_ok=True)
    if is_altered:
        generate_noise_image(frame).save(directory / "images" / name)
    else:
        shutil.copyfile(frame.image, directory / "images" / name)
    if frame.mask:
        shutil.copyfile(frame.mask, directory / "masks" / f"{name}.png")
    return name


def write_altered_capture(capture: Capture, altered: Sequence[Frame], directory: Path) -> Path:
    """Write a transforms.json that refers to the files of `capture`, with noise and new poses for `altered`."""
    shared, entries = read_document(capture.path)
    for frame in capture.frames:
        files = {"file_path": frame.image, "depth_file_path": frame.depth, "mask_path": frame.mask}
        entries[frame.number] |= {key: str(path.resolve()) for key, path in files.items() if path}
        entries[frame.number] |= {"w": frame.lens.width, "h": frame.lens.height}
    for frame in altered:
        names = {"file_path": f"{frame.number}.png", "depth_file_path": f"{frame.number}_depth.png"}
        for key, name in names.items():
            generate_noise_image(frame).save(directory / name, compress_level=0)
            entries[frame.number][key] = name
        entries[frame.number]["transform_matrix"] = capture.convention.write(perturb_pose(frame, capture)).tolist()
    document = {key: value for key, value in shared.items() if key not in SPLIT_KEYS.values()}
    document["frames"] = [entries[frame.number] for frame in capture.frames]
    (directory / "transforms.json").write_text(json.dumps(document))
    return directory
