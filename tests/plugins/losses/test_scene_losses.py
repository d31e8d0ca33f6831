import math

import attrs
import pytest
import torch

from core import LabelledViews, Loss, LossOutput, Record, Rendering, SceneRecord, UserError, Views
from core.training.objective import Objective
from plugins.losses.color import ColorConfig, ColorLoss
from plugins.losses.depth import DepthLoss
from plugins.losses.normal import NormalLoss
from plugins.losses.opacity import OpacityLoss
from plugins.losses.residual_penalty import ResidualPenaltyLoss
from tests.helpers.geometry import make_camera, make_random_state

# The volume spans depths 1 to 2.5. The five pixels are inside, missing, zero, beyond, and in front.
TRUE_DEPTH = [2.0, math.nan, 0.0, 9.0, 0.5]


def make_pixels(values):
    return torch.tensor(values).movedim(0, -1)[None, None, ..., None, :].contiguous()


def make_record(rotation=(0, 0, 0), depth=TRUE_DEPTH, normal=None):
    cameras = make_camera((0.8, 0.6, -1), rotation, size=(1, 5), focal=100)
    rendering = Rendering(
        rgb=make_pixels([[0.5] * 3] * 5),
        depth=make_pixels([1.5] * 5),
        opacity=make_pixels([0.75] * 5),
        normal=make_pixels([[0, 0.6, -0.8]] * 5),
    ).map(torch.Tensor.requires_grad_)
    views = Views(make_pixels([[0.25] * 3] * 5), cameras)
    truth = LabelledViews(views, depth and make_pixels(depth), normal and make_pixels(normal))
    scene = SceneRecord(make_random_state(batch=1), rendering, truth)
    return Record(rendering.rgb, views.images, make_pixels([True] * 5), cameras, views.images, cameras, scene)


def compute_value_and_gradient(loss, record, measurement):
    term = loss(record).terms[loss.name]
    return term.item(), torch.autograd.grad(term, record.rendered(measurement))[0][0, 0, ..., 0, :]


def test_color_is_the_mean_squared_error_of_valid_pixels():
    record = make_record()
    record.target[..., 0], record.target[..., 1], record.mask[..., 1] = math.nan, 1, False
    value, gradient = compute_value_and_gradient(ColorLoss(), record, "rgb")
    assert value == pytest.approx(0.25**2)
    assert gradient[0].tolist() == pytest.approx([0, 0, *[2 * 0.25 / 9] * 3])


def test_logarithmic_color_falls_as_psnr_rises():
    loss, values = ColorLoss(ColorConfig(logarithmic=True)), []
    for error in (0.4, 0.2):
        record = make_record()
        record.target[:], record.target[..., 0] = 0.5 - error, math.nan
        values.append(compute_value_and_gradient(loss, record, "rgb")[0])
    assert values[0] - values[1] == pytest.approx(math.log(4), abs=0.01)


def test_depth_supervises_only_surfaces_inside_the_volume():
    value, gradient = compute_value_and_gradient(DepthLoss(), make_record(), "depth")
    assert value == pytest.approx(math.log(2 / 1.5))
    assert gradient.tolist() == pytest.approx([-1 / 1.5, 0, 0, 0, 0])


def test_opacity_target_is_one_inside_the_volume_and_zero_beyond():
    value, gradient = compute_value_and_gradient(OpacityLoss(), make_record(), "opacity")
    assert value == pytest.approx((0.25**2 + 0.75**2) / 2)
    assert gradient.tolist() == pytest.approx([-0.25, 0, 0, 0.75, 0])


def test_normal_labels_are_normalized_and_invalid_ones_ignored():
    normal = [[0, 0, -1.0], [0, 0, -0.5], [0, 0, 0], [math.nan] * 3, [0, 0, -math.inf]]
    value, gradient = compute_value_and_gradient(NormalLoss(), make_record(depth=None, normal=normal), "normal")
    assert value == pytest.approx(0.2)
    assert gradient[2].tolist() == pytest.approx([0.5, 0.5, 0, 0, 0])


def test_a_normal_beyond_the_volume_is_ignored():
    _, gradient = compute_value_and_gradient(NormalLoss(), make_record(normal=[[0, 0, -1.0]] * 5), "normal")
    assert (gradient[2] != 0).tolist() == [True, True, True, False, False]


@pytest.mark.parametrize("loss", [DepthLoss(), OpacityLoss(), NormalLoss()], ids=lambda loss: loss.name)
@pytest.mark.parametrize(
    "arguments",
    [
        {"depth": None},
        {"depth": [math.nan] * 5},
        {"rotation": (0, math.pi, 0), "depth": [2.0] * 5, "normal": [[0, 0, 1.0]] * 5},
    ],
    ids=["no labels", "all NaN", "every ray misses"],
)
def test_no_valid_label_gives_zero_and_a_zero_gradient(loss, arguments):
    value, gradient = compute_value_and_gradient(loss, make_record(**arguments), loss.name)
    assert value == 0
    assert not gradient.any()


def compute_penalty(evidence):
    record = make_record()
    scene = attrs.evolve(record.scene, state=attrs.evolve(record.scene.state, evidence=evidence))
    return ResidualPenaltyLoss()(attrs.evolve(record, scene=scene)).terms["residual_penalty"].item()


def test_the_penalty_counts_only_residuals_where_there_is_confidence():
    evidence = make_random_state(batch=1).evidence.map(torch.zeros_like)
    evidence.confidence[0, :3] = 1
    evidence.density_residual[0, 3:] = 4
    assert compute_penalty(evidence) == 0
    evidence.density_residual[0, :3], evidence.color_logit_residual[0, :, :3] = 2, 1
    assert compute_penalty(evidence) == pytest.approx(5)
    assert compute_penalty(None) == 0


class DoublingLoss(Loss):
    name, needs = "doubling", frozenset({"factor"})

    def forward(self, record):
        return LossOutput({}, weight_map=record.shared["factor"] * record.mask)


class ProvidingLoss(Loss):
    name, provides = "providing", frozenset({"factor"})

    def forward(self, record):
        return LossOutput(
            {"one": torch.ones(())}, weight_map=3.0 * record.mask, shared={"factor": torch.tensor(2.0)}
        )


def test_losses_run_in_the_order_of_their_needs_and_weight_maps_multiply():
    color = ColorLoss()
    total, logged = Objective([color, DoublingLoss(), ProvidingLoss()], frozenset())(make_record())
    assert logged["loss/color"].item() == pytest.approx(6 * 0.25**2)
    assert total.item() == pytest.approx(1 + color.config.weight * 6 * 0.25**2)


def test_an_unmet_need_is_refused():
    with pytest.raises(UserError, match="'doubling' needs factor"):
        Objective([ColorLoss(), DoublingLoss()], frozenset({"scene"}))
