"""The benchmark groups. A group first checks that its peer gives the same result."""

import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from shutil import copytree
from tempfile import TemporaryDirectory

import attrs
import torch

import core
from benchmarks.nerfacc_peer import render_with_nerfacc
from benchmarks.retrieval import benchmark_retrieval
from benchmarks.scaling import benchmark_scaling
from benchmarks.surfels import benchmark_surfels
from benchmarks.timing import Result, build_reference_peer, measure_workload
from benchmarks.whole_captures import benchmark_whole_captures
from core.devices import resolve_device
from core.training.trainer import Trainer
from plugins.datasets.rooms.dataset import Rooms
from plugins.evidence_residual.voxel_evidence import EvidenceConfig, compute_voxel_evidence

MAIN_GRID = core.VolumeConfig(shape=(48, 32, 48))
ROOMS = Rooms(core.DataConfig(image_size=(128, 160)))
SCENES = 4
DEVICE = resolve_device("auto")


def _render_fused(state: core.DenseState, cameras: core.Cameras) -> tuple[torch.Tensor, ...]:
    rendering = core.render(state, cameras)
    return rendering.rgb, rendering.depth


def benchmark_rendering(run: Path) -> Iterator[Result]:
    """Render the run's states of test rooms on the main grid."""
    model = core.SceneModel(core.load_scene_model(run).architecture, MAIN_GRID)
    windows = [ROOMS.window("test", index).to(DEVICE) for index in range(SCENES)]
    scenes = [(model.encode(window.context, metric=True), window.target.views.cameras) for window in windows]

    def render_and_backpropagate(renderer, state, cameras):
        leaves = {name: getattr(state, name).clone().requires_grad_() for name in ("density_logits", "color")}
        rgb, depth = renderer(attrs.evolve(state, **leaves), cameras)
        return rgb, depth, *torch.autograd.grad(rgb.square().sum() + depth.sum(), list(leaves.values()))

    def build_frame_workload(renderer, size):
        return lambda: renderer(scenes[0][0], scenes[0][1].select([0]).resized(*size))

    for scene in scenes:
        for actual, expected in zip(
            render_and_backpropagate(_render_fused, *scene),
            render_and_backpropagate(render_with_nerfacc, *scene),
            strict=True,
        ):
            if (actual - expected).norm() > 2e-3 * expected.norm():
                raise SystemExit("The renderer and its peer disagree.")
    peer = "nerfacc with grid_sample"
    yield measure_workload(
        "render_train",
        lambda: [render_and_backpropagate(_render_fused, *scene) for scene in scenes],
        (peer, lambda: [render_and_backpropagate(render_with_nerfacc, *scene) for scene in scenes]),
        item_count=SCENES,
    )
    yield measure_workload(
        "render_small",
        build_frame_workload(_render_fused, (96, 128)),
        (peer, build_frame_workload(render_with_nerfacc, (96, 128))),
    )
    yield measure_workload(
        "render_frame",
        build_frame_workload(_render_fused, (768, 1024)),
        (peer, build_frame_workload(render_with_nerfacc, (768, 1024))),
        repeats=3,
    )


def benchmark_evidence(_: Path) -> Iterator[Result]:
    """Compute evidence from four views on the main grid."""
    window = ROOMS.window("test", 0).to(DEVICE)
    volume = core.fit_volume(window.context, window.metric, MAIN_GRID)
    views = core.Views(window.context.images, volume.localize(window.context.cameras))

    def workload():
        projection = core.project(views.cameras, volume.voxel_centres())
        return compute_voxel_evidence(
            views, volume, projection, EvidenceConfig(sweep_pixels=64 * 80, sweep_depths=64)
        ).confidence

    peer = build_reference_peer(workload)
    torch.testing.assert_close(workload(), peer[1](), atol=1e-2, rtol=0)
    yield measure_workload("evidence", workload, peer)


def benchmark_training(_: Path) -> Iterator[Result]:
    """Run one update, including data generation."""
    for preset in ("quick", "main"):
        trainer = Trainer(core.load_config(plugin="evidence_residual", preset=preset), core.Registry())

        def run_update(trainer=trainer, starts=count()):  # noqa: B008
            start = next(starts) // 2 * trainer.config.accumulation
            return list(trainer.update(range(start, start + trainer.config.accumulation)))

        with trainer.prefetch_batches():
            repeats = 7 if preset == "quick" else 3
            yield measure_workload(
                f"train_step_{preset}", run_update, build_reference_peer(run_update), repeats=repeats
            )
    yield measure_workload("room", lambda: ROOMS.window("test", 0))
    lifelike = Rooms(attrs.evolve(ROOMS.data, lifelike=True))
    yield measure_workload(
        "lifelike_room", lambda: [lifelike.window("train", index) for index in range(SCENES)], item_count=SCENES
    )


def benchmark_commands(run: Path) -> Iterator[Result]:
    """Run each feature from Python, and from a new process as a user's shell does."""

    def time_command(*arguments):
        start = time.perf_counter()
        subprocess.run([Path(sys.executable).with_name("core"), *arguments], check=True, capture_output=True)
        return Result(f"core {arguments[0]}", time.perf_counter() - start)

    with TemporaryDirectory() as name:
        directory = Path(name)
        views = Rooms(core.DataConfig(image_size=(768, 1024))).window("test", 0).context
        capture, state = (
            core.write_capture(directory / "capture", core.LabelledViews(views)),
            directory / "state.safetensors",
        )
        # Scores go into a copy, so that the run is not modified.
        run, mesh = copytree(run, directory / "run"), directory / "mesh.ply"
        yield measure_workload("encode", lambda: core.encode(run, capture, state), repeats=3)
        yield measure_workload("export", lambda: core.export_ply(core.load_state(state), mesh), repeats=3)
        yield measure_workload("eval", lambda: core.evaluate(run, windows=16), repeats=1)
        yield measure_workload("audit", lambda: core.audit(run, windows=4), repeats=1)
        yield time_command("encode", run, capture, "--out", state)
        yield time_command("render", state, "--cameras", capture / "transforms.json", "--out", directory / "views")
        yield time_command("export", state, "--out", mesh)
        yield time_command("eval", run, "--windows", "16")
        yield time_command("audit", run, "--windows", "4")
        yield time_command("--help")


CASES = {
    "rendering": benchmark_rendering,
    "surfels": benchmark_surfels,
    "evidence": benchmark_evidence,
    "retrieval": benchmark_retrieval,
    "training": benchmark_training,
    "captures": benchmark_whole_captures,
    "commands": benchmark_commands,
    "scaling": benchmark_scaling,
}
