"""The states that `evidence_fine` encodes, and its training runs."""

import json

import attrs
import numpy as np
import pytest
import torch
import trimesh
from torch.nn import functional

import core
from contracts.samples import Case, sample_views
from core import Views, render
from core.auditing import Verdict
from core.records import concatenate_records
from core.runs.logs import read_log
from core.states import LOG_RESIDUAL_SCALE
from core.training.batches import Batches
from plugins.losses.context_depth import ContextDepthLoss
from tests.helpers.audit import INVARIANTS, get_diagnostic
from tests.helpers.cli import assert_cli_succeeds
from tests.helpers.files import compute_psnr, read_png
from tests.helpers.rooms import make_room_window
from tests.helpers.stereo import CASCADE_OPTIONS, make_fine_model, transform_world

SMOKE_RUN = ("train", "--plugin", "evidence_fine", "--preset", "smoke")
BOTH_NETWORKS = pytest.mark.parametrize("options", [{}, CASCADE_OPTIONS], ids=["single scale", "cascade"])


@pytest.fixture(scope="module")
def fine_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs") / "fine"
    assert_cli_succeeds(*SMOKE_RUN, "--out", path)
    return path


@pytest.fixture(scope="module")
def window():
    return make_room_window(2, image_size=(48, 64))


def compute_log_distance_change(state):
    evidence = state.evidence
    return (((state.position - evidence.base_position) * state.sight).sum(1) / evidence.base_distance).log1p()


@pytest.mark.parametrize("context_indices", [[0, 1], [0, 1, 2, 3]], ids=["two views", "four views"])
def test_evidence_alone_finds_a_textured_wall(context_indices):
    truth = sample_views(Case(batch=1, height=48, width=64), 6)
    points = core.unproject(truth.views.cameras, truth.depth).float()
    texture = (9 * points + 3 * (5 * points.roll(1, 2)).sin()).sin()
    views = Views(0.5 + 0.2 * (truth.views.images + texture), truth.views.cameras)
    state = make_fine_model().encode(views.select(context_indices)).validate().without_completion()
    rendering = render(state, views.cameras.select([4]), ["rgb", "depth", "confidence"])
    mask = rendering.confidence > 0.3
    assert mask.float().mean() > 0.3
    assert (rendering.depth / truth.depth[:, 4:5] - 1)[mask].abs().median() < 0.03
    assert compute_psnr(*(images.movedim(2, -1)[mask] for images in (rendering.rgb, views.images[:, 4:5]))) > 26


@BOTH_NETWORKS
def test_base_color_is_the_provenance_weighted_color_of_the_views(options):
    context = make_room_window(3, image_size=(48, 64)).context
    state = make_fine_model(**options).encode(context)
    evidence, surface = state.evidence.map(lambda tensor: tensor[..., state.layers[0]]), state.layers[0]
    uv, *_ = core.project(state.volume.localize(context.cameras), state.get_site_positions()[:, surface])
    colors = functional.grid_sample(context.images[0], 2 * uv[0, :, None] - 1, "bilinear", "border", False)[:, :, 0]
    expected = (evidence.provenance[0, :, None] * colors).sum(0)
    torch.testing.assert_close(evidence.base_color[0], expected, atol=3e-3, rtol=0)
    assert (evidence.provenance.amax(1) < 0.9).float().mean() > 0.1


def test_gate_limits_how_far_random_weights_move_a_surfel(window):
    state = make_fine_model(weight_scale=0.5).encode(window.context).validate()
    limit = 4 * LOG_RESIDUAL_SCALE * state.evidence.gate
    assert 0.99 < (compute_log_distance_change(state).abs() / limit).max() < 1.001


def test_confident_surfels_move_by_at_most_max_confident_move(window):
    state = make_fine_model(weight_scale=0.5, max_confident_move=0.09).encode(window.context)
    change, is_confident = compute_log_distance_change(state).abs(), state.evidence.confidence > 0.5
    assert 0.08 < change[is_confident].max() < 0.0901
    assert change[~is_confident].max() > 0.5


