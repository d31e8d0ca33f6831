import math

import attrs
import pytest
import torch

import core
from core import AttentionRecord, FeatureRecord, GeometryRecord, Objective, UserError, flow_record
from core.runs.logs import read_log
from plugins.losses.anchor_consistency import AnchorConsistency
from plugins.losses.contrastive_readout import ContrastiveConfig, ContrastiveReadout
from plugins.losses.denoising import DenoisingLoss
from plugins.losses.readout_attention import ReadoutAttention
from plugins.losses.reprojection_confidence import ConfidenceConfig, ReprojectionConfidence
from plugins.losses.reprojection_weight import ReprojectionWeight, ReprojectionWeightConfig
from plugins.losses.retrieval_uncertainty import RetrievalUncertainty, UncertaintyConfig
from plugins.losses.reweight_hard import ReweightHard
from plugins.losses.reweight_precision import ReweightPrecision
from plugins.losses.weighting import ReweightConfig
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.latents import make_latent_cameras, make_panned_record, make_panorama_latents, make_record

SHAPE = (4, 2, 3, 8, 10)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def make_flow_record(velocity_error, sigma, clean=None, **fields):
    clean, noise = torch.randn(SHAPE) if clean is None else clean, torch.randn(SHAPE)
    return flow_record(noise - clean + velocity_error, clean=clean, noise=noise, sigma=sigma, **fields)


def fit_loss(loss, make_batch, steps=300):
    optimizer = torch.optim.Adam(loss.parameters(), 0.03)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        sum(loss(make_batch()).terms.values()).backward()
        optimizer.step()
        schedule.step()
    return loss


def compute_term(loss, record):
    return loss(record).terms[loss.name].item()


@pytest.mark.parametrize("layout", ["prefix", "suffix"])
def test_x0_is_recovered_in_either_layout_with_a_sigma_per_sample(layout):
    clean, noise, sigma = torch.randn(SHAPE), torch.randn(SHAPE), torch.tensor([0.1, 0.4, 0.7, 1])
    parts = [torch.full((4, 2, 5, 8, 10), math.nan), noise - clean + 1]
    record = flow_record(
        torch.cat(parts[:: 1 if layout == "prefix" else -1], 2),
        clean=clean,
        noise=noise,
        sigma=sigma,
        layout=layout,
    )
    torch.testing.assert_close(record.squared_error()[0].mean((1, 2, 3)), sigma**2)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("layout=", {"velocity": torch.zeros(4, 2, 9, 8, 10)}),
        ("timestep", {"sigma": 700}),
        ("3 values", {"sigma": torch.ones(3)}),
    ],
)
def test_ambiguous_flow_arguments_are_refused(message, changes):
    zeros = torch.zeros(SHAPE)
    with pytest.raises(UserError, match=message):
        flow_record(**{"velocity": zeros, "clean": zeros, "noise": zeros, "sigma": 0.5} | changes)


def test_head_converges_to_the_log_error_without_a_model_gradient():
    errors = torch.tensor([0.01, 0.1, 1, 4])
    # The content identifies each sample, and is much larger than its noise.
    clean = (30 * torch.tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1]]))[..., None, None, None].expand(SHAPE)

    def make_batch():
        return make_flow_record(errors.sqrt().view(4, 1, 1, 1, 1) * torch.randn(SHAPE), 1.0, clean)

    loss = RetrievalUncertainty(UncertaintyConfig(channels=2))
    assert not loss(make_batch()).shared["log_error"].any()
    output = fit_loss(loss, make_batch)(make_batch())
    assert output.shared["log_error"].mean((1, 2, 3)).tolist() == pytest.approx([-4.61, -2.30, 0, 1.39], abs=0.1)
    assert output.terms[loss.name].item() == pytest.approx(1 + errors.log().mean().item(), abs=0.1)

    error = torch.randn(SHAPE, requires_grad=True)
    loss(make_flow_record(error, 0.5)).terms[loss.name].backward()
    assert error.grad is None


def test_the_head_is_calibrated_at_every_sigma():
    loss = fit_loss(
        RetrievalUncertainty(UncertaintyConfig(channels=2)),
        lambda: make_flow_record(torch.randn(SHAPE), 0.05 + 0.95 * torch.rand(4)),
    )
    record = make_flow_record(torch.randn(SHAPE), torch.tensor([0.1, 0.3, 0.5, 0.95]))
    ratio = (record.squared_error()[0] / loss(record).shared["log_error"].exp()).mean((1, 2, 3))
    assert ratio.tolist() == pytest.approx([1] * 4, abs=0.25)


