"""Times the stages of a whole capture with the built-in weights, on a procedural scene."""

from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import torch

import core
from benchmarks.timing import Result, build_reference_peer, measure_workload
from core.inference.refinement.bounds import round_seeds
from core.inference.refinement.optimization import GaussianOptimizer
from core.inference.refinement.seeding import Quadtrees
from core.inference.refinement.targets import build_target_views
from plugins.datasets.scenes import generate_capture

FRAME_COUNT, IMAGE_SIZE, GAUSSIAN_COUNT = 60, (256, 384), 150_000


@torch.no_grad()
def benchmark_whole_captures(_: Path) -> Iterator[Result]:
    """Estimate depth, fuse, refine and render. The first two are timed for each frame."""
    all_views = generate_capture("tabletop", 0, FRAME_COUNT + 1, IMAGE_SIZE).views
    views = all_views.select([index for index in range(FRAME_COUNT + 1) if index != FRAME_COUNT // 2])
    camera, architecture = (
        all_views.cameras.select([FRAME_COUNT // 2]),
        core.load_scene_model("pretrained").architecture,
    )
    depth_maps = core.estimate_depth_maps(architecture, views)
    options = {"repeats": 1, "item_count": FRAME_COUNT}
    yield measure_workload("depth_per_frame", lambda: core.estimate_depth_maps(architecture, views), **options)
    yield measure_workload("fusion_per_frame", lambda: core.fuse_depth_maps(views, depth_maps), **options)

    fused = core.fuse_depth_maps(views, depth_maps)
    targets = build_target_views(fused, views, torch.ones_like(views.images[0, :, 0], dtype=torch.bool))
    optimizer = GaussianOptimizer(
        round_seeds(Quadtrees(targets).build_seeds(GAUSSIAN_COUNT)), core.RefinementConfig().harmonics_degree
    )
    next_target = cycle(targets).__next__
    yield measure_workload(
        f"refinement_step_{optimizer.count}",
        lambda: optimizer.step(next_target(), 1.0, keeps_statistics=True),
        repeats=FRAME_COUNT,
    )
    refined = core.refine_state(fused, views, config=core.RefinementConfig(steps=300, max_gaussians=GAUSSIAN_COUNT))
    for state in (fused, refined):

        def render_frame(state=state):
            return core.render(state, camera).rgb

        peer = build_reference_peer(render_frame)
        if (render_frame() - peer[1]()).square().mean() > 1e-6:
            raise SystemExit(f"The {state.name} renderer and its reference disagree.")
        yield measure_workload(f"render_{state.name}_{state.position.shape[-1]}", render_frame, peer, repeats=3)
