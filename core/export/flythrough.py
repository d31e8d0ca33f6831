"""Renders a video along a smooth path through a state's context views."""

import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

import imageio_ffmpeg
import numpy as np
import torch
from jaxtyping import UInt8

from core.errors import UserError
from core.export.camera_path import FRAMES_PER_SECOND, build_flythrough_cameras
from core.export.previews import colorize_rendering, require_previews
from core.export.view_selection import estimate_depth_range
from core.io import write_output_file
from core.progress import progress_bar
from core.records import SceneState
from core.rendering.renderer import render

# Players assume BT.709 for HD video and ffmpeg converts with BT.601, so the matrix is both chosen and declared.
ENCODER_ARGUMENTS = (
    *("-vf", "scale=out_color_matrix=bt709:flags=accurate_rnd", "-pix_fmt", "yuv420p"),
    *("-colorspace", "bt709", "-color_primaries", "bt709", "-color_trc", "iec61966-2-1"),
    *("-vcodec", "libx264", "-preset", "veryfast", "-crf", "18", "-movflags", "+faststart"),
)


@torch.no_grad()
def write_flythrough(
    state: SceneState,
    path: str | Path,
    *,
    size: tuple[int, int] | None = None,
    seconds: float | None = None,
    panels: Sequence[str] = ("rgb",),
) -> None:
    """Write an H.264 video of a batch of one to `path`, which ends in .mp4.

    `panels` are the measurements to show, from left to right. `size` is the (height, width) of one panel in pixels,
    by default that of the context cameras. `seconds` is the duration, by default proportional to the path's length.
    """
    require_previews(state, list(panels))
    with write_output_file(path) as staged_path:
        cameras = build_flythrough_cameras(state, size=size, seconds=seconds).to(state.volume.corner.device)
        depth_range = estimate_depth_range(state)
        with progress_bar("Rendering the fly-through", cameras.count) as bar:

            def render_frame(index: int) -> UInt8[np.ndarray, "height width 3"]:
                camera = cameras.select([index])
                images = colorize_rendering(render(state, camera, panels), camera, depth_range)
                bar.advance()
                return np.hstack([images[name] for name in panels])

            frames = map(render_frame, range(cameras.count))
            error = _encode_video(frames, (cameras.height, cameras.width * len(panels)), staged_path)
        if error:
            raise UserError(f"ffmpeg could not write {path}: {error}. Nothing was replaced.")


def _encode_video(frames: Iterable[np.ndarray], size: tuple[int, int], path: Path) -> str | None:
    """Encode RGB `frames` of `size` (height, width) to the absolute `path`. Return the cause of a failure.

    `imageio_ffmpeg.write_frames` discards the exit status, and so reports success on a full disk.
    """
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-xerror", "-f", "rawvideo", "-pix_fmt", "rgb24"]
    command += [
        "-s",
        f"{size[1]}x{size[0]}",
        "-r",
        str(FRAMES_PER_SECOND),
        "-i",
        "-",
        *ENCODER_ARGUMENTS,
        str(path),
    ]
    with TemporaryFile() as log:
        with suppress(BrokenPipeError), subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log) as process:
            assert process.stdin
            for frame in frames:
                process.stdin.write(frame.tobytes())
        log.seek(0)
        # Some versions of ffmpeg exit with 0 after they fail to write the trailer, but they all log an error.
        messages = log.read().decode(errors="replace").splitlines()
    return messages[0] if messages else f"exit status {process.returncode}" if process.returncode else None
