"""Acceptance gates on the architecture's state and gradients."""

import math

import attrs
import torch
from torch import Tensor

from contracts.gates.definition import GateContext, require_cuda
from contracts.outcomes import CannotRun, Status, require
from contracts.suite import collect_checks
from core.auditing import RunContext, Verdict, diagnose_residual_energy, diagnose_zero_residual
from core.config import PRESETS
from core.extension import TRAIN
from core.models import SceneModel
from core.training import Trainer

FIELD_CHECKS = ("shapes", "ranges", "device_transfer")
# Heads are initialized to zero, so a gradient reaches every layer only after the first update.
UPDATE_COUNT = 3
PENALTY = "residual_penalty"


def check_evidence_fields(context: GateContext) -> str:
    """The state's fields pass their contracts: shapes, ranges, provenance sums and device transfer."""
    architecture = context.registry.get(context.config.plugin, "architecture")
    checks = collect_checks(architecture, registry=context.registry)
    for outcome in (item.run() for item in checks if item.check.name in FIELD_CHECKS):
        if outcome.status is Status.NOT_RUN:
            raise CannotRun(f"{outcome.check}: {outcome.message}")
        require(outcome.status is Status.PASSED, f"{outcome.check}: {' '.join(outcome.message.split())}")
    return ", ".join(FIELD_CHECKS)


def check_finite_on_cpu(context: GateContext) -> str:
    """The forward and backward passes are finite on the CPU."""
    return _format_metrics(_run_updates(context.build_trainer(device="cpu", precision="float32")))


def check_finite_on_cuda_in_bf16(context: GateContext) -> str:
    """The forward and backward passes are finite on CUDA under bf16."""
    return _format_metrics(_run_updates(context.build_trainer(device=_get_cuda_device(context), precision="bf16")))


def check_main_resolution_on_cuda(context: GateContext) -> str:
    """The main preset's grid trains on CUDA, with the config's own images, batch size and precision."""
    device, volume, main_shape = (
        _get_cuda_device(context),
        context.config.volume,
        PRESETS["main"]["volume"]["shape"],
    )
    if math.prod(volume.shape) < math.prod(main_shape):
        volume = attrs.evolve(volume, shape=tuple(main_shape))
    return _format_metrics(_run_updates(context.build_trainer(device=device, volume=volume)))


def check_zero_residual(context: GateContext) -> str:
    """A newly initialized architecture returns its base state exactly."""
    result = diagnose_zero_residual(_encode_windows(context.build_trainer()))
    require(result.verdict is Verdict.HOLDS, result.summary)
    return result.summary


def check_residual_penalty(context: GateContext) -> str:
    """The config penalizes every residual if the state has evidence, and the penalty is zero if it has none."""
    legacy = context.build_trainer(
        state_architecture="legacy", options={}, losses={"color": {}, PENALTY: {}}, start_from=None
    )
    legacy_penalty = float(_run_updates(legacy)[f"loss/{PENALTY}"])
    require(legacy_penalty == 0, f"it is {legacy_penalty:.3g} for legacy, which has no evidence")

    trainer = context.build_trainer()
    metrics, run_context = _run_updates(trainer), _encode_windows(trainer)
    if run_context.states[0].evidence is None:
        return "0 for legacy, and the state holds no evidence"
    weights = [loss.config.weight for loss in trainer.objective.order if loss.name == PENALTY]
    require(any(weights), f"the state has evidence, but the config's losses lack '{PENALTY}' or give it weight 0")
    penalty = float(metrics[f"loss/{PENALTY}"])
    require(penalty > 0, f"it is {penalty:.3g} for a state with evidence")
    result = diagnose_residual_energy(run_context)
    require(result.verdict is Verdict.HOLDS, result.summary)
    return f"{penalty:.3g} for {context.config.plugin}, and 0 for legacy"


def _encode_windows(trainer: Trainer) -> RunContext:
    assert isinstance(trainer.model, SceneModel)
    return RunContext.from_dataset(trainer.model, trainer.dataset, TRAIN, window_count=2)


def _get_cuda_device(context: GateContext) -> str:
    require_cuda()
    return context.config.device if context.config.device.startswith("cuda") else "cuda"


def _run_updates(trainer: Trainer) -> dict[str, Tensor]:
    """Run `UPDATE_COUNT` updates, require that they are finite, and return the latest value of each metric."""
    metrics: dict[str, torch.Tensor] = {}
    for step in range(UPDATE_COUNT):
        for step_metrics in trainer.update(range(step, step + 1)):
            metrics |= step_metrics
        for name in ("loss/total", "optimizer/gradient_norm"):
            require(metrics[name].isfinite(), f"{name} is {metrics[name].item()} at step {step}")
    require(metrics["optimizer/gradient_norm"] > 0, "no gradient reaches the model")
    return metrics


def _format_metrics(metrics: dict[str, Tensor]) -> str:
    return f"loss {metrics['loss/total'].item():.3g}, gradient norm {metrics['optimizer/gradient_norm'].item():.3g}"
