"""The retrieval losses in a user's own training loop, including the examples of docs/retrieval.md."""

import re

import attrs
import pytest
import torch

import core
from contracts.samples import Case, sample_views
from core import AttentionRecord, ContractError, FeatureRecord, GeometryRecord, Objective, flow_record
from core.retrieval import pool_mask, validate_depth_units
from plugins.losses.anchor_consistency import AnchorConsistency
from plugins.losses.contrastive_readout import ContrastiveReadout
from plugins.losses.denoising import DenoisingLoss
from plugins.losses.readout_attention import ReadoutAttention
from plugins.losses.reprojection_confidence import ConfidenceConfig, ReprojectionConfidence
from plugins.losses.reprojection_weight import ReprojectionWeight
from tests.helpers.latents import make_latent_cameras, make_unreal_rt, make_wall_latents
from tests.helpers.paths import ROOT
from tests.helpers.reprojection import make_reprojection_inputs

WALL_DEPTH = 2.0
TARGET_POSITIONS_CM, CONTEXT_POSITIONS_CM = [(0, 20, 0), (0, 30, 0)], [(0, 0, 0), (0, -10, 0), (0, -15, 0)]


def read_manual_code(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/retrieval.md").read_text("utf-8"), re.DOTALL)


def make_wall_step(velocity_error=0.0):
    """Return the arguments of `flow_record` for two targets and three context frames that face a wall."""
    cameras, context_cameras = (
        make_latent_cameras([0] * len(positions), positions)
        for positions in (TARGET_POSITIONS_CM, CONTEXT_POSITIONS_CM)
    )
    clean, context = (make_wall_latents(views, WALL_DEPTH).transpose(1, 2) for views in (cameras, context_cameras))
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    arguments = {"velocity": noise - clean + velocity_error, "clean": clean, "noise": noise, "sigma": 0.5}
    return arguments | {"context": context, "cameras": cameras, "context_cameras": context_cameras}


def make_wall_geometry(factor=1.0):
    depth, context_depth = torch.full((1, 5, 44, 80), factor * WALL_DEPTH).split([2, 3], 1)
    return GeometryRecord(depth=depth, context_depth=context_depth)


def compute_anchor_loss(record):
    return AnchorConsistency()(record).terms["anchor_consistency"].item()


def run_manual_examples(dtype):
    clean, noise, context = torch.randn(3, 2, 16, 2, 44, 80, generator=torch.Generator().manual_seed(0)).to(dtype)
    scope = {"clean": clean, "noise": noise, "context": context, "sigma": torch.tensor([0.3, 0.8])}
    scope |= {"model": torch.nn.Conv3d(16, 16, 1).to(dtype), "rt": make_unreal_rt([0, 90, 5, 10]).expand(2, -1, -1)}
    for code in read_manual_code("python"):
        exec(code, scope)
    return scope


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_manual_examples_run_with_a_float32_sigma(dtype):
    scope = run_manual_examples(dtype)
    assert scope["uncertainty"].head.output.weight.any()
    assert scope["logged"]["denoising/velocity_error"].item() == pytest.approx(scope["denoising"].item())
    assert scope["tokens"].coverage.shape == (2, 2, 22, 40)


def test_manual_config_selects_the_curriculum(tmp_path):
    (tmp_path / "config.yaml").write_text(read_manual_code("yaml")[0])
    assert core.load_config(tmp_path / "config.yaml").sampler["curriculum"]["select"] == "overlap"


def test_manual_depth_example_has_zero_anchor_loss_for_a_perfect_prediction():
    step = make_wall_step()
    velocity, clean, noise, context = (step[name].bfloat16() for name in ("velocity", "clean", "noise", "context"))
    # Of the five target video frames, 0 and 4 have a latent.
    positions = [TARGET_POSITIONS_CM[0], *[(0, 900, 0)] * 3, TARGET_POSITIONS_CM[1], *CONTEXT_POSITIONS_CM]
    rt, depth_cm = make_unreal_rt([0] * 8, positions)[None], torch.full((1, 8, 352, 640), 100 * WALL_DEPTH)
    record = run_manual_examples(torch.float32)["build_record"](
        torch.cat([velocity, context], 2),
        clean,
        noise,
        torch.tensor([0.5]),
        context,
        rt,
        depth_cm,
        torch.tensor([[True, False, True]]),
    )
    reprojection = core.reprojection_confidence(record)
    assert (reprojection.level == core.CorrespondenceModel.DEPTH).all()
    # Baselines of 20 and 30 cm shift a wall at 2 m by 8.1 and 12.1 pixels.
    assert reprojection.coverage[0, :, 22].sum(-1).tolist() == [72, 68]
    assert compute_anchor_loss(record) < 1e-3


@pytest.mark.parametrize("factor", [0.01, 10, 100, 1000])
def test_depth_in_another_unit_is_refused_with_its_factor(factor):
    with pytest.raises(ContractError, match=f"multiplying it by {1 / factor:g} "):
        flow_record(**make_wall_step(), geometry=make_wall_geometry(factor))


def test_depth_in_the_units_of_the_poses_is_accepted():
    assert compute_anchor_loss(flow_record(**make_wall_step(), geometry=make_wall_geometry())) < 1e-3
    unchecked = flow_record(**make_wall_step(), geometry=make_wall_geometry(100), check_depth_units=False)
    assert compute_anchor_loss(unchecked) > 0.1


@pytest.mark.parametrize("seed", range(4))
def test_noisy_depth_and_images_pass_the_unit_check(seed):
    views, generator = sample_views(Case(seed=seed, height=30, width=40), 4), torch.Generator().manual_seed(seed)
    depth = views.depth * (0.8 + 0.1 * torch.randn(views.depth.shape, generator=generator))
    record = make_reprojection_inputs(attrs.evolve(views, depth=depth), [0, 1], [2, 3])
    noisy_target = record.target + 0.02 * torch.randn(record.target.shape, generator=generator)
    record = attrs.evolve(record, target=noisy_target)
    validate_depth_units(record)
    with pytest.raises(ContractError, match="not in the units of the poses"):
        validate_depth_units(make_reprojection_inputs(attrs.evolve(views, depth=100 * views.depth), [0, 1], [2, 3]))


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("depth", (1, 2, 352, 640), "Pool it with core.pool_depth(depth, 8)"),
        ("depth", (1, 5, 44, 80), "pose_frames"),
        (
            "context_depth",
            (1, 3, 360, 640),
            "Resize it to a multiple of that size, and pool it with core.pool_depth",
        ),
        ("dynamic", (1, 2, 352, 640), "core.retrieval.pool_mask(dynamic, 8)"),
        ("context_dynamic", (1, 3, 88, 160), "core.retrieval.pool_mask(context_dynamic, 2)"),
        ("mask", (1, 2, 352, 640), "~core.retrieval.pool_mask(~mask, 8)"),
        ("context_mask", (1, 3, 352, 640), "~core.retrieval.pool_mask(~context_mask, 8)"),
    ],
)
def test_error_for_a_map_at_video_resolution_names_the_conversion(name, shape, message):
    values = {name: torch.ones(shape, dtype=torch.float32 if "depth" in name else torch.bool)}
    fields = values if "mask" in name else {"geometry": GeometryRecord(**values)}
    with pytest.raises(ContractError, match=re.escape(message)):
        flow_record(**make_wall_step(), **fields)


