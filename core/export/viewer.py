"""Serves an interactive viewer on the loopback interface. Every frame comes from `core.render`."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from core.captures import Frame, frame_cameras
from core.errors import UserError
from core.export.legend import build_legend_html
from core.export.previews import PREVIEW_MEASUREMENTS, colorize_rendering
from core.export.view_selection import (
    embed_poses,
    estimate_depth_range,
    estimate_up_direction,
    select_farthest_points,
    select_first_item,
)
from core.extras import import_extra
from core.geometry.resizing import compute_size_with_area
from core.records import Cameras, SceneState
from core.rendering.renderer import list_measurements, render
from core.rendering.support import MIN_OPACITY

viser = import_extra("viser", "view")

HOST = "127.0.0.1"
POLL_SECONDS = 0.02
# A frame is small while the camera moves, and is rendered again once it has been still for `IDLE_SECONDS`.
MOVING_PIXELS, STILL_PIXELS, IDLE_SECONDS = 320 * 200, 1280 * 800, 0.25
MAX_FRUSTUMS, THUMBNAIL_PIXELS = 100, 160 * 120
# In multiples of the median depth. A frustum nearer than the limit would cover the view, and is hidden.
FRUSTUM_SCALE, MIN_FRUSTUM_DISTANCE = 0.04, 0.3
FILTERED_COLOR = (40, 40, 40)
# The largest distance between the `embed_poses` vectors of a context camera and of its frame in a capture.
MAX_POSE_MISMATCH = 0.05


class _FrameRequest(NamedTuple):
    """Everything that determines a client's frame."""

    position: tuple[float, ...]
    quaternion: tuple[float, ...]
    vertical_fov: float
    size: tuple[int, int]
    measurement: str
    min_confidence: float
    shows_cameras: bool


@attrs.define
class _Session:
    """One client's controls, its frusta by view index, and the frame that it was sent last."""

    client: Any
    measurement: Any
    min_confidence: Any
    shows_cameras: Any
    legend: Any
    frustums: dict[int, Any] = attrs.field(factory=dict)
    request: _FrameRequest | None = None
    # When to render the request at full resolution, or infinity if that is done.
    refine_time: float = np.inf


