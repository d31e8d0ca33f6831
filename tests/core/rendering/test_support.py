"""Support, against visibility in closed form and against exact ray casting."""

import math

import attrs
import pytest
import torch

import core
from core.records.rendering import Support
from core.rendering import compute_point_support, list_measurements
from core.rendering.visibility import KEYFRAME_COUNT, NEAREST_VIEW_COUNT
from tests.helpers.support import PANEL_Z, WALL_Z, make_cameras, make_exact_state, render_panel_scene

FORWARD = (0, 0, 0)
CONTEXT = make_cameras(((-0.2, 0, 0), FORWARD), ((0.2, 0, 0), FORWARD))


@pytest.fixture(scope="module")
def state():
    return make_exact_state(render_panel_scene(CONTEXT))


def render_central_support(state, position, target):
    """Return the support of the ray from `position` to `target`, both in the plane y = 0."""
    yaw = math.atan2(target[0] - position[0], target[2] - position[2])
    return int(core.render(state, make_cameras((position, (0, yaw, 0))), ["support"]).support[0, 0, 22, 30])


def test_point_support_counts_the_unoccluded_views(state):
    # On the wall, the panel hides x in (-0.8, 1.2) from the left camera and (-1.2, 0.8) from the right one.
    expected = {
        (0, 0, PANEL_Z): Support.TRIANGULATED,
        (2, 0, WALL_Z): Support.TRIANGULATED,
        (1, 0, WALL_Z): Support.OBSERVED,
        (-1, 0, WALL_Z): Support.OBSERVED,
        (0, 0, WALL_Z): Support.UNOBSERVED,
        (5, 0, WALL_Z): Support.UNOBSERVED,
        (2, 0, 4.5): Support.UNOBSERVED,
        (0, 0, -1): Support.UNOBSERVED,
    }
    points = torch.tensor([list(expected)])
    assert compute_point_support(state, points, torch.ones(1, len(expected)))[0].tolist() == list(expected.values())
    assert compute_point_support(state, points, torch.zeros(1, len(expected))).max() == Support.OBSERVED


@pytest.mark.parametrize(
    ("position", "target", "expected"),
    [
        pytest.param((1.5, 0, 0), (2, 0, WALL_Z), Support.TRIANGULATED, id="visible wall"),
        pytest.param((0, 0, -3), (0, 0, PANEL_Z), Support.TRIANGULATED, id="camera behind the context"),
        pytest.param((2, 0, 1), (0, 0, WALL_Z), Support.UNOBSERVED, id="disoccluded wall"),
        pytest.param((0, 0, 3.1), (0, 0, PANEL_Z), Support.UNOBSERVED, id="back of the panel"),
        pytest.param((2, 0, 9), (2, 0, WALL_Z), Support.UNOBSERVED, id="back of the wall"),
        pytest.param((-2, 0, 3.5), (2, 0, WALL_Z), Support.UNOBSERVED, id="through the panel's shadow"),
        pytest.param((9, 0, 4), (3, 0, WALL_Z), Support.UNOBSERVED, id="from outside every frustum"),
    ],
)
def test_pixel_support_respects_occlusion(state, position, target, expected):
    assert render_central_support(state, position, target) == expected


def test_triangulation_needs_confidence_and_a_second_view():
    views = render_panel_scene(CONTEXT)
    for state in (make_exact_state(views, confidence=0), make_exact_state(views.map(lambda tensor: tensor[:, :1]))):
        assert (core.render(state, state.context_cameras, ["support"]).support == Support.OBSERVED).all()


def test_support_is_independent_of_the_world_frame(state):
    transform = make_cameras(((3e5, -2e5, 10), (0.3, 1, -2))).camera_to_world[0, 0]
    volume = attrs.evolve(state.volume, rotation=transform[None, :3, :3], corner=transform[None, :3, 3])
    query = make_cameras(((1.5, 0.2, 0), (0, -0.3, 0)))
    moved_context, moved_query = (
        attrs.evolve(c, camera_to_world=transform @ c.camera_to_world) for c in (CONTEXT, query)
    )
    actual = core.render(
        attrs.evolve(state, volume=volume, context_cameras=moved_context), moved_query, ["support"]
    )
    expected = core.render(state, query, ["support"]).support
    assert expected.unique().tolist() == [0, 1, 2]
    assert (actual.support != expected).float().mean() < 0.002


def test_shadow_maps_are_bounded_in_number_and_cached(monkeypatch):
    poses = [((x, 0, 0), FORWARD) for x in torch.linspace(-0.3, 0.3, 100).tolist()]
    state = make_exact_state(render_panel_scene(make_cameras(*poses, size=(9, 12), focal=10.0)))
    calls, render_measurements = [], core.SurfelState.render_measurements
    monkeypatch.setattr(
        core.SurfelState,
        "render_measurements",
        lambda *arguments: calls.append(1) or render_measurements(*arguments),
    )
    query = make_cameras(((2, 0, 1), (0, -0.4, 0)))
    core.render(state, query, ["support"])
    assert 1 < len(calls) <= 1 + NEAREST_VIEW_COUNT + KEYFRAME_COUNT
    calls.clear()
    core.render(state, query, ["support"])
    assert len(calls) == 1


def test_support_needs_evidence_and_context_cameras(state):
    for field in ("evidence", "context_cameras"):
        incomplete = attrs.evolve(state, **{field: None})
        assert "support" not in list_measurements(incomplete)
        with pytest.raises(core.UserError, match=f"needs a state with {field}"):
            core.render(incomplete, CONTEXT, ["support"])
