"""Times `evidence_fine`. Its speed hardly depends on its weights, so they are the initial ones."""

from collections.abc import Iterator
from pathlib import Path

import torch

import core
from benchmarks.timing import Result, build_reference_peer, measure_workload
from plugins.datasets.rooms.dataset import Rooms
from plugins.evidence_fine.architecture import EvidenceFine


def benchmark_surfels(_: Path) -> Iterator[Result]:
    """Encode four views of 256x256, and render small and large frames."""
    model = core.SceneModel(EvidenceFine()).requires_grad_(False)
    window = Rooms(core.DataConfig(image_size=(256, 256))).window("test", 0)

    def encode_context():
        return model.encode(window.context)

    yield measure_workload("surfel_encode_256x256", encode_context, build_reference_peer(encode_context), repeats=3)
    state = encode_context()
    for size in ((256, 256), (768, 1024)):

        def render_frame(cameras=window.target.views.cameras.select([0]).resized(*size)):  # noqa: B008
            return core.render(state, cameras).rgb

        peer = build_reference_peer(render_frame)
        torch.testing.assert_close(render_frame(), peer[1](), atol=2e-3, rtol=0)
        yield measure_workload(f"surfel_render_{size[0]}x{size[1]}", render_frame, peer, repeats=3)