class Viewer:
    """A viser server for the first batch item of `state`, at `port` or the next free one.

    The frusta show the images of the matching `frames` or, without them, the state rendered at each context camera.
    The viewer's frame has the world's axes, the first context camera as origin, and the median depth as unit.
    """

    def __init__(self, state: SceneState, port: int = 8080, frames: Sequence[Frame] = ()) -> None:
        self._state = select_first_item(state)
        self._cameras = self._state.require_context_cameras()
        self._depth_range = estimate_depth_range(self._state)
        self._origin = self._cameras.position[0, 0].double().numpy()
        embeddings = embed_poses(self._cameras, self._depth_range.median)
        self._positions, self._rotations = embeddings[:, :3], self._cameras.rotation[0].double().numpy()
        self._frustum_indices = select_farthest_points(embeddings, MAX_FRUSTUMS)
        self._frames = self._match_frames(frames) if frames else {}
        self._thumbnails: dict[int, np.ndarray] = {}
        self._sessions: dict[int, _Session] = {}

        self.server = viser.ViserServer(HOST, port, verbose=False)
        # Sharing would send the scene through a public relay.
        self.server.gui.configure_theme(show_share_button=False, show_logo=False)
        self.server.scene.set_up_direction(tuple(estimate_up_direction(self._cameras)))

    @property
    def url(self) -> str:
        """The address to open in a browser."""
        return f"http://{HOST}:{self.server.get_port()}"

    @torch.no_grad()
    def serve_forever(self) -> None:
        """Render the frames of all clients on the calling thread, until it is interrupted."""
        try:
            while True:
                self._sessions = {
                    client_id: self._sessions.get(client_id) or self._open_session(client)
                    for client_id, client in self.server.get_clients().items()
                }
                if not sum(map(self._update_session, self._sessions.values())) and not self._load_next_thumbnail():
                    time.sleep(POLL_SECONDS)
        finally:
            self.server.stop()

    def _match_frames(self, frames: Sequence[Frame]) -> dict[int, Frame]:
        """Return the frame with the pose of each context view that has one."""
        cameras = self._cameras.resized(1, 1), frame_cameras(frames, (1, 1))
        poses, intrinsics = (
            torch.cat([getattr(c, name) for c in cameras], 1) for name in ("camera_to_world", "intrinsics")
        )
        embeddings = embed_poses(Cameras(poses, intrinsics, 1, 1), self._depth_range.median)
        distances, indices = KDTree(embeddings[self._cameras.count :]).query(embeddings[: self._cameras.count])
        matches = {int(view): frames[indices[view]] for view in np.flatnonzero(distances < MAX_POSE_MISMATCH)}
        if not matches:
            raise UserError("No frame of the capture has the pose of a context view. Pass the state's own capture.")
        return matches

    def _open_session(self, client: Any) -> _Session:
        available = list_measurements(self._state)
        session = _Session(
            client,
            measurement=client.gui.add_dropdown(
                "Show", [name for name in PREVIEW_MEASUREMENTS if name in available]
            ),
            legend=client.gui.add_html(""),
            min_confidence=client.gui.add_slider(
                "Min confidence", 0.0, 1.0, 0.01, 0.0, disabled="confidence" not in available
            ),
            shows_cameras=client.gui.add_checkbox("Cameras", True),
        )
        view_index = client.gui.add_number("Go to view", 0, min=0, max=self._cameras.count - 1, step=1)
        view_index.on_update(lambda _: self._move_to_view(client, int(view_index.value)))
        self._move_to_view(client, 0)
        for index in self._thumbnails:
            self._add_frustum(session, index)
        return session

    def _compute_frustum_shape(self, index: int) -> tuple[float, float]:
        """Return the vertical field of view of a context view in radians, and its width divided by its height."""
        fx, fy, _ = self._cameras.intrinsics[0, index].diagonal().tolist()
        return 2 * np.arctan(self._cameras.height / (2 * fy)), self._cameras.width * fy / (
            self._cameras.height * fx
        )

    def _move_to_view(self, client: Any, index: int) -> None:
        with client.atomic():
            client.camera.position = self._positions[index]
            client.camera.look_at = self._positions[index] + self._rotations[index, :, 2]
            client.camera.up_direction = -self._rotations[index, :, 1]
            client.camera.fov = self._compute_frustum_shape(index)[0]

    def _load_next_thumbnail(self) -> bool:
        """Add one more frustum to every session, and return whether there was one to add."""
        if len(self._thumbnails) == len(self._frustum_indices):
            return False
        index = self._frustum_indices[len(self._thumbnails)]
        size = compute_size_with_area(self._cameras.height, self._cameras.width, THUMBNAIL_PIXELS)
        if index in self._frames:
            self._thumbnails[index] = (255 * self._frames[index].read_rgb(size)).round().astype(np.uint8)
        else:
            camera = self._cameras.select([index]).resized(*size)
            rendering = render(self._state, camera, ["rgb"])
            self._thumbnails[index] = colorize_rendering(rendering, camera, self._depth_range)["rgb"]
        for session in self._sessions.values():
            self._add_frustum(session, index)
        return True

    def _add_frustum(self, session: _Session, index: int) -> None:
        session.frustums[index] = session.client.scene.add_camera_frustum(
            f"/cameras/{index}",
            *self._compute_frustum_shape(index),
            scale=FRUSTUM_SCALE,
            thickness=1.5,
            thickness_units="screen",
            color=(255, 255, 255),
            image=self._thumbnails[index],
            wxyz=Rotation.from_matrix(self._rotations[index]).as_quat(scalar_first=True),
            position=self._positions[index],
            visible=self._is_frustum_visible(session, index),
        )
        session.frustums[index].on_click(lambda _: self._move_to_view(session.client, index))

    def _is_frustum_visible(self, session: _Session, index: int) -> bool:
        distance = np.linalg.norm(self._positions[index] - session.client.camera.position)
        return bool(session.shows_cameras.value and distance > MIN_FRUSTUM_DISTANCE)

    def _update_session(self, session: _Session) -> bool:
        """Send the client a frame if it needs one, and return whether it did."""
        camera = session.client.camera
        request = _FrameRequest(
            tuple(camera.position),
            tuple(camera.wxyz),
            camera.fov,
            (max(1, camera.image_height), max(1, camera.image_width)),
            session.measurement.value,
            session.min_confidence.value,
            session.shows_cameras.value,
        )
        if request != session.request:
            for index, frustum in session.frustums.items():
                frustum.visible = self._is_frustum_visible(session, index)
            self._send_frame(session, request, MOVING_PIXELS)
            session.request, session.refine_time = request, time.monotonic() + IDLE_SECONDS
        elif time.monotonic() >= session.refine_time:
            self._send_frame(session, request, STILL_PIXELS)
            session.refine_time = np.inf
        else:
            return False
        return True

    def _send_frame(self, session: _Session, request: _FrameRequest, max_pixels: int) -> None:
        camera, shows_depth = self._build_camera(request, max_pixels), request.measurement == "depth"
        depth_range = estimate_depth_range(self._state, [camera]) if shows_depth else self._depth_range
        names = {"rgb", "opacity", request.measurement, *(["confidence"] if request.min_confidence else [])}
        rendering = render(self._state, camera, names)
        image = colorize_rendering(rendering, camera, depth_range)[request.measurement].copy()
        if shows_depth:
            image[rendering.require("opacity")[0, 0].numpy() < MIN_OPACITY] = FILTERED_COLOR
        if request.min_confidence:
            image[rendering.require("confidence")[0, 0].numpy() < request.min_confidence] = FILTERED_COLOR
        session.client.scene.set_background_image(image, format="jpeg", jpeg_quality=92)
        session.legend.content = build_legend_html(request.measurement, camera, depth_range)

    def _build_camera(self, request: _FrameRequest, max_pixels: int) -> Cameras:
        height, width = request.size
        pose = np.eye(4)
        pose[:3, :3] = Rotation.from_quat(request.quaternion, scalar_first=True).as_matrix()
        pose[:3, 3] = self._origin + self._depth_range.median * np.array(request.position)
        focal_length = height / (2 * np.tan(request.vertical_fov / 2))
        intrinsics = np.array([[focal_length, 0, width / 2], [0, focal_length, height / 2], [0, 0, 1]])
        camera = Cameras(
            torch.from_numpy(pose)[None, None], torch.from_numpy(intrinsics)[None, None], height, width
        )
        return camera.resized(*compute_size_with_area(height, width, min(height * width, max_pixels)))
