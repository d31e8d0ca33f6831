"""Times a base workload and one about ten times as large, along each input dimension."""

from collections.abc import Iterator
from pathlib import Path
from shutil import copytree
from tempfile import TemporaryDirectory

import core
from benchmarks.timing import Result, measure_workload
from core.runs.factories import build_dataset
from plugins.datasets.rooms.dataset import Rooms
from plugins.evidence_fine.architecture import EvidenceFine

SIZE, LARGE_SIZE = (256, 320), (810, 1012)
GRID, LARGE_GRID = (48, 32, 48), (104, 68, 104)


def _make_window(**data: object) -> core.Window:
    return Rooms(core.DataConfig(**{"image_size": SIZE} | data)).window("test", 0)


def _time_encoding(name: str, model: core.SceneModel, window: core.Window) -> Result:
    return measure_workload(name, lambda: model.encode(window.context), repeats=3)


def _time_rendering(name: str, state: core.SceneState, cameras: core.Cameras) -> Result:
    return measure_workload(name, lambda: core.render(state, cameras), repeats=3)


def benchmark_scaling(run: Path) -> Iterator[Result]:
    """Grow the views, the pixels, the voxels and the scenes. A state takes 16 views at most."""
    dense, base_window = core.load_scene_model(run).architecture, _make_window()
    camera = base_window.target.views.cameras.select([0])
    for kind, architecture in (("dense", dense), ("surfel", EvidenceFine().requires_grad_(False))):
        model = core.SceneModel(architecture, core.VolumeConfig(shape=GRID))
        yield _time_encoding(f"{kind}_encode", model, base_window)
        yield _time_encoding(f"{kind}_encode_4x_views", model, _make_window(context_views=16))
        yield _time_encoding(f"{kind}_encode_10x_pixels", model, _make_window(image_size=LARGE_SIZE))
        state = model.encode(base_window.context)
        yield _time_rendering(f"{kind}_render", state, camera)
        yield _time_rendering(f"{kind}_render_10x_views", state, camera.select([0] * 10))
        yield _time_rendering(f"{kind}_render_10x_pixels", state, camera.resized(*LARGE_SIZE))
    model = core.SceneModel(dense, core.VolumeConfig(shape=LARGE_GRID))
    yield _time_encoding("dense_encode_10x_voxels", model, base_window)
    yield _time_rendering("dense_render_10x_voxels", model.encode(base_window.context), camera)

    with TemporaryDirectory() as name:
        capture = core.write_capture(Path(name, "one"), _make_window(image_size=(480, 640), target_views=6).target)
        for scenes in (10, 100):
            for scene in range(scenes):
                copytree(capture, Path(name, str(scenes), str(scene)))
            yield _time_loading(scenes, core.DataConfig(path=f"{name}/{scenes}"))


def _time_loading(scenes: int, data: core.DataConfig) -> Result:
    """Open a directory of captures, and decode a window of six 480x640 images from each."""
    registry = core.Registry()

    def workload() -> None:
        dataset = build_dataset(data, registry)
        for index in range(dataset.size("all")):
            dataset.window("all", index)

    return measure_workload(f"load_{scenes}_scenes", workload, repeats=1)
