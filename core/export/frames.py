"""Renders a state to numbered image and array files."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image

from core.captures import Frame, frame_cameras
from core.errors import UserError
from core.export.previews import colorize_rendering, get_depth_limits
from core.export.view_selection import DepthRange, estimate_depth_range, select_probed_indices
from core.io import read_versioned_json, write_output_directory, write_versioned_json
from core.progress import progress_bar
from core.records import MEASUREMENTS, Cameras, SceneState
from core.rendering.renderer import list_measurements, render_tiles, require_measurements
from core.rendering.tiles import Tile

logger = logging.getLogger(__name__)

MAX_PIXELS = 2**25
# Provenance has a channel for each context view. With more views than this, it is written only on request.
MAX_DEFAULT_PROVENANCE_VIEWS = 16
SUMMARY_NAME = "render.json"
FRAME_NAME_PATTERN = "[0-9][0-9][0-9][0-9]*"


@torch.no_grad()
def render_to_folder(
    state: SceneState, frames: Sequence[Frame], out: str | Path, measurements: Collection[str] | None = None
) -> None:
    """Render a batch of one at the cameras of `frames`, and write the files of each measurement into `out`.

    The files are `rgb/0000.png`, float32 `NAME/0000.npy` with channels last, and `preview/NAME/0000.png`. Given
    `measurements` replace only their own earlier files. The default ones replace the whole earlier rendering.
    """
    replaced_measurements = measurements or MEASUREMENTS
    measurements = measurements or list_default_measurements(state)
    require_measurements(state, measurements)
    if not frames:
        raise UserError("`frames` must hold at least one camera.")
    for frame in frames:
        if frame.lens.height * frame.lens.width > MAX_PIXELS:
            raise UserError(
                f"Camera {frame.number} is {frame.lens.width}x{frame.lens.height}, and the limit is "
                f"{MAX_PIXELS:,} pixels."
            )
    if not all(frame.lens.is_pinhole for frame in frames):
        logger.warning("Views are rendered without lens distortion, to match the undistorted input images.")

    def build_camera(index: int) -> Cameras:
        frame = frames[index]
        return frame_cameras([frame], (frame.lens.height, frame.lens.width)).to(state.volume.corner.device)

    patterns = [SUMMARY_NAME, *_list_patterns(replaced_measurements)]
    with write_output_directory(out, patterns) as directory, progress_bar("Rendering", len(frames)) as bar:
        summary = {"frames": len(frames), "input_checksum": _compute_input_checksum(state, frames)}
        _require_same_input(Path(out), summary, set(MEASUREMENTS).difference(replaced_measurements))
        depth_range = estimate_depth_range(state, map(build_camera, select_probed_indices(len(frames))))
        write_versioned_json(directory / SUMMARY_NAME, summary | {"depth_limits": get_depth_limits(depth_range)})
        for index in range(len(frames)):
            _write_frame(state, build_camera(index), measurements, depth_range, directory, f"{index:04d}")
            bar.advance()


def list_default_measurements(state: SceneState) -> list[str]:
    """Return every measurement of `state`, except the provenance of more than `MAX_DEFAULT_PROVENANCE_VIEWS`."""
    view_count = state.context_cameras.count if state.context_cameras else 0
    omitted = ["provenance"] if view_count > MAX_DEFAULT_PROVENANCE_VIEWS else []
    return [name for name in list_measurements(state) if name not in omitted]


def _get_image_directory(measurement: str) -> str:
    return measurement if measurement == "rgb" else f"preview/{measurement}"


def _list_patterns(measurements: Collection[str]) -> list[str]:
    images = [f"{_get_image_directory(name)}/{FRAME_NAME_PATTERN}.png" for name in measurements]
    return images + [f"{name}/{FRAME_NAME_PATTERN}.npy" for name in measurements if name != "rgb"]


def _compute_input_checksum(state: SceneState, frames: Sequence[Frame]) -> str:
    checksum = xxhash.xxh3_128()
    for _, tensor in state.named_tensors():
        checksum.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
    for frame in frames:
        size = np.array([frame.lens.height, frame.lens.width])
        checksum.update(np.concatenate([frame.camera_to_world, frame.lens.intrinsics, size], axis=None).tobytes())
    return checksum.hexdigest()


def _require_same_input(directory: Path, summary: dict[str, Any], kept_measurements: Collection[str]) -> None:
    """Refuse to leave files of `kept_measurements` beside those of another state or other cameras."""
    if not (directory / SUMMARY_NAME).exists():
        return
    previous = read_versioned_json(directory / SUMMARY_NAME)
    if all(previous.get(key, value) == value for key, value in summary.items()):
        return
    for pattern in _list_patterns(sorted(kept_measurements)):
        if path := min(directory.glob(pattern), default=None):
            raise UserError(
                f"{path} is from another state or other cameras, and would stay beside the new files. "
                "Omit --only to replace the whole rendering, or choose another --out."
            )


def _write_frame(
    state: SceneState,
    camera: Cameras,
    measurements: Collection[str],
    depth_range: DepthRange,
    directory: Path,
    stem: str,
) -> None:
    """Stream the tiles of one view to disk, so that memory holds one tile or one 8-bit image at a time."""
    image_array_paths = set()
    for tile, rendering in render_tiles(state, camera, measurements):
        for name, values in rendering.named_tensors():
            if name != "rgb":
                array = values[0, 0].movedim(0, -1) if values.ndim == 5 else values[0, 0]
                _append_tile(directory / name / f"{stem}.npy", array.float().cpu().numpy(), tile, camera)
        for name, image in colorize_rendering(rendering, camera, depth_range).items():
            image_array_paths.add(path := directory / _get_image_directory(name) / f"{stem}.npy")
            _append_tile(path, image, tile, camera)
    for path in image_array_paths:
        Image.fromarray(np.load(path)).save(path.with_suffix(".png"), compress_level=1)
        path.unlink()


def _append_tile(path: Path, values: np.ndarray, tile: Tile, camera: Cameras) -> None:
    """Append `values` to an .npy file of a whole image. Tiles arrive in row-major order."""
    path.parent.mkdir(parents=True, exist_ok=True)
    values = np.ascontiguousarray(values)
    with path.open("ab") as file:
        if tile.rows.start == tile.columns.start == 0:
            shape = (camera.height, camera.width, *values.shape[2:])
            header = np.lib.format.header_data_from_array_1_0(values) | {"shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
        file.write(values.data)
