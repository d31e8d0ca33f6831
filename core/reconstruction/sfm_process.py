"""Incremental structure from motion with pycolmap. `poses` runs this module as a child process, without torch.

The argument is a directory with the images and `request.json`, into which `result.json` is written.
Each line of standard output is `progress DONE TOTAL DESCRIPTION`.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import pycolmap

from core.reconstruction.pair_selection import select_image_pairs

SEED = 0
# Features are extracted from copies with at most this side, in pixels.
MAX_FEATURE_SIDE, MAX_FEATURE_COUNT = 1024, 3000
PAIRS_PER_BATCH = 128
# The next attempt is made if the largest model has less than this fraction of the images.
MIN_REGISTERED_FRACTION = 0.9
# The SIFT options and mapping options of each attempt. COLMAP's default peak threshold, 0.0067, finds few features
# in small or dim images. Affine shape estimation is slower, and matches across wider baselines.
ATTEMPTS: tuple[tuple[dict[str, Any], dict[str, Any]], ...] = (
    ({"peak_threshold": 0.0033}, {}),
    (
        {"peak_threshold": 0.001, "estimate_affine_shape": True},
        {
            "mapper": {
                "init_min_num_inliers": 50,
                "init_min_tri_angle": 4.0,
                "init_max_forward_motion": 1.0,
                "abs_pose_min_num_inliers": 15,
            },
            "triangulation": {"ignore_two_view_tracks": False},
        },
    ),
)


def estimate_model(directory: Path) -> None:
    """Read the request in `directory`, and write the cameras of the largest model."""
    request = json.loads((directory / "request.json").read_bytes())
    names, thread_count, max_error = request["names"], request["thread_count"], request["max_error"]
    pycolmap.set_random_seed(SEED)
    result: dict[str, Any] = {"images": {}}
    for index, (sift_options, mapping_options) in enumerate(ATTEMPTS):
        database_path = directory / f"database_{index}.db"
        _import_images(database_path, request["cameras"])
        _extract_features(database_path, names, thread_count, sift_options)
        _match_features(database_path, names, thread_count, max_error)
        for model in _map_images(database_path, len(names), max_error, mapping_options):
            if model.num_points3D() and model.num_reg_images() > len(result["images"]):
                result = _describe_model(model)
        if len(result["images"]) >= MIN_REGISTERED_FRACTION * len(names):
            break
    (directory / "result.json").write_text(json.dumps(result))


def _import_images(database_path: Path, cameras: Sequence[dict[str, Any]]) -> None:
    """Importing before extraction makes the image IDs independent of the order in which threads finish."""
    pycolmap.Database.open(database_path).close()
    for camera in cameras:
        options = pycolmap.ImageReaderOptions(camera_model="SIMPLE_RADIAL", camera_params=camera["parameters"])
        pycolmap.import_images(
            database_path, database_path.parent, pycolmap.CameraMode.SINGLE, camera["names"], options
        )


def _print_progress(description: str, done: int, total: int) -> None:
    print("progress", done, total, description, flush=True)


def _iterate_batches[Item](description: str, items: Sequence[Item], size: int) -> Iterator[tuple[Item, ...]]:
    for index, batch in enumerate(batched(items, size)):
        _print_progress(description, index * size, len(items))
        yield batch


def _extract_features(
    database_path: Path, names: Sequence[str], thread_count: int, overrides: dict[str, Any]
) -> None:
    options = pycolmap.FeatureExtractionOptions(max_image_size=MAX_FEATURE_SIDE, num_threads=thread_count)
    options.sift.mergedict({"max_num_features": MAX_FEATURE_COUNT, **overrides})
    for batch in _iterate_batches("Extracting features", names, 4 * thread_count):
        pycolmap.extract_features(
            database_path, database_path.parent, batch, extraction_options=options, device=pycolmap.Device.cpu
        )


def _match_features(database_path: Path, names: Sequence[str], thread_count: int, max_error: float) -> None:
    with pycolmap.Database.open(database_path) as database:
        image_ids = [database.read_image_with_name(name).image_id for name in names]
        pairs = select_image_pairs(
            len(names), lambda index: np.array(database.read_descriptors(image_ids[index]).data, np.float32)
        )
    pairs_path, verification = database_path.with_name("pairs.txt"), pycolmap.TwoViewGeometryOptions()
    verification.ransac.random_seed, verification.ransac.max_error = SEED, max_error
    for batch in _iterate_batches("Matching image pairs", pairs, PAIRS_PER_BATCH):
        pairs_path.write_text("".join(f"{names[first]} {names[second]}\n" for first, second in batch))
        pycolmap.match_image_pairs(
            database_path,
            pycolmap.FeatureMatchingOptions(num_threads=thread_count),
            pycolmap.ImportedPairingOptions(match_list_path=pairs_path),
            verification,
            pycolmap.Device.cpu,
        )


def _map_images(database_path: Path, image_count: int, max_error: float, overrides: dict[str, Any]) -> list[Any]:
    # One thread gives the same model on every run.
    options = pycolmap.IncrementalPipelineOptions(
        num_threads=1,
        random_seed=SEED,
        min_model_size=3,
        extract_colors=False,
        ba_global_frames_ratio=1.3,
        ba_global_points_ratio=1.3,
        ba_global_max_refinements=2,
        ba_global_function_tolerance=1e-6,
        ba_local_function_tolerance=1e-4,
    )
    options.mapper.filter_max_reproj_error = max_error
    options.mergedict(overrides)
    registered_count = 0

    def add_images(count: int) -> None:
        nonlocal registered_count
        registered_count = min(registered_count + count, image_count)
        _print_progress("Registering images", registered_count, image_count)

    add_images(0)
    models = pycolmap.incremental_mapping(
        database_path,
        database_path.parent,
        database_path.with_name("models"),
        options,
        initial_image_pair_callback=lambda: add_images(2),
        next_image_callback=lambda: add_images(1),
    )
    return list(models.values())


def _describe_model(model: Any) -> dict[str, Any]:
    images = {
        image.name: {
            "camera_to_world": image.cam_from_world().inverse().matrix().tolist(),
            "parameters": image.camera.params.tolist(),
        }
        for image in map(model.image, model.reg_image_ids())
    }
    return {"images": images, "center": np.median([point.xyz for point in model.points3D.values()], 0).tolist()}


if __name__ == "__main__":
    pycolmap.logging.logtostderr, pycolmap.logging.minloglevel = True, pycolmap.logging.ERROR.value
    estimate_model(Path(sys.argv[1]))
