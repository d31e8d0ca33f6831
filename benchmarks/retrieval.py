"""Times reprojection confidence and frustum overlap."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import core
from benchmarks.reprojection_peers import compute_confidence_with_kornia, compute_confidence_with_torch
from benchmarks.timing import Result, build_reference_peer, measure_workload
from plugins.datasets.rooms.cameras import look_at, sample_trajectory
from plugins.datasets.rooms.furnishing import generate_room
from plugins.datasets.rooms.rendering import render_room

TEMPERATURE = 0.25


def _make_cameras(poses: np.ndarray) -> core.Cameras:
    return core.LatentLayout().cameras(torch.from_numpy(poses)[None], 352, 640, horizontal_degrees=52.67)


def make_latent_record(targets: int, sources: int, *, depth: bool) -> core.Record:
    """16x44x80 synthetic latents along one trajectory in a room. Without `depth`, the camera only rotates."""
    rng, size = np.random.default_rng(0), np.array([6.0, 5, 3])
    poses = sample_trajectory(rng, size, targets + sources)
    if not depth:
        poses[:, :3, 3] = poses[0, :3, 3]
    cameras = _make_cameras(poses[rng.permutation(len(poses))])
    views = render_room(generate_room(rng, size, poses[:, :3, 3]), cameras)
    mixing = torch.from_numpy(rng.normal(0, 3, (16, 3))).float()
    latents = torch.einsum("ck,bvkhw->bcvhw", mixing, views.views.images).sin()
    clean, context = (part.contiguous() for part in latents.split([targets, sources], 2))
    depths = dict(zip(("depth", "context_depth"), views.depth.split([targets, sources], 1), strict=True))
    noise = torch.randn_like(clean)
    return core.flow_record(
        noise - clean + 0.3 * torch.randn_like(clean),
        clean=clean,
        noise=noise,
        sigma=0.7,
        context=context,
        cameras=cameras.select(range(targets)),
        context_cameras=cameras.select(range(targets, targets + sources)),
        geometry=core.GeometryRecord(typical_depth=torch.tensor([3.0]), **(depths if depth else {})),
    )


def benchmark_retrieval(_: Path) -> Iterator[Result]:
    """Confidence for 21 targets and 20 contexts, and the overlap of all pairs of a long trajectory."""
    config = core.ReprojectionConfig(temperature=TEMPERATURE)
    for name, depth in (("reprojection", True), ("homography", False)):
        record = make_latent_record(21, 20, depth=depth)

        def workload(record=record):
            return core.reprojection_confidence(record, config).confidence

        for suffix, peer, function in (
            ("", "per-pair torch loop", compute_confidence_with_torch),
            ("_kornia", "kornia", compute_confidence_with_kornia),
        ):
            # The peers test the nearest depth and not each neighbor's, so they differ at a few edges.
            if (workload() - function(record, TEMPERATURE)).abs().mean() > 0.01 or workload().mean() < 0.5:
                raise SystemExit(f"{name} and {peer} disagree.")
            yield measure_workload(
                name + suffix,
                workload,
                (peer, lambda record=record, function=function: function(record, TEMPERATURE)),
            )

    # Memory must grow with the frames, and not with their pairs.
    record = make_latent_record(63, 60, depth=True)
    yield measure_workload("reprojection_63x60", lambda: core.reprojection_confidence(record, config), repeats=3)

    random_walk = np.random.default_rng(0).normal(0, 0.05, (2, 7601, 3)).cumsum(1)
    cameras = _make_cameras(look_at(*random_walk, np.array([0, 0, 1.0])))
    yield measure_workload("overlap_7601_poses", lambda: core.frustum_overlap(cameras, cameras), repeats=1)
    subset = cameras.select(range(500))

    def compute_overlap():
        return core.frustum_overlap(subset, subset)

    yield measure_workload("overlap_500_poses", compute_overlap, build_reference_peer(compute_overlap), repeats=3)
