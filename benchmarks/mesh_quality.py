"""Scores exported meshes against the visible true surfaces of procedural scenes.

Run `python -m benchmarks.mesh_quality RUN`, or pass `exact` in place of a run to mesh surfels at the true depth.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import attrs
import click
import numpy as np
import torch
import trimesh
from scipy.spatial import KDTree

import core
from core.geometry import compute_ray_directions
from plugins.datasets.scenes import generate_capture, generate_scene

THRESHOLD_METERS = 0.05
SKY_METERS = 1e4
SAMPLE_COUNT = 20_000
# The nearest of this many points on a surface stands for the distance to that surface.
DENSE_SAMPLE_COUNT = 3_000_000


def build_state(run: str, views: core.LabelledViews) -> core.SceneState:
    """Encode the images of `views` with `run` or, if that is "exact", put a surfel at each pixel's true depth."""
    if run != "exact":
        with TemporaryDirectory() as directory:
            return core.encode(run, core.write_capture(Path(directory, "capture"), views)).state
    volume = core.Volume(torch.eye(3).double()[None], torch.zeros(1, 3).double(), torch.ones(1).double(), (2, 2, 2))
    assert views.depth is not None
    state = core.SurfelState.build_example(attrs.evolve(views, depth=views.depth.clamp(max=SKY_METERS)), volume)
    return attrs.evolve(state, context_cameras=views.views.cameras)


def sample_visible_surface(kind: str, seed: int, frame_count: int, size: tuple[int, int]) -> np.ndarray:
    """Return the points at which the cameras' rays hit the scene, on a finer pixel grid than the images'."""
    scene, cameras = generate_scene(kind, seed, frame_count, size)
    scale = (DENSE_SAMPLE_COUNT / (frame_count * size[0] * size[1])) ** 0.5
    cameras = cameras.resized(round(scale * size[0]), round(scale * size[1]))
    origins, directions = cameras.position[0, :, None], compute_ray_directions(cameras)[0].flatten(2).mT
    points = (origins + directions * scene.cast_rays(origins, directions)[..., None]).flatten(0, 1)
    return points[points.isfinite().all(1)].numpy()


def score_mesh(surface: core.Surface, true_points: np.ndarray) -> tuple[float, float, float]:
    """Return precision, recall and F-score. Both surfaces are sampled uniformly by area."""
    mesh = trimesh.Trimesh(surface.vertices, surface.faces, process=False)
    mesh_points = trimesh.sample.sample_surface(mesh, DENSE_SAMPLE_COUNT, seed=0)[0]
    indices = np.unique(np.floor(true_points / THRESHOLD_METERS).astype(int), axis=0, return_index=True)[1]
    true_samples = true_points[np.random.default_rng(0).choice(indices, SAMPLE_COUNT)]
    precision, recall = (
        float(np.isfinite(KDTree(target).query(samples, distance_upper_bound=THRESHOLD_METERS)[0]).mean())
        for samples, target in ((mesh_points[:SAMPLE_COUNT], true_points), (true_samples, mesh_points))
    )
    return precision, recall, 2 * precision * recall / max(precision + recall, 1e-9)


@click.command()
@click.argument("run")
@click.option("--kind", "kinds", multiple=True, default=("room", "tabletop", "studio", "heap"), show_default=True)
@click.option("--seed", default=1, show_default=True)
@click.option("--frames", "frame_count", default=32, show_default=True)
@click.option("--size", type=(int, int), default=(192, 256), show_default=True, help="The height and the width.")
def main(run: str, kinds: tuple[str, ...], seed: int, frame_count: int, size: tuple[int, int]) -> None:
    """Print a row for each kind of scene."""
    click.echo("| Scene | Precision | Recall | F-score |\n| --- | --- | --- | --- |")
    for kind in kinds:
        state = build_state(run, generate_capture(kind, seed, frame_count, size))
        scores = score_mesh(core.extract_surface(state), sample_visible_surface(kind, seed, frame_count, size))
        click.echo(f"| {kind} | {' | '.join(f'{score:.2f}' for score in scores)} |")


if __name__ == "__main__":
    main()