@BOTH_NETWORKS
def test_untrained_state_is_the_evidence_state(options, window):
    state = make_fine_model(**options | {"start_from_evidence": True}).encode(window.context)
    assert not any(residual.any() for residual in state.evidence.get_residuals().values())
    torch.testing.assert_close(dict(state.named_tensors()), dict(state.without_completion().named_tensors()))


@BOTH_NETWORKS
@pytest.mark.parametrize("scale", [0.01, 100])
def test_renderings_do_not_depend_on_the_world_frame_or_units(scale, options, window):
    model, context = make_fine_model(weight_scale=0.03, **options), window.context
    cameras, origin = window.target.views.cameras, (4e5, -3e5, 20)
    expected = render(model.encode(context), cameras)
    transformed = Views(context.images, transform_world(context.cameras, scale, origin))
    actual = render(model.encode(transformed), transform_world(cameras, scale, origin))
    assert compute_psnr(expected.rgb, actual.rgb) > 40
    assert (actual.depth / scale / expected.depth - 1).abs().mean() < 1e-3


@pytest.mark.parametrize("scale", [0.01, 100])
def test_renderings_do_not_depend_on_the_metric_flag(scale, window):
    model, context = make_fine_model(), Views(window.context.images, transform_world(window.context.cameras, scale))
    cameras = transform_world(window.target.views.cameras, scale)
    assert compute_psnr(*(render(model.encode(context, metric=flag), cameras).rgb for flag in (False, True))) > 40


@BOTH_NETWORKS
def test_surfel_count_is_limited(options):
    state = make_fine_model(surfels=5000, **options).encode(make_room_window(image_size=(96, 128)).context)
    assert 4500 < state.layers[0].stop < 5200


@BOTH_NETWORKS
@pytest.mark.parametrize("size", [(8, 8), (9, 700), (301, 11), (67, 83)])
def test_images_of_any_shape_give_a_valid_state(size, options):
    context = make_room_window(image_size=size, context_views=5).context
    state = make_fine_model(weight_scale=0.03, **options).encode(context).validate()
    assert state.layers[0].stop == 5 * size[0] * size[1]


@BOTH_NETWORKS
def test_batch_items_are_independent(options, window):
    contexts = [window.context, make_room_window(3, image_size=(48, 64)).context]
    model = make_fine_model(weight_scale=0.03, **options)
    batched, single = model.encode(concatenate_records(contexts)), model.encode(contexts[1])
    assert (batched.position[1] - single.position[0]).abs().median() < 1e-3
    assert (batched.evidence.provenance[1] - single.evidence.provenance[0]).abs().mean() < 1e-3


def test_a_stored_head_bias_is_ignored_and_never_trained():
    released, current = make_fine_model(), make_fine_model(start_from_evidence=True)
    assert "aggregation.head.bias" not in current.architecture.state_dict()
    current.load_state_dict(released.state_dict())
    assert current.architecture.trust == 3
    assert not type(released.architecture)().aggregation.head.bias.requires_grad


def test_learned_matching_requires_the_cascade():
    with pytest.raises(core.UserError, match="require 'cascade'"):
        core.load_config(plugin="evidence_fine", overrides=["options.learned_matching=true"])


def test_context_depth_loss_is_the_log_depth_error_of_the_surfels(window):
    record = make_fine_model()(window, ContextDepthLoss.needs)
    state, points = record.scene.state, core.unproject(window.context.cameras, 1.1 * window.context_depth)
    position = state.volume.to_grid(points.movedim(2, -1).flatten(1, 3)).mT
    state = attrs.evolve(state, position=torch.cat([position, state.position[..., state.layers[1]]], -1))
    terms = ContextDepthLoss()(attrs.evolve(record, scene=attrs.evolve(record.scene, state=state))).terms
    assert terms["context_depth"].item() == pytest.approx(np.log(1.1), abs=1e-4)