def test_pool_mask_equals_max_pooling():
    mask = torch.rand(2, 3, 12, 20, generator=torch.Generator().manual_seed(0)) < 0.05
    assert torch.equal(pool_mask(mask, 4), torch.nn.functional.max_pool2d(mask.float(), 4) > 0)


@pytest.mark.parametrize("shape", [(1, 3), (1, 3, 1, 1), (1, 3, 44, 1)])
def test_per_frame_masks_are_broadcast(shape):
    frame_mask = torch.tensor([False, True, False])
    context_mask = frame_mask.view(1, 3, *[1] * (len(shape) - 2)).expand(shape)
    record = flow_record(**make_wall_step(), context_mask=context_mask, mask=torch.tensor([[True, False]]))
    assert torch.equal(record.context_mask, frame_mask.view(1, 3, 1, 1).expand(1, 3, 44, 80))
    assert record.mask.sum((2, 3)).tolist() == [[44 * 80, 0]]


@pytest.mark.parametrize(
    ("omitted", "changes"),
    [
        ((), {"context": None, "context_mask": torch.ones(1, 3, dtype=torch.bool)}),
        (("cameras", "context_cameras"), {"context": None}),
        (("context_cameras",), {"context": torch.zeros(1, 4, 0, 44, 80)}),
        (("context", "context_cameras"), {}),
    ],
)
def test_step_without_context_gives_the_plain_loss_and_a_gradient_to_every_head(omitted, changes):
    step = {name: value for name, value in make_wall_step(0.5).items() if name not in omitted} | changes
    features = FeatureRecord(torch.ones(1, 2, 64), torch.ones(1, 0, 64))
    attention = AttentionRecord(torch.ones(1, 2, 22, 40, 0), torch.ones(1, 0, 44, 80, dtype=torch.long))
    losses = [AnchorConsistency(), ContrastiveReadout(), ReadoutAttention(), ReprojectionWeight()]
    objective = Objective([DenoisingLoss(), ReprojectionConfidence(ConfidenceConfig(channels=4)), *losses])
    total, _ = objective(flow_record(**step, geometry=make_wall_geometry(), features=features, attention=attention))
    total.backward()
    assert total.item() == pytest.approx(0.25)
    assert all(parameter.grad is not None and not parameter.grad.any() for parameter in objective.parameters())


def test_context_cameras_without_the_context_argument_are_an_error():
    step = {name: value for name, value in make_wall_step().items() if name != "context"}
    with pytest.raises(ContractError, match="has no context"):
        compute_anchor_loss(flow_record(**step))


@pytest.mark.parametrize("weight", [0.0, 3.0])
def test_anchor_loss_is_multiplied_by_the_schedule_weight(weight):
    record = flow_record(**make_wall_step(2.0), geometry=make_wall_geometry(), weight=weight)
    # A velocity error of 2 at sigma 0.5 is an x0 error of 1.
    assert compute_anchor_loss(record) == pytest.approx(weight, rel=0.01)
