"""Generates a scene and its cameras: a few handheld views for training, or a whole capture."""

import math

import attrs
import numpy as np
import torch

from core.errors import UserError, format_suggestion
from core.randomness import generator
from core.records import Cameras, LabelledViews
from plugins.datasets.scenes.assets.materials import sample_materials
from plugins.datasets.scenes.builder import SceneBuilder
from plugins.datasets.scenes.kinds import DEFAULT_FRAME_COUNT, DEFAULT_IMAGE_SIZE, DEFAULT_KIND, KINDS
from plugins.datasets.scenes.layouts import indoor, outdoor
from plugins.datasets.scenes.rendering.lighting import render_shadow_maps
from plugins.datasets.scenes.sampling import compute_axis_rotations
from plugins.datasets.scenes.scene import Scene
from plugins.datasets.scenes.sensor import Sensor
from plugins.datasets.scenes.trajectories import TrajectorySpec

LAYOUT_GENERATORS = {
    "tabletop": indoor.generate_tabletop,
    "garden": outdoor.generate_garden,
    "facade": outdoor.generate_facade,
    "street": outdoor.generate_street,
    "foliage": outdoor.generate_foliage,
    "room": indoor.generate_interior,
    "studio": indoor.generate_studio,
    "heap": indoor.generate_heap,
}
# A capture has fine texture on every surface, so that feature matching can recover its poses.
CAPTURE_DETAIL_CONTRAST = 0.06
CAPTURE_BASELINE_DEGREES, CAPTURE_SHADOW_FACTOR = 9, 2
MAX_FRAME_COUNT, MIN_IMAGE_SIDE, MAX_IMAGE_SIDE, MAX_CAPTURE_PIXELS = 1000, 8, 4096, 10**8


def validate_kind(kind: str) -> None:
    """Raise a `UserError` unless `kind` is a key of `KINDS`."""
    if kind not in KINDS:
        raise UserError(f"Unknown scene kind '{kind}'. {format_suggestion(kind, KINDS)}")


def _build_scene(
    random: np.random.Generator,
    kind: str,
    spec: TrajectorySpec,
    intrinsics: np.ndarray,
    image_size: tuple[int, int],
) -> tuple[Scene, Cameras]:
    builder = SceneBuilder(random)
    poses, illumination, camera_margin = LAYOUT_GENERATORS[kind](builder, spec)
    geometry = builder.build_geometry(poses[:, :3, 3], camera_margin)
    materials = sample_materials(random, builder.material_requests, CAPTURE_DETAIL_CONTRAST * spec.is_video)
    if spec.is_video:
        illumination = illumination._replace(
            key_shadow_size=CAPTURE_SHADOW_FACTOR * illumination.key_shadow_size,
            fill_shadow_size=CAPTURE_SHADOW_FACTOR * illumination.fill_shadow_size,
        )
    scene = Scene(geometry, materials, render_shadow_maps(geometry, illumination))
    view_intrinsics = torch.from_numpy(intrinsics).repeat(1, len(poses), 1, 1)
    return scene, Cameras(torch.from_numpy(poses)[None], view_intrinsics, *image_size)


def _create_intrinsics(field_of_view: float, height: int, width: int) -> np.ndarray:
    focal_length = max(height, width) / 2 / math.tan(math.radians(field_of_view) / 2)
    return np.array([[focal_length, 0, width / 2], [0, focal_length, height / 2], [0, 0, 1]])


def sample_handheld_scene(
    random: np.random.Generator, kind: str, frame_count: int, image_size: tuple[int, int], baseline_degrees: float
) -> tuple[Scene, Cameras]:
    """Sample a scene with `frame_count` cameras about `baseline_degrees` apart, with a random lens and roll."""
    intrinsics = _create_intrinsics(random.uniform(*KINDS[kind].field_of_view), *image_size)
    intrinsics[:2, 2] *= 1 + random.normal(0, 0.02 if random.random() < 0.75 else 0.15, 2)
    intrinsics[1, 1] *= 1 + random.normal(0, 0.003 if random.random() < 0.9 else 0.08)
    spec = TrajectorySpec(
        frame_count, math.radians(baseline_degrees), min(image_size) / 2 / intrinsics[0, 0], False
    )
    scene, cameras = _build_scene(random, kind, spec, intrinsics, image_size)
    # A quarter turn is a portrait photograph that is stored as a landscape, or the reverse.
    roll = random.normal(0, 0.03 if random.random() < 0.8 else 0.35)
    roll += math.pi / 2 * random.choice(4, p=(0.9, 0.045, 0.01, 0.045))
    cameras.rotation.copy_(cameras.rotation @ torch.from_numpy(compute_axis_rotations(2, roll)))
    return scene, cameras


def generate_scene(
    kind: str = DEFAULT_KIND,
    seed: int = 0,
    frame_count: int = DEFAULT_FRAME_COUNT,
    image_size: tuple[int, int] = DEFAULT_IMAGE_SIZE,
) -> tuple[Scene, Cameras]:
    """Return the scene and the cameras of the capture that `generate_capture` renders from the same arguments."""
    validate_kind(kind)
    if seed < 0:
        raise UserError(f"`seed` must be at least 0, got {seed}.")
    if not 1 <= frame_count <= MAX_FRAME_COUNT:
        raise UserError(f"`frame_count` must be in [1, {MAX_FRAME_COUNT}], got {frame_count}.")
    if not MIN_IMAGE_SIDE <= min(image_size) <= max(image_size) <= MAX_IMAGE_SIDE:
        raise UserError(
            f"Each side of `image_size` must be in [{MIN_IMAGE_SIDE}, {MAX_IMAGE_SIDE}], got {image_size}."
        )
    intrinsics = _create_intrinsics(sum(KINDS[kind].field_of_view) / 2, *image_size)
    baseline = math.radians(min(CAPTURE_BASELINE_DEGREES, 360 / frame_count))
    spec = TrajectorySpec(frame_count, baseline, min(image_size) / 2 / intrinsics[0, 0], True)
    return _build_scene(generator(seed, 0, f"scenes/capture/{kind}"), kind, spec, intrinsics, image_size)


def generate_capture(
    kind: str = DEFAULT_KIND,
    seed: int = 0,
    frame_count: int = DEFAULT_FRAME_COUNT,
    image_size: tuple[int, int] = DEFAULT_IMAGE_SIZE,
) -> LabelledViews:
    """Render a procedural scene along a smooth camera path, with exact poses, depth and normals.

    Args:
        kind: A key of `KINDS`.
        seed: A non-negative integer that selects the scene.
        frame_count: The number of views.
        image_size: (height, width) in pixels.

    Returns:
        Views of batch size 1 with one pinhole lens and one exposure. The world is in meters, with z up. Depth is
        planar z, and +inf on the sky and on empty backgrounds.
    """
    scene, cameras = generate_scene(kind, seed, frame_count, image_size)
    if (pixel_count := frame_count * math.prod(image_size)) > MAX_CAPTURE_PIXELS:
        raise UserError(
            f"A capture holds at most {MAX_CAPTURE_PIXELS:,} pixels, got {pixel_count:,}. "
            "Reduce `frame_count` or `image_size`."
        )
    radiance = scene.render_radiance(cameras)
    views = Sensor.from_radiance(radiance).expose(generator(seed, 0, "scenes/sensor"), radiance)
    return attrs.evolve(radiance, views=views)
