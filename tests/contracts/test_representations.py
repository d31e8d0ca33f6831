"""Every representation check fails for a subclass of DenseState with the matching fault."""

import attrs
import pytest

import core
from contracts import Status, check_plugins, collect_checks
from contracts.suite import discover_checks
from core import DenseState


def make_representation(**members):
    return attrs.frozen(eq=False)(type("CustomState", (DenseState,), {"name": "custom", **members}))


def transform_measurement(name, transform):
    def render_measurements(self, cameras, measurements):
        values = DenseState.render_measurements(self, cameras, {name, *measurements})
        return values | {name: transform(values[name], self, cameras, measurements)}

    return make_representation(render_measurements=render_measurements)


def make_registry(plugin):
    registry = core.Registry(installed=False)
    registry.entries.append(attrs.evolve(core.Registry().entries[0], plugin=plugin))
    return registry


def extract_shifted_mesh(self, **options):
    surface = DenseState.extract_mesh(self, **options)
    return attrs.evolve(surface, vertices=surface.vertices + 1)


UNSAVED_GAINS = {}


def build_example_with_unsaved_gain(cls, views, volume):
    state = DenseState.build_example.__func__(cls, views, volume)
    UNSAVED_GAINS[state.color.data_ptr()] = (0.5, state)
    return state


def render_with_unsaved_gain(self, cameras, measurements):
    gain, _ = UNSAVED_GAINS.get(self.color.data_ptr(), (1, None))
    return DenseState.render_measurements(attrs.evolve(self, color=gain * self.color), cameras, measurements)


BROKEN = [
    ("valid_renderings", "rgb must be", transform_measurement("rgb", lambda rgb, *_: 255 * rgb)),
    ("valid_renderings", "depth must be", transform_measurement("depth", lambda depth, *_: depth**2 / depth)),
    (
        "renders_its_example",
        "depth error",
        transform_measurement("depth", lambda depth, state, *_: depth * state.volume.voxel_size.float()),
    ),
    ("renders_its_example", "color error", transform_measurement("rgb", lambda rgb, *_: rgb.flip(-1))),
    ("ray_independence", "batch of one", transform_measurement("rgb", lambda rgb, *_: rgb[:1].expand_as(rgb))),
    (
        "ray_independence",
        "rendered alone",
        transform_measurement("rgb", lambda rgb, _, __, measurements: rgb / len(measurements)),
    ),
    (
        "ray_independence",
        "in a tile",
        transform_measurement("rgb", lambda rgb, _, cameras, __: rgb / cameras.width),
    ),
    ("differentiable_rendering", "color", transform_measurement("rgb", lambda rgb, *_: rgb.detach())),
    (
        "point_queries",
        "mean density",
        make_representation(at=lambda self, points: DenseState.at(self, self.volume.to_world(points))),
    ),
    (
        "point_queries",
        "nearest site",
        make_representation(get_site_positions=lambda self: self.volume.to_world(self.volume.voxel_centres())),
    ),
    (
        "state_round_trip",
        "after loading",
        make_representation(
            build_example=classmethod(build_example_with_unsaved_gain), render_measurements=render_with_unsaved_gain
        ),
    ),
    ("mesh_export", "median vertex", make_representation(extract_mesh=extract_shifted_mesh)),
]


@pytest.mark.parametrize(("name", "expected_message", "plugin"), BROKEN)
def test_check_fails_for_broken_representation(name, expected_message, plugin):
    (item,) = (item for item in collect_checks(plugin, registry=make_registry(plugin)) if item.check.name == name)
    outcome = item.run()
    assert outcome.status is Status.FAILED
    assert expected_message in outcome.message.split("\nSeen: ")[1].split("\nFix: ")[0]


def test_every_check_has_a_broken_representation():
    expected = {check.name for check in discover_checks() if "representation" in check.kinds}
    assert {name for name, *_ in BROKEN} == expected


def test_unmodified_subclass_passes():
    plugin = make_representation()
    outcomes = check_plugins([plugin], registry=make_registry(plugin))
    assert [outcome.message for outcome in outcomes if outcome.status is not Status.PASSED] == []


def test_representation_without_an_example_is_not_run():
    plugin = make_representation(build_example=classmethod(lambda *_: None))
    assert {outcome.status for outcome in check_plugins([plugin])} == {Status.NOT_RUN}
