"""The stages of `core reconstruct`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import attrs
import torch

from core.auditing import audit
from core.captures import ExcludedFrame, Frame, iterate_frame_images
from core.captures.files import to_posix_path
from core.captures.loading import limit_image_size
from core.devices import resolve_device
from core.errors import UserError
from core.export import build_flythrough_cameras, export_glb, export_splats, write_flythrough
from core.export.camera_path import FRAMES_PER_SECOND, MAX_SECONDS
from core.inference import RefinementConfig, encode
from core.inference.encoding import PIXEL_RANGE
from core.io.pycolmap_process import is_pycolmap_installed
from core.reconstruction.capture_writing import select_held_out_indices, write_undistorted_capture
from core.reconstruction.defaults import DEFAULT_MAX_PIXELS, MAX_IMAGE_COUNT, MIN_IMAGE_COUNT
from core.reconstruction.poses import CAPTURE_ADVICE, NOT_POSED
from core.reconstruction.sources import Source, open_source
from core.reconstruction.stages import Stage, open_stage_runner
from core.records import SceneState
from core.registry import Registry, open_capture
from core.rendering import render
from core.scoring import compute_image_metrics
from core.storage import load_state

logger = logging.getLogger(__name__)

RUN_NAME = "pretrained"
CAPTURE_NAME = "capture"
SPLATS = Stage("splats", ("splats.ply",))
MESH = Stage("mesh", ("mesh.glb",))
FLYTHROUGH = Stage("flythrough", ("flythrough.mp4",))
REPORT = Stage("report", ("report.html",))
STATE = Stage("state", ("state.safetensors",), (SPLATS, MESH, FLYTHROUGH, REPORT))
CAPTURE = Stage("capture", (f"{CAPTURE_NAME}/transforms.json", f"{CAPTURE_NAME}/images/*"), (STATE,))

# The limits of the fly-through's sides in pixels. The capture's images have at most this area, or the working size.
MAX_SHORT_SIDE, MAX_LONG_SIDE = 1080, 1920
MAX_DEFAULT_FLYTHROUGH_SECONDS = 10
# With a larger fraction of unposed images, the warning includes `CAPTURE_ADVICE`.
MAX_UNPOSED_FRACTION = 0.1
REPORT_FRAME_COUNT = 4


@attrs.frozen
class Reconstruction:
    """The result of `reconstruct`."""

    # The path of each output, by the name of its stage.
    files: Mapping[str, Path]
    # The number of frames with a pose, the held-out ones included.
    posed_count: int
    # The inputs that are unreadable, could not be posed, or failed the encoder's validation.
    excluded: Sequence[ExcludedFrame]
    # The (height, width) in pixels of the first frame during encoding.
    working_size: tuple[int, int]
    # The PSNR in dB, at the working size, of each frame that neither encoding nor refinement read.
    held_out_psnr: Mapping[str, float]


def reconstruct(
    source: str | Path,
    out: str | Path,
    *,
    max_pixels: int = DEFAULT_MAX_PIXELS,
    refine: RefinementConfig | None = None,
    held_out: int | None = None,
    video_frames: int | None = None,
    flythrough_seconds: float | None = None,
    pose_convention: str | None = None,
    device: str = "auto",
    registry: Registry | None = None,
    on_status: Callable[[str], None] = logger.info,
) -> Reconstruction:
    """Reconstruct `source`, a capture, a directory of photographs or a video, into the directory `out`.

    Stages that an earlier call completed with the same input and options are reused. `max_pixels` is the working
    size, as an area, and `refine` the budget of refinement. `held_out` frames are scored instead of encoded: by
    default those outside a capture's training list, or up to 4. At most `video_frames` frames of a video are used.
    `flythrough_seconds` is the duration of the output video. `pose_convention` says how a capture's poses are
    stored. `on_status` receives a line of text for each stage.
    """
    source, directory, registry = Path(source), Path(out), registry or Registry()
    refine, torch_device = refine or RefinementConfig(), resolve_device(device)
    _require_range("max_pixels", max_pixels, *PIXEL_RANGE)
    _require_range("held_out", held_out, 0, MAX_IMAGE_COUNT // 2)
    _require_range("video_frames", video_frames, MIN_IMAGE_COUNT, MAX_IMAGE_COUNT)
    _require_range("flythrough_seconds", flythrough_seconds, 0.1, MAX_SECONDS)
    capture_path, state_path = directory / CAPTURE_NAME, directory / STATE.patterns[0]
    if source.resolve().is_relative_to(capture_path.resolve()):
        raise UserError(f"The output {capture_path} would replace the input {source}. Choose another --out.")
    opened = open_source(source, video_frames, pose_convention, registry)

    @cache
    def get_state() -> SceneState:
        return load_state(state_path, registry=registry).to(torch_device)

    with open_stage_runner(directory, on_status) as runner:
        capture_pixels = max(max_pixels, MAX_SHORT_SIDE * MAX_LONG_SIDE)
        unposed = runner.run(
            CAPTURE,
            {"input": opened.compute_checksum(), "max_pixels": capture_pixels, "held_out": held_out},
            lambda staging: _write_capture(opened, staging, capture_pixels, held_out),
        )
        capture = open_capture(capture_path, registry=registry)
        frame_count, lens = len(capture.frames), capture.training_frames[0].lens
        _log_excluded_frames([ExcludedFrame(*entry) for entry in unposed], frame_count)
        height, width = limit_image_size(lens.height, lens.width, max_pixels)
        on_status(f"Frames: {frame_count:,} posed, of which {frame_count - len(capture.training_frames)} held out")
        on_status(f"Working size: {width}x{height} (--max-pixels {max_pixels})")

        def write_state(staging: Path) -> dict[str, Any]:
            options: dict[str, Any] = {"max_pixels": max_pixels, "refine": refine, "device": device}
            encoding = encode(RUN_NAME, capture_path, staging / state_path.name, registry=registry, **options)
            held_out_frames = [frame for frame in capture.frames if frame not in capture.training_frames]
            return {
                "excluded": [(frame.name, frame.cause) for frame in encoding.excluded],
                "psnr": _score_frames(encoding.state, held_out_frames, max_pixels),
            }

        def write_splats(staging: Path) -> None:
            export_splats(get_state(), staging / SPLATS.patterns[0])

        def write_mesh(staging: Path) -> None:
            export_glb(get_state(), staging / MESH.patterns[0])

        def write_video(staging: Path) -> None:
            default_seconds = build_flythrough_cameras(get_state()).count / FRAMES_PER_SECOND
            seconds = flythrough_seconds or min(default_seconds, MAX_DEFAULT_FLYTHROUGH_SECONDS)
            size = compute_flythrough_size(lens.height, lens.width)
            write_flythrough(get_state(), staging / FLYTHROUGH.patterns[0], size=size, seconds=seconds)

        def write_report(staging: Path) -> dict[str, str]:
            # audit.json is discarded, since it records the absolute path of the state.
            with TemporaryDirectory(dir=staging) as temporary:
                options: dict[str, Any] = {"windows": REPORT_FRAME_COUNT, "device": device, "registry": registry}
                result = audit(state_path, capture_path, temporary, **options)
                result.report_file.rename(staging / REPORT.patterns[0])
            return result.broken

        state_options = {"max_pixels": max_pixels, "refine": attrs.asdict(refine), "device": torch_device.type}
        encoded = runner.run(STATE, state_options, write_state)
        runner.run(SPLATS, {}, write_splats)
        runner.run(FLYTHROUGH, {"seconds": flythrough_seconds}, write_video)
        if broken_invariants := runner.run(REPORT, {}, write_report):
            logger.warning("The report lists broken invariants: %s.", ", ".join(broken_invariants))
        if is_pycolmap_installed():
            runner.run(MESH, {}, write_mesh)
        else:
            logger.warning("No mesh is written, because pycolmap is not installed.")

    paths = {stage.name: directory / stage.patterns[0] for stage in (CAPTURE, STATE, *STATE.dependents)}
    return Reconstruction(
        {name: path for name, path in paths.items() if path.exists()},
        frame_count,
        [ExcludedFrame(*entry) for entry in (*unposed, *encoded["excluded"])],
        (height, width),
        encoded["psnr"],
    )


def compute_flythrough_size(height: int, width: int) -> tuple[int, int]:
    """Reduce `height` x `width` to fit 1080p in either orientation, with the even sides that H.264 needs."""
    scale = min(1, MAX_SHORT_SIDE / min(height, width), MAX_LONG_SIDE / max(height, width))
    return max(2, round(scale * height) // 2 * 2), max(2, round(scale * width) // 2 * 2)


def _require_range(name: str, value: float | None, minimum: float, maximum: float) -> None:
    if value is not None and not minimum <= value <= maximum:
        raise UserError(f"`{name}` must be in [{minimum:,}, {maximum:,}], got {value:,}.")


def _write_capture(source: Source, staging: Path, max_pixels: int, held_out: int | None) -> list[tuple[str, str]]:
    """Return the name and cause of each excluded input, without the directories that a capture's file may hold."""
    with TemporaryDirectory(dir=staging) as temporary:
        frames, excluded = source.load_frames(Path(temporary), max_pixels)
        held_out_indices = select_held_out_indices(frames, held_out)
        write_undistorted_capture(staging / CAPTURE_NAME, frames, held_out_indices, max_pixels)
    return [(to_posix_path(frame.name).name, frame.cause) for frame in excluded]


def _log_excluded_frames(excluded: Sequence[ExcludedFrame], posed_count: int) -> None:
    for cause in dict.fromkeys(frame.cause for frame in excluded):
        names = [frame.name for frame in excluded if frame.cause == cause]
        needs_advice = cause == NOT_POSED and len(names) > MAX_UNPOSED_FRACTION * (posed_count + len(names))
        advice = f"\nThese overlap too little with the {posed_count} posed images. {CAPTURE_ADVICE}" * needs_advice
        logger.warning("Left out %d (%s): %s%s", len(names), cause, ", ".join(names), advice)


@torch.no_grad()
def _score_frames(state: SceneState, frames: Sequence[Frame], max_pixels: int) -> dict[str, float]:
    """Return the PSNR of the rendering of each of `frames` that has an unmasked pixel."""
    scores = {}
    for image in iterate_frame_images(frames, max_pixels):
        rendered = render(state, image.cameras.to(state.volume.corner.device), ["rgb"]).require("rgb")[0].cpu()
        if metrics := compute_image_metrics(rendered, image.views.images[0], torch.tensor(image.valid_mask)[None]):
            scores[image.frame.name] = metrics["psnr"]
    return scores