def test_model_log_error_is_trained_on_a_shared_error_map():
    supplied = torch.tensor([-99.0, 0, 1, 2]).view(4, 1, 1, 1).repeat(1, 3, 8, 10).requires_grad_()
    loss = RetrievalUncertainty(UncertaintyConfig(source="model", error="flow_error"))
    output = loss(
        make_flow_record(0, 0.5, model_log_error=supplied, shared={"flow_error": torch.full_like(supplied, math.e)})
    )
    output.terms[loss.name].backward()
    assert (loss.needs, list(loss.parameters())) == ({"model_log_error", "flow_error"}, [])
    assert output.shared["log_error"].min() == -15
    assert supplied.grad[1:].sum((1, 2, 3)).tolist() == pytest.approx(
        [(1 - math.e) / 4, 0, (1 - 1 / math.e) / 4], abs=1e-5
    )


def test_channel_mismatch_error_names_the_option():
    with pytest.raises(UserError, match="channels=3, but the record has 2"):
        RetrievalUncertainty()(make_flow_record(0, 0.5))


def compute_weight_map(loss, errors):
    log_error = torch.tensor(errors).log().repeat(4, 3, 8, 3)[..., :10].requires_grad_()
    weights = loss(make_flow_record(0, 0.5, shared={"log_error": log_error})).weight_map
    assert not weights.requires_grad
    return weights


def test_precision_and_hard_weights_are_reciprocal():
    errors, unnormalized = [0.01, 0.1, 1, 4], ReweightConfig(normalise=False)
    assert compute_weight_map(ReweightPrecision(unnormalized), errors)[0, 0, 0, :4].tolist() == pytest.approx(
        [10, 10, 1, 0.25]
    )
    assert compute_weight_map(ReweightHard(unnormalized), errors)[0, 0, 0, :4].tolist() == pytest.approx(
        [0.1, 0.1, 1, 4]
    )
    for loss, ratio in ((ReweightPrecision(), 0.5), (ReweightHard(), 2)):
        small = compute_weight_map(loss, [1e-4, 2e-4, 1e-4, 2e-4])
        assert (small.mean().item(), (small[0, 0, 0, 1] / small[0, 0, 0, 0]).item()) == pytest.approx((1, ratio))


@pytest.mark.parametrize("reweighting", [ReweightPrecision, ReweightHard])
def test_initial_weights_are_uniform_and_terms_are_logged_separately(reweighting):
    error, weight = torch.randn(SHAPE), torch.tensor([0.5, 1, 2, 0])
    objective = Objective([DenoisingLoss(), reweighting(), RetrievalUncertainty(UncertaintyConfig(channels=2))])
    total, logged = objective(make_flow_record(error, 0.7, weight=weight))
    assert logged["loss/denoising"].item() == pytest.approx(
        (error.square().mean((1, 2, 3, 4)) * weight).mean().item()
    )
    assert total.item() == pytest.approx((logged["loss/denoising"] + 0.49 * error.square().mean()).item())


@pytest.mark.parametrize("yaw", [1, 2, 5])
def test_perfect_revisit_has_zero_anchor_loss(yaw):
    record = make_panned_record([yaw], [90, 0])
    assert compute_term(AnchorConsistency(), record) < 1e-3
    assert compute_term(AnchorConsistency(), attrs.evolve(record, prediction=record.target + 0.5)) == pytest.approx(
        0.25, abs=0.01
    )


def test_only_revisiting_frames_get_an_anchor_gradient():
    record = make_panned_record([3, 30], [0])
    prediction = torch.zeros_like(record.target, requires_grad=True)
    AnchorConsistency()(attrs.evolve(record, prediction=prediction)).terms["anchor_consistency"].backward()
    assert prediction.grad.flatten(2).any(2).tolist() == [[True, False]]


def compute_contrastive_loss(context_yaws, keys, **fields):
    loss = ContrastiveReadout(ContrastiveConfig(features=2, projected=2, temperature=1))
    torch.nn.init.eye_(loss.projection.weight)
    features = FeatureRecord(torch.tensor([[[1.0, 0]]]), torch.tensor([keys], dtype=torch.float32))
    output = loss(make_panned_record([0], context_yaws, features=features, **fields))
    return output.terms[loss.name].item(), output.metrics["skipped_frames"].item()


