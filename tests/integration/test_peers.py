"""The dense renderer against an independent library."""

import pytest
import torch

import core
from tests.helpers.geometry import make_camera, make_random_state


@pytest.mark.slow
def test_the_renderer_agrees_with_nerfacc():
    # Imported here, so that a missing extra fails this test and not the collection of the quick ones.
    from benchmarks.nerfacc_peer import render_with_nerfacc

    state, cameras = (
        make_random_state(batch=1),
        make_camera((0.8, 0.6, -1), (0.1, -0.2, 0.3), size=(12, 16), focal=12),
    )
    rendering = core.render(state, cameras)
    torch.testing.assert_close(
        (rendering.rgb, rendering.depth), render_with_nerfacc(state, cameras), atol=1e-4, rtol=0
    )
