"""Hypersim's file and directory names."""

import re

SPLIT_TABLE = "metadata_images_split_scene_v1.csv"
CAMERA_TABLE = "metadata_camera_parameters.csv"
# Relative to a scene's directory.
SCENE_TABLE = "_detail/metadata_scene.csv"

SCENE_NAME_PATTERN, CAMERA_NAME_PATTERN = re.compile(r"ai_\d{3}_\d{3}"), re.compile(r"cam_\d{2}")
PARTITIONS = ("train", "val", "test")
# The encodings of the preview JPEGs, in order of preference.
ENCODINGS = ("tonemap", "gamma", "color")
LABEL_MAPS = ("depth_meters", "normal_cam")
POSE_COMPONENTS = ("positions", "orientations")


def get_pose_path(camera: str, component: str) -> str:
    """Return the scene-relative path of a trajectory's file for one of `POSE_COMPONENTS`."""
    return f"_detail/{camera}/camera_keyframe_{component}.hdf5"


def get_frame_path(camera: str, number: int, modality: str) -> str:
    """Return the scene-relative path of a frame's file, where `modality` is in `ENCODINGS` or `LABEL_MAPS`."""
    directory, suffix = ("geometry_hdf5", "hdf5") if modality in LABEL_MAPS else ("final_preview", "jpg")
    return f"images/scene_{camera}_{directory}/frame.{number:04d}.{modality}.{suffix}"
