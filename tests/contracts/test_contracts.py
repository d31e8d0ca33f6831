"""Every registered plugin passes, and every check fails for a plugin with the matching fault."""

import inspect
import random

import attrs
import pytest
import torch
from torch import nn

import core
from contracts import Status, check_plugins, collect_checks, parametrize_with_checks
from contracts.suite import discover_checks
from core import LossOutput
from plugins.context.curriculum import Curriculum
from plugins.context.degradation import ContextDropout
from plugins.datasets.hypersim.dataset import Hypersim
from plugins.datasets.rooms.dataset import Rooms
from plugins.datasets.transforms import TransformsReader
from plugins.evidence_residual.architecture import EvidenceResidual
from tests.helpers.correct_plugins import CorrectArchitecture, CorrectHead, CorrectLoss, CorrectModel


@parametrize_with_checks()
def test_registered_plugins(check):
    check()


class BiasBeforeSoftmax(CorrectArchitecture):
    """The true gradient of `scores.bias` is zero, but its computed gradient is rounding error."""

    def __init__(self, config=None):
        super().__init__(config)
        self.scores = nn.Linear(3, 1)

    def pool_context(self, context):
        pixels = context.images.movedim(2, -1).flatten(1, 3)
        return (self.scores(pixels).softmax(1) * pixels).sum(1)


def make_subclass(base, **members):
    return type(f"Broken{base.__name__}", (base,), members)


def make_subclass_with_attribute(base, factory):
    def initialize(self, config=None):
        base.__init__(self, config)
        self.extra = factory()

    return make_subclass(base, __init__=initialize)


def make_architecture(function, base=CorrectArchitecture):
    return make_subclass(
        base, pool_context=lambda self, context: function(context.images.mean((1, 3, 4)), context, self)
    )


def read_target_from_stack(mean, context, _):
    frames = (info.frame.f_locals for info in inspect.stack(0))
    window = next((local["window"] for local in frames if isinstance(local.get("window"), core.Window)), None)
    return mean if window is None else mean + window.target.views.images.mean()


def halve_provenance(self, context, volume):
    state = EvidenceResidual.forward(self, context, volume)
    return attrs.evolve(state, evidence=attrs.evolve(state.evidence, provenance=state.evidence.provenance / 2))


def compute_error_with_product_mask(self, record):
    depth = record.scene.truth.depth
    depth = torch.ones_like(record.rendered("depth")) if depth is None else depth
    return (record.rendered("depth") - depth).square() * depth.isfinite()


def make_rooms(transform):
    return make_subclass(
        Rooms, window=lambda self, split, index: transform(lambda s=split: Rooms.window(self, s, index))
    )


def read_with_flipped_axes(read):
    window = read()
    cameras = window.context.cameras
    flipped = attrs.evolve(cameras, camera_to_world=cameras.camera_to_world * torch.tensor([-1, -1, 1, 1]))
    return attrs.evolve(window, context=core.Views(window.context.images, flipped))


def transform_images(transform):
    def read_transformed(read):
        window = read()
        return attrs.evolve(window, context=core.Views(transform(window.context.images), window.context.cameras))

    return read_transformed


def read_inverted_poses(self, path):
    capture = TransformsReader.read(self, path)
    frames = [
        attrs.evolve(f, camera_to_world=torch.tensor(f.camera_to_world).inverse().numpy()) for f in capture.frames
    ]
    return attrs.evolve(capture, frames=tuple(frames))