def test_context_depth_shape_term_ignores_scale_but_not_stripes(window):
    record = make_fine_model()(window, ContextDepthLoss.needs)

    def compute_shape_term(depth):
        geometry = attrs.evolve(record.geometry, context_depth=depth)
        return ContextDepthLoss()(attrs.evolve(record, geometry=geometry)).terms["shape"].item()

    expected, stripes = compute_shape_term(window.context_depth), 1 + 0.2 * (torch.arange(64) % 2)
    assert compute_shape_term(3 * window.context_depth) == pytest.approx(expected, rel=1e-3)
    assert compute_shape_term(stripes * window.context_depth) > expected + 0.3


def replace_evidence(field, compute_values):
    def change(state, architecture):
        values = compute_values(getattr(state.evidence, field), architecture)
        return state.with_evidence(attrs.evolve(state.evidence, **{field: values}))

    return change


VIOLATIONS = {
    "shifted": ("decomposition", "geometry", lambda state, _: attrs.evolve(state, position=state.position + 0.1)),
    "enlarged": ("zero_residual", "geometry", lambda state, _: attrs.evolve(state, radius=2 * state.radius)),
    "unbounded": ("decomposition", "bound", replace_evidence("distance_residual", lambda values, _: values + 5)),
    "no provenance": ("provenance", "sum", replace_evidence("provenance", lambda values, _: 0 * values)),
    "wrong view": ("provenance", "cannot see", replace_evidence("provenance", lambda values, _: values.roll(1, 1))),
    "learned base": (
        "weight_independence",
        "base_position",
        replace_evidence("base_position", lambda values, architecture: values + architecture.trust),
    ),
}


@pytest.mark.parametrize(("name", "cause", "change"), VIOLATIONS.values(), ids=VIOLATIONS)
def test_a_contract_violation_breaks_an_invariant(name, cause, change):
    result = get_diagnostic(name, make_fine_model(change, start_from_evidence=True), windows=1)
    assert result.verdict is Verdict.BROKEN
    assert cause in result.summary


def test_an_uncertainty_ten_times_too_large_is_weak():
    inflated_model = make_fine_model(lambda state, _: attrs.evolve(state, uncertainty=10 * state.uncertainty))
    models = (make_fine_model(), inflated_model)
    for model in models:
        model.has_calibrated_uncertainty = True
    baseline, inflated = (get_diagnostic("uncertainty", model, windows=2) for model in models)
    assert inflated.verdict is Verdict.WEAK
    assert inflated.figures["factor"] > 3 * baseline.figures["factor"]


def test_a_run_passes_its_audit(fine_run):
    audit = core.audit(fine_run, windows=2)
    assert {audit.findings[name].verdict for name in INVARIANTS} == {Verdict.HOLDS}
    assert "expected relative depth error" in audit.report_file.read_text()


def test_commands_encode_render_and_export(fine_run, capture, tmp_path):
    state, cameras = tmp_path / "state.safetensors", capture / "transforms.json"
    assert_cli_succeeds("encode", fine_run, capture, "--out", state)
    assert_cli_succeeds("render", state, "--cameras", cameras, "--out", tmp_path / "views")
    image = read_png(capture / json.loads(cameras.read_text())["frames"][1]["file_path"])
    assert compute_psnr(read_png(tmp_path / "views/rgb/0001.png"), image) > 27
    uncertainty = np.load(tmp_path / "views/uncertainty/0001.npy")
    assert (uncertainty.shape, uncertainty.dtype, uncertainty.min() > 0) == ((48, 64), np.float32, True)
    assert_cli_succeeds("export", state, "--out", tmp_path / "room.ply")
    assert len(trimesh.load(tmp_path / "room.ply").faces) > 48 * 64


def test_training_on_hypersim_reads_context_depth(hypersim, tmp_path):
    assert_cli_succeeds(*SMOKE_RUN, "--steps", 2, "--data", hypersim, "--out", tmp_path / "run")
    assert read_log(tmp_path / "run")[0]["loss/context_depth"] > 0


def test_two_context_views_are_never_dropped_to_one():
    config = core.load_config(plugin="evidence_fine", preset="smoke", data={"context_views": 2})
    batches = Batches.from_config(config, core.Registry())
    assert all(batches[step].context.cameras.count == 2 for step in range(20))