def test_info_nce_with_several_positives_and_masked_duplicates():
    aligned, orthogonal = (1, 0), (0, 1)
    one_negative = math.log(1 + math.exp(-1))
    assert compute_contrastive_loss([0, 180], [aligned, orthogonal]) == pytest.approx((one_negative, 0))
    assert compute_contrastive_loss([0, 0, 0, 180, 180], [aligned] * 3 + [orthogonal] * 2) == pytest.approx(
        (one_negative, 0)
    )
    assert compute_contrastive_loss([0, 5, 180], [aligned, orthogonal, orthogonal]) == pytest.approx(
        ((one_negative + math.log(2)) / 2, 0)
    )


def test_info_nce_reports_a_skip_when_there_is_no_negative():
    assert compute_contrastive_loss([0], [(1, 0)]) == compute_contrastive_loss([0] * 5, [(1, 0)] * 5) == (0, 1)
    dropped = torch.tensor([True, False])[:, None, None].expand(1, 2, 44, 80)
    assert compute_contrastive_loss([0, 180], [(1, 0), (0, 1)], context_mask=dropped) == (0, 1)


def test_attention_gradient_favors_the_corresponding_slot():
    slots, logits = core.grid_slots(2, 44, 80, grid=(4, 8))[None], torch.zeros(1, 1, 22, 40, 64, requires_grad=True)
    record = make_panned_record([10], [180, 0], attention=AttentionRecord(logits.softmax(-1), slots))
    ReadoutAttention()(record).terms["readout_attention"].backward()
    # The token at column 20 projects near pixel 55 of the second frame, and the right edge outside it.
    assert (logits.grad[0, 0, 12, 20] < 0).nonzero().flatten().tolist() == [32 + 2 * 8 + 5]
    assert not logits.grad[0, 0, :, 34:].any()


def test_reprojection_weight_increases_only_on_covered_errors():
    record, loss = (
        make_panned_record([20], [0]),
        ReprojectionWeight(ReprojectionWeightConfig(weight=2, normalise=False)),
    )
    prediction = record.target.clone()
    prediction[..., :10] += 5
    weights = loss(attrs.evolve(record, prediction=prediction.requires_grad_())).weight_map
    assert not weights.requires_grad
    assert weights[0, 0, 22, [5, 30, 75]].tolist() == pytest.approx([3, 1, 1], abs=0.01)


def test_confidence_is_predicted_before_generation_from_context_and_poses():
    context_cameras = make_latent_cameras([0]).resized(44, 80)
    context = make_panorama_latents(context_cameras)

    def make_translated_record(baseline_cm, **fields):
        cameras = make_latent_cameras([0], [(0, baseline_cm, 0)])
        # A model that retrieves well only when the camera has not moved.
        return make_record(context, cameras, context, context_cameras, context + baseline_cm / 4, **fields)

    loss = fit_loss(
        ReprojectionConfidence(ConfidenceConfig(channels=4)),
        lambda: make_translated_record(20.0 * torch.randint(2, ()).item()),
        120,
    )
    static_confidence, translated_confidence = (
        loss.predict(context.transpose(1, 2), context_cameras, make_translated_record(shift).cameras)
        for shift in (0, 20)
    )
    assert static_confidence.mean() > 0.8 > 0.2 > translated_confidence.mean()
    perturbed = attrs.evolve(
        make_translated_record(0),
        prediction=-context,
        target=2 * context,
        geometry=GeometryRecord(depth=context[:, :, 0].abs()),
    )
    assert torch.equal(loss(perturbed).shared["predicted_confidence"], static_confidence)


def test_the_same_losses_train_a_scene_model(tmp_path):
    names = (
        "retrieval_uncertainty",
        "reweight_hard",
        "reweight_precision",
        "reprojection_weight",
        "reprojection_confidence",
    )
    arguments = ("train", "--plugin", "evidence_residual", "--preset", "smoke", "--out", tmp_path)
    assert "needs log_error" in assert_cli_fails(*arguments, "--loss", "reweight_hard")
    assert "needs attention" in assert_cli_fails(*arguments, "--loss", "readout_attention")
    assert_cli_succeeds(
        *arguments, *(f"--loss={name}" for name in names), "--set", "losses.retrieval_uncertainty.error=depth"
    )
    last_entry = read_log(tmp_path)[-1]
    assert last_entry["reprojection_weight/depth_frames"] == 1
    assert last_entry["reprojection_weight/coverage"] > 0.6
    assert last_entry["retrieval_uncertainty/mean_log_error"] < 0
