"""Selects sharp frames that are evenly spaced in image motion from a video, and extracts them upright."""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile

import cv2
import imageio_ffmpeg
import numpy as np
from jaxtyping import Float

from core.captures import read_image_size
from core.errors import UserError
from core.progress import progress_bar
from core.reconstruction.photographs import UnposedImage

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mts", ".3gp")
# The sides, in pixels, of the gray squares on which sharpness and optical flow are measured.
SHARPNESS_SIDE, FLOW_SIDE = 512, 128
# By default one frame in `DEFAULT_STRIDE` is selected, within these counts.
DEFAULT_STRIDE, MIN_DEFAULT_COUNT, MAX_DEFAULT_COUNT = 30, 60, 300
MAX_VIDEO_FRAMES = 108_000
# A frame is selected from this central fraction of its interval, so that no two selected frames are close.
CENTRAL_FRACTION = 0.6


def extract_video_frames(
    path: Path, output_directory: Path, max_pixels: int, max_count: int | None = None
) -> list[UnposedImage]:
    """Write at most `max_count` frames of the video `path` into `output_directory`, with at most `max_pixels`."""
    sharpness, motion = measure_video_frames(path)
    default_count = min(max(len(motion) // DEFAULT_STRIDE, MIN_DEFAULT_COUNT), MAX_DEFAULT_COUNT)
    indices = select_video_frames(sharpness, motion, max_count or default_count)
    # `sar` is the aspect ratio of a stored pixel. ffmpeg applies the rotation before these filters.
    factor = f"min(1,sqrt({max_pixels}/(iw*sar*ih)))"
    filters = f"select='{_format_selection(indices)}',scale='iw*sar*{factor}':'ih*{factor}',setsar=1"
    output = ["-frames:v", str(len(indices)), "-pix_fmt", "rgb24", "-compression_level", "1", "%06d.png"]
    result = subprocess.run([*_build_command(path, filters), *output], cwd=output_directory, capture_output=True)
    paths = [output_directory / f"{number:06d}.png" for number in range(1, len(indices) + 1)]
    if result.returncode or not paths[-1].exists():
        raise _create_decoding_error(path, result.stderr)
    return [
        UnposedImage(f"frame_{index:06d}", image_path, read_image_size(image_path))
        for index, image_path in zip(indices, paths, strict=True)
    ]


def measure_video_frames(path: Path) -> tuple[Float[np.ndarray, " frame"], Float[np.ndarray, " frame"]]:
    """Return each frame's variance of the Laplacian, and its mean optical flow from the previous frame."""
    command = _build_command(path, f"scale={SHARPNESS_SIDE}:{SHARPNESS_SIDE}:flags=area")
    command += ["-pix_fmt", "gray", "-f", "rawvideo", "-"]
    flow_estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    sharpness, motion, previous = [], [], None
    with TemporaryFile() as log, progress_bar("Measuring video frames", _count_video_frames(path)) as bar:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process:
            assert process.stdout
            while len(content := process.stdout.read(SHARPNESS_SIDE**2)) == SHARPNESS_SIDE**2:
                gray = np.frombuffer(content, np.uint8).reshape(SHARPNESS_SIDE, SHARPNESS_SIDE)
                sharpness.append(cv2.Laplacian(gray, cv2.CV_32F).var())
                current = cv2.resize(gray, (FLOW_SIDE, FLOW_SIDE), interpolation=cv2.INTER_AREA)
                flow = flow_estimator.calc(current if previous is None else previous, current, None)
                motion.append(np.linalg.norm(flow, axis=-1).mean())
                previous = current
                bar.advance()
        if process.returncode or not motion:
            log.seek(0)
            raise _create_decoding_error(path, log.read())
    return np.array(sharpness, float), np.array(motion, float)


def select_video_frames(
    sharpness: Float[np.ndarray, " frame"], motion: Float[np.ndarray, " frame"], max_count: int
) -> list[int]:
    """Return the index of the sharpest frame in each of `max_count` intervals of equal accumulated `motion`."""
    if len(motion) <= max_count:
        return list(range(len(motion)))
    positions = motion.cumsum() * (max_count / max(motion.sum(), 1e-9))
    intervals = np.minimum(positions.astype(int), max_count - 1)
    central_mask = np.abs(positions - intervals - 0.5) <= CENTRAL_FRACTION / 2
    # A frame outside the center wins only if every central one is less than half as sharp.
    scores = np.where(central_mask, sharpness, sharpness / 2)
    groups = (np.flatnonzero(intervals == interval) for interval in np.unique(intervals))
    return [int(group[scores[group].argmax()]) for group in groups]


def _count_video_frames(path: Path) -> int:
    """Count the packets of the video stream without decoding them, and refuse more than `MAX_VIDEO_FRAMES`."""
    output = ["-c", "copy", "-frames:v", str(MAX_VIDEO_FRAMES + 1), "-f", "framecrc", "-"]
    result = subprocess.run([*_build_command(path), *output], capture_output=True)
    if result.returncode:
        raise _create_decoding_error(path, result.stderr)
    count = sum(not line.startswith(b"#") for line in result.stdout.splitlines())
    if count > MAX_VIDEO_FRAMES:
        raise UserError(f"{path} has more than the limit of {MAX_VIDEO_FRAMES:,} frames. Trim the video.")
    return count


def _build_command(path: Path, filters: str | None = None) -> list[str]:
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-nostdin", "-v", "error", "-protocol_whitelist", "file"]
    command += ["-i", f"file:{path.resolve()}", "-map", "0:V:0"]
    # Without passthrough, ffmpeg duplicates frames to keep a constant rate.
    return [*command, "-vf", filters, "-fps_mode", "passthrough"] if filters else command


def _format_selection(indices: Sequence[int]) -> str:
    """Return an ffmpeg expression that is true for the sorted frame `indices`, nested to logarithmic depth."""
    if len(indices) == 1:
        return f"eq(n,{indices[0]})"
    middle = len(indices) // 2
    return f"({_format_selection(indices[:middle])}+{_format_selection(indices[middle:])})"


def _create_decoding_error(path: Path, log: bytes) -> UserError:
    cause = log.decode(errors="replace").strip().rpartition("\n")[2].rstrip(".")
    return UserError(f"Cannot extract frames from the video {path}: {cause or 'it has no frames'}.")