BROKEN = [
    ("shapes", "must be", make_architecture(lambda mean, *_: mean[:1])),
    (
        "shapes",
        "height=",
        make_architecture(lambda mean, context, _: mean + context.images.unflatten(-1, (-1, 2)).mean()),
    ),
    ("shapes", "context_views=1", make_architecture(lambda mean, context, _: context.images[:, 1].mean((2, 3)))),
    (
        "shapes",
        "not a scalar",
        make_subclass(CorrectLoss, forward=lambda s, r: LossOutput({"error": s.compute_error(r)})),
    ),
    (
        "shapes",
        "Add 'depth'",
        make_subclass(CorrectLoss, needs=frozenset({"scene"}), compute_error=lambda _, r: r.rendered("depth")),
    ),
    ("ranges", "color must be", make_subclass(CorrectArchitecture, activate_color=lambda _, values: values + 3)),
    ("ranges", "provenance must sum", make_subclass(EvidenceResidual, forward=halve_provenance)),
    (
        "ranges",
        "weight map",
        make_subclass(CorrectLoss, forward=lambda s, r: LossOutput({}, weight_map=-s.compute_error(r))),
    ),
    (
        "degenerate_inputs",
        "black images",
        make_architecture(lambda mean, *_: mean / mean.norm(dim=1, keepdim=True)),
    ),
    (
        "degenerate_inputs",
        "coincident",
        make_architecture(lambda mean, c, _: mean / c.cameras.position.std(1).float()),
    ),
    (
        "degenerate_inputs",
        "empty mask",
        make_subclass(CorrectLoss, forward=lambda s, r: LossOutput({"e": s.compute_error(r)[r.mask].mean()})),
    ),
    (
        "degenerate_inputs",
        "NaN depth",
        make_subclass(CorrectLoss, needs=frozenset({"depth"}), compute_error=compute_error_with_product_mask),
    ),
    (
        "device_transfer",
        "'extra' is on cpu",
        make_subclass_with_attribute(CorrectArchitecture, lambda: torch.ones(3)),
    ),
    ("device_transfer", "device", make_architecture(lambda mean, *_: mean + torch.ones(3))),
    ("device_transfer", "matmul", make_architecture(lambda mean, *_: mean @ torch.eye(3))),
    (
        "bf16",
        "is bf16",
        make_subclass(CorrectArchitecture, activate_color=lambda _, v: (v @ torch.eye(v.shape[-1])).sigmoid()),
    ),
    ("bf16", "differs", make_architecture(lambda mean, *_: ((mean + 1000) @ torch.eye(3)).float() - 1000)),
    (
        "parameters_learn",
        "extra.weight",
        make_subclass_with_attribute(CorrectArchitecture, lambda: nn.Linear(2, 2)),
    ),
    ("parameters_learn", "extra.weight", make_subclass_with_attribute(CorrectModel, lambda: nn.Linear(2, 2))),
    ("parameters_learn", "reaches scores.bias", BiasBeforeSoftmax),
    (
        "gradient_routes",
        "reaches ['head', 'model']",
        make_subclass(CorrectHead, get_features=lambda _, r: r.prediction),
    ),
    (
        "gradient_routes",
        "reaches []",
        make_subclass(CorrectLoss, compute_error=lambda s, r: CorrectLoss.compute_error(s, r).detach()),
    ),
    (
        "safetensors_round_trip",
        "after loading the weights",
        make_architecture(
            lambda mean, _, self: mean + self.extra,
            make_subclass_with_attribute(CorrectArchitecture, lambda: torch.rand(()).item()),
        ),
    ),
    ("seeded_repeatability", "differs", make_architecture(lambda mean, *_: mean * random.random())),
    (
        "inputs_not_modified",
        "context.images",
        make_architecture(lambda mean, context, _: mean + context.images.mul_(2).mean()),
    ),
    (
        "inputs_not_modified",
        "target",
        make_subclass(CorrectLoss, compute_error=lambda s, r: (r.prediction - r.target.sub_(1)).mean(2)),
    ),
    ("batch_independence", "second item", make_architecture(lambda mean, *_: mean - mean.mean(0))),
    (
        "batch_independence",
        "second item",
        make_subclass(CorrectLoss, compute_error=lambda _, r: (r.prediction - r.target.mean(0)).square().mean(2)),
    ),
    ("target_independence", "other targets", make_architecture(read_target_from_stack)),
    ("valid_windows", "images must be", make_rooms(transform_images(lambda images: 255 * images))),
    ("repeatable_windows", "second read", make_rooms(transform_images(lambda images: images * random.random()))),
    ("disjoint_splits", "also appears", make_rooms(lambda read: read("validation"))),
    (
        "sealed_splits_stay_closed",
        "window served",
        make_subclass(Hypersim, choose=lambda self, split, index: Hypersim.choose(self, "validation", index)),
    ),
    ("geometry_matches_pictures", "color error", make_rooms(read_with_flipped_axes)),
    ("example_round_trip", "camera_to_world", make_subclass(TransformsReader, read=read_inverted_poses)),
    (
        "past_frames_only",
        "it returned",
        make_subclass(Curriculum, choose=lambda _, cameras, targets, count, *__: [targets[-1]] * count),
    ),
    (
        "masks_what_it_drops",
        "still unmasked",
        make_subclass(ContextDropout, __call__=lambda _, context, mask, __: (0 * context, mask)),
    ),
    pytest.param(
        "cuda_matches_cpu",
        "on CUDA",
        make_architecture(lambda mean, *_: mean + mean.is_cuda),
        marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
    ),
]


