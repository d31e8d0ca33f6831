"""The reader for COLMAP projects."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from core.captures import (
    INVALID_POSE,
    LOST_POSE,
    Capture,
    Convention,
    ExcludedFrame,
    Frame,
    Lens,
    copy_frame_files,
    find_image,
    find_image_directory,
    find_mask,
    get_natural_sort_key,
    list_images,
    perturb_pose,
    require_mostly_valid_poses,
    to_homogeneous,
)
from core.errors import UserError
from core.extension import CaptureReader
from core.io import to_pil_image
from core.plugin import hookimpl
from core.records import LabelledViews
from plugins.datasets.colmap_model import (
    CAMERA_MODELS,
    CameraRecord,
    ImageRecord,
    count_registered_images,
    find_model_suffix,
    read_model,
    write_text_model,
)

CONVENTION = Convention(world_to_camera=True)
# Glob patterns of model directories in a project. The first group that matches a model is used.
MODEL_PATTERNS = ((".",), ("sparse/*/", "sparse"), ("colmap/sparse/*/", "colmap/sparse"))
QUATERNION_TOLERANCE = 1e-2
UNREGISTERED = "no pose"


class ColmapReader(CaptureReader):
    """A COLMAP model, in text or binary form, with its images directory."""

    name = "colmap"
    # nerfstudio and instant-ngp keep the model that they converted beside their transforms.json.
    is_fallback = True

    @classmethod
    def recognises(cls, path: Path) -> bool:
        """Return whether `path` is a model directory, or a project that contains one."""
        return bool(_list_models(path))

    @classmethod
    def write_example(cls, directory: Path, views: LabelledViews) -> Path | None:
        """Write a text model with one pinhole camera for each view."""
        cameras, camera_records, image_records = views.views.cameras, {}, []
        (directory / "images").mkdir()
        for index, image in enumerate(views.views.images[0]):
            to_pil_image(image).save(directory / "images" / f"{index}.png")
            parameters = tuple(cameras.intrinsics[0, index, [0, 1, 0, 1], [0, 1, 2, 2]].tolist())
            camera_records[index + 1] = CameraRecord("PINHOLE", cameras.width, cameras.height, parameters)
            pose = _encode_pose(cameras.camera_to_world[0, index].numpy())
            image_records.append(ImageRecord(f"{index}.png", index + 1, pose))
        write_text_model(directory, camera_records, image_records)
        return directory

    def write_altered(self, capture: Capture, frames: Sequence[Frame], directory: Path) -> Path | None:
        """Write a text model of the frames of `capture`, in which only `frames` have new images and poses."""
        cameras, images = read_model(_find_largest_model(capture.path))
        records_by_name, records = {image.name: image for image in images}, []
        for frame in capture.frames:
            record = records_by_name[frame.name]._replace(name=copy_frame_files(frame, directory, frame in frames))
            records.append(
                record._replace(pose=_encode_pose(perturb_pose(frame, capture))) if frame in frames else record
            )
        write_text_model(directory, cameras, records)
        return directory

    def read(self, path: Path) -> Capture:
        """List the largest model's registered images in name order, since COLMAP's own order is arbitrary."""
        model = _find_largest_model(path)
        project, image_directory = _find_project(model)
        cameras, images = read_model(model)

        @cache
        def get_lens(camera_id: int) -> Lens:
            try:
                return _build_lens(cameras[camera_id])
            except ValueError as error:
                raise UserError(f"Camera {camera_id} of the COLMAP model {model}: {error}") from None

        frames, absent, excluded = [], [], []
        for number, (name, camera_id, pose) in enumerate(
            sorted(images, key=lambda i: get_natural_sort_key(i.name))
        ):
            if not np.isfinite(pose).all():
                excluded.append(ExcludedFrame(name, LOST_POSE, "it is not finite", number))
            elif abs(np.linalg.norm(pose[:4]) - 1) > QUATERNION_TOLERANCE:
                excluded.append(ExcludedFrame(name, INVALID_POSE, "its rotation is not a unit quaternion", number))
            elif image := find_image(project, f"images/{name}"):
                frames.append(
                    Frame(
                        number, name, _decode_pose(pose), get_lens(camera_id), image, mask=find_mask(project, name)
                    )
                )
            else:
                absent.append(name)
        registered_names = {image.name.replace("\\", "/") for image in images}
        for image in list_images(image_directory, "**/*"):
            if (name := image.relative_to(image_directory).as_posix()) not in registered_names:
                excluded.append(ExcludedFrame(name, UNREGISTERED, f"not registered in {model}"))
        capture = Capture(path, tuple(frames), tuple(absent), convention=CONVENTION, excluded=tuple(excluded))
        return require_mostly_valid_poses(capture)


def _list_models(path: Path) -> list[Path]:
    # Without images of its own, a directory whose subdirectories hold models is a collection of captures.
    has_submodels = path.name == "sparse" or find_image_directory(path)
    for patterns in (*MODEL_PATTERNS, *([("*/",)] if has_submodels else [])):
        directories = [
            d for pattern in patterns for d in ([path] if pattern == "." else sorted(path.glob(pattern)))
        ]
        if models := list(filter(find_model_suffix, directories)):
            return models
    return []


def _find_largest_model(path: Path) -> Path:
    """COLMAP writes one model for each connected set of images, and the first need not be the largest."""
    if not (models := _list_models(path)):
        raise UserError(f"{path} contains no COLMAP model: expected `cameras` and `images` as .bin or .txt files.")
    return models[0] if len(models) == 1 else max(models, key=count_registered_images)


def _find_project(model: Path) -> tuple[Path, Path]:
    """Return the nearest directory, at or above `model`, that has an image directory, and that image directory."""
    model = Path(os.path.abspath(model))  # noqa: PTH100 - a symlinked model belongs to the project that links it.
    for project in (model, *model.parents[:3]):
        if image_directory := find_image_directory(project):
            return project, image_directory
    raise UserError(f"The COLMAP model {model} has no directory called 'images' beside or above it.")


def _decode_pose(pose: Sequence[float]) -> np.ndarray:
    # Every reader module is imported to find a reader, and SciPy takes 0.2 s.
    from scipy.spatial.transform import Rotation

    rotation = Rotation.from_quat(pose[:4], scalar_first=True).as_matrix()
    return CONVENTION.read(to_homogeneous(np.column_stack([rotation, pose[4:]])))


def _encode_pose(camera_to_world: np.ndarray) -> tuple[float, ...]:
    from scipy.spatial.transform import Rotation

    matrix = CONVENTION.write(camera_to_world)
    return (*Rotation.from_matrix(matrix[:3, :3]).as_quat(scalar_first=True).tolist(), *matrix[:3, 3].tolist())


def _build_lens(camera: CameraRecord) -> Lens:
    model = CAMERA_MODELS[camera.model_name]
    focal_lengths, (cx, cy, *coefficients) = (
        camera.parameters[: model.focal_count],
        camera.parameters[model.focal_count :],
    )
    intrinsics = np.array([[focal_lengths[0], 0, cx], [0, focal_lengths[-1], cy], [0, 0, 1]])
    distortion = (*coefficients, *[0.0] * (4 - len(coefficients)))
    return Lens(intrinsics, camera.height, camera.width, distortion, model.fisheye)


@hookimpl
def scene_state_readers() -> list[type[CaptureReader]]:
    """Register the reader."""
    return [ColmapReader]
