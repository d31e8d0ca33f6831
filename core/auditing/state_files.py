"""Pairs a state file with the frames of its capture."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from core.auditing.context import AuditContext, RenderedView, Sample
from core.captures import Capture, Frame, frame_cameras, load_frame_images, load_labelled_views
from core.data_validation import validate_capture
from core.devices import resolve_device
from core.errors import UserError
from core.extension.dataset import select_evenly_spaced
from core.geometry.resizing import compute_size_with_area
from core.io import read_header
from core.records import SceneState
from core.registry import Registry, open_capture
from core.storage import load_state

# A frame matches its context camera within this distance in voxels, and this angle in radians.
MAX_POSITION_ERROR, MAX_DIRECTION_ERROR = 1.0, 0.1


@attrs.frozen(eq=False)
class StateContext(AuditContext):
    """One stored state, the names of its frames in provenance order, and the reason for each excluded frame."""

    frame_names: Sequence[str]
    left_out: Mapping[str, str]


def load_state_context(
    path: Path,
    data: str | Path | None,
    view_count: int,
    pose_convention: str | None,
    device: str,
    registry: Registry,
) -> StateContext:
    """Load the state at `path`, with up to `view_count` input and held-out frames of the capture `data`."""
    state, notes = load_state(path, registry=registry), read_header(path, "state").get("notes", {})
    cameras = state.require_context_cameras()
    if len(cameras.intrinsics) != 1:
        raise UserError(f"{path} holds a batch of {len(cameras.intrinsics)} states, and an audit takes one.")
    state = state.to(resolve_device(device))
    names, left_out = (
        notes.get("frames") or [f"view {index}" for index in range(cameras.count)],
        dict(notes.get("left_out", {})),
    )
    input_indices = select_evenly_spaced(range(cameras.count), view_count)
    if data is None:
        cameras = state.require_context_cameras()
        input_views = [RenderedView(names[index], state, cameras.select([index])) for index in input_indices]
        return StateContext([state], input_views, [], None, names, left_out)

    capture = open_capture(data, pose_convention=pose_convention or notes.get("pose_convention"), registry=registry)
    input_frames, held_out_frames = _find_input_frames(path, state, names, capture), []
    audited_names = {*names, *left_out}
    if any(frame.name not in audited_names for frame in capture.frames):
        # The encoder did not validate these frames, and a wrong pose would count as the state's error.
        validation = validate_capture(capture)
        held_out_frames = [frame for frame in validation.frames if frame.name not in audited_names]
        left_out |= {
            item.name: f"{item.cause}. {item.detail}".strip()
            for item in validation.excluded
            if item.name not in audited_names
        }
    images = load_frame_images([input_frames[index] for index in input_indices], cameras.height * cameras.width)
    inputs = [_load_sample(state, image.frame) for image in images]
    samples = [_load_sample(state, frame) for frame in select_evenly_spaced(held_out_frames, view_count)]
    return StateContext([state], inputs, samples, None, names, left_out)


def _find_input_frames(path: Path, state: SceneState, names: Sequence[str], capture: Capture) -> list[Frame]:
    """Return the frames of `capture` that have `names`. Raise `UserError` unless they have the state's poses."""
    frames_by_name = {frame.name: frame for frame in capture.frames}
    advice = "Give --data the capture that the state was encoded from."
    for name in names:
        if name not in frames_by_name:
            raise UserError(f"{path} was built from the frame '{name}', which {capture.path} lacks. {advice}")
    frames = [frames_by_name[name] for name in names]
    expected = state.volume.localize(state.require_context_cameras())
    actual = state.volume.localize(frame_cameras(frames, (1, 1)).to(state.color.device))
    position_error = (actual.position - expected.position).norm(dim=-1).median()
    direction_error = (actual.rotation - expected.rotation)[..., 2].norm(dim=-1).median()
    if position_error > MAX_POSITION_ERROR or direction_error > MAX_DIRECTION_ERROR:
        raise UserError(f"The frames of {capture.path} have other poses than the cameras of {path}. {advice}")
    return frames


def _load_sample(state: SceneState, frame: Frame) -> Sample:
    """Load `frame` in its own aspect ratio, with at most as many pixels as the state's context cameras."""
    cameras, size = state.require_context_cameras(), (frame.lens.height, frame.lens.width)
    if size[0] * size[1] > cameras.height * cameras.width:
        size = compute_size_with_area(*size, cameras.height * cameras.width)
    target = load_labelled_views([frame], size).to(state.color.device)
    return Sample(frame.name, state, target.views.cameras, target)