@pytest.fixture(scope="module")
def registry():
    return core.Registry()


def run_check(plugin, name, registry):
    (item,) = (item for item in collect_checks(plugin, registry=registry) if item.check.name == name)
    return item.run()


@pytest.mark.parametrize(("name", "expected_message", "plugin"), BROKEN)
def test_check_fails_for_broken_plugin(name, expected_message, plugin, registry):
    outcome = run_check(plugin, name, registry)
    assert outcome.status is Status.FAILED
    rule, rest = outcome.message.split("\nSeen: ")
    actual, fix = rest.split("\nFix: ")
    assert expected_message in actual
    assert min(len(rule), len(fix)) > 30


def test_every_check_has_a_broken_plugin():
    expected = {check.name for check in discover_checks() if "representation" not in check.kinds}
    assert {getattr(case, "values", case)[0] for case in BROKEN} == expected


@pytest.mark.parametrize("plugin", [CorrectArchitecture, CorrectLoss, CorrectHead, CorrectModel])
def test_correct_plugins_pass(plugin, registry):
    assert [o.message for o in check_plugins([plugin], registry=registry) if o.status is Status.FAILED] == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="with CUDA these checks do run")
def test_unmet_precondition_is_reported_as_not_run(registry):
    dynamic = make_subclass(
        CorrectLoss, forward=lambda s, r: LossOutput({"error": s.compute_error(r)[r.mask].sum()})
    )
    assert run_check(CorrectLoss, "cuda_matches_cpu", registry).status is Status.NOT_RUN
    assert run_check(dynamic, "device_transfer", registry).status is Status.NOT_RUN
    assert (
        run_check(make_subclass(CorrectLoss, needs=frozenset({"audio"})), "shapes", registry).status
        is Status.NOT_RUN
    )


def test_a_need_is_met_by_the_loss_that_provides_it():
    registry = core.Registry(installed=False)
    registry.entries.append(attrs.evolve(core.Registry().entries[0], plugin=CorrectHead))
    reweighting = make_subclass(
        CorrectLoss,
        needs=frozenset({"log_error"}),
        trains=frozenset(),
        forward=lambda _, record: LossOutput({}, weight_map=(-record.shared["log_error"]).exp().detach()),
    )
    outcomes = check_plugins([reweighting], registry=registry)
    assert {o.status for o in outcomes if o.check != "cuda_matches_cpu"} == {Status.PASSED}


def test_an_expected_failure_needs_its_reason(registry):
    def run_with_reason(reason):
        plugin = make_subclass(
            make_architecture(lambda mean, *_: mean - mean.mean(0)),
            expected_failures={"batch_independence": reason},
        )
        return run_check(plugin, "batch_independence", registry)

    assert (run_with_reason("it centres the batch").status, run_with_reason("").status) == (
        Status.EXPECTED_FAILURE,
        Status.FAILED,
    )
