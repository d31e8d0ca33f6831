"""The loss on the stages of the stereo network."""

import math

import attrs
import pytest
import torch

from core import Views
from plugins.evidence_fine.stage_loss import STAGE_OUTPUTS, StageDepthLoss
from tests.helpers.rooms import make_room_window
from tests.helpers.stereo import CASCADE_OPTIONS, make_fine_model, transform_world


@pytest.fixture(scope="module")
def window():
    return make_room_window(2, image_size=(64, 64))


@pytest.fixture(scope="module")
def record(window):
    return make_fine_model(**CASCADE_OPTIONS)(window, StageDepthLoss.needs)


def compute_constant_stage_loss(record, true_depth, log_depth):
    """Score one stage with a constant `log_depth` and three equally likely planes, at a typical depth of 2."""
    outputs = {
        "planes": torch.tensor([-1.0, 0, 1]),
        "offset": torch.tensor(0.25),
        "typical_depth": torch.full((4, 1, 1), 2.0),
        "logits/0": torch.zeros(4, 8, 8, 3),
        "estimate/0": torch.tensor([log_depth, 0])[:, None, None, None].expand(2, 4, 16, 16),
    }
    geometry = attrs.evolve(record.geometry, context_depth=torch.full((1, 4, 64, 64), true_depth))
    shared = {f"{STAGE_OUTPUTS}/{name}": values for name, values in outputs.items()}
    return StageDepthLoss()(attrs.evolve(record, geometry=geometry, shared=shared))


@pytest.mark.parametrize(("true_depth", "label"), [(8 / 3, 0.0), (math.inf, math.log(4))], ids=["finite", "sky"])
def test_terms_have_their_closed_forms(true_depth, label, record):
    terms = compute_constant_stage_loss(record, true_depth, label + 0.02).terms
    expected = {
        "depth": 0.02 + 0.08 * math.log(2),
        "gradient": 0,
        "uncertainty": 0.05 * (0.2 + math.log(0.1)),
        "cross_entropy": 0.1 * math.log(3),
    }
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("true_depth", [math.nan, 0.0, -1.0])
def test_missing_labels_give_zero(true_depth, record):
    assert not any(compute_constant_stage_loss(record, true_depth, 0.3).terms.values())


def test_error_is_small_and_independent_of_the_units(window, record):
    context = Views(window.context.images, transform_world(window.context.cameras, 50))
    scaled = attrs.evolve(window, context=context, context_depth=50 * window.context_depth)
    actual = StageDepthLoss()(make_fine_model(**CASCADE_OPTIONS)(scaled, StageDepthLoss.needs)).metrics["error_0"]
    assert actual.item() == pytest.approx(StageDepthLoss()(record).metrics["error_0"].item(), rel=0.01)
    assert actual < 0.3


def test_gradient_reaches_every_stereo_module(window):
    model = make_fine_model(weight_scale=0.05, **CASCADE_OPTIONS).requires_grad_()
    sum(StageDepthLoss()(model(window, StageDepthLoss.needs)).terms.values()).backward()
    parameters = model.architecture.named_parameters()
    untrained = {name.split(".")[0] for name, value in parameters if value.grad is None or not value.grad.any()}
    assert untrained == {"trust", "surface_head", "backdrop", "backdrop_head"}
