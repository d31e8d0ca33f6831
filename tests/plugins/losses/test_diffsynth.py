"""The DiffSynth-Studio adapter, against that package's scheduler, loss and training module."""

import re
import sys
from argparse import ArgumentParser
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from plugins.losses.diffsynth import DiffSynthLoss, add_retrieval_arguments
from plugins.losses.retrieval_uncertainty import RetrievalUncertainty, UncertaintyConfig
from tests.helpers.paths import ROOT

pytestmark = pytest.mark.skipif(not find_spec("diffsynth"), reason="diffsynth is not installed")


@pytest.fixture
def diffsynth(monkeypatch):
    """The three modules under test, imported without the package's initializers and their dependencies."""
    package = ModuleType("diffsynth.diffusion")
    package.__path__ = [str(Path(find_spec("diffsynth").origin).with_name("diffusion"))]
    monkeypatch.setitem(sys.modules, package.__name__, package)
    for name in ("", ".core", ".core.quant", ".utils.controlnet", ".diffusion.base_pipeline"):
        monkeypatch.setitem(sys.modules, f"diffsynth{name}", MagicMock(PipelineUnit=object))
    return SimpleNamespace(
        FlowMatchScheduler=import_module("diffsynth.diffusion.flow_match").FlowMatchScheduler,
        FlowMatchSFTLoss=import_module("diffsynth.diffusion.loss").FlowMatchSFTLoss,
        DiffusionTrainingModule=import_module("diffsynth.diffusion.training_module").DiffusionTrainingModule,
    )


def make_pipeline(diffsynth, dtype=torch.float32):
    torch.manual_seed(0)
    pipe = torch.nn.Module()
    pipe.dit, pipe.scheduler = torch.nn.Conv3d(16, 16, 1).to(dtype), diffsynth.FlowMatchScheduler("Wan")
    pipe.scheduler.set_timesteps(1000, training=True)
    pipe.torch_dtype, pipe.device, pipe.in_iteration_models = dtype, "cpu", ("dit",)
    pipe.model_fn = lambda dit, latents, **_: dit(latents)
    return pipe


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("has_first_frame", [False, True])
def test_main_term_and_model_gradient_equal_those_of_diffsynth(diffsynth, dtype, tolerance, has_first_frame):
    pipe = make_pipeline(diffsynth, dtype)
    inputs = {"input_latents": torch.randn(2, 16, 3, 4, 6, dtype=dtype)}
    inputs |= {"first_frame_latents": inputs["input_latents"][:, :, :1]} if has_first_frame else {}
    adapter = DiffSynthLoss(diffsynth.FlowMatchSFTLoss, [RetrievalUncertainty(UncertaintyConfig(channels=16))])
    losses, gradients = [], []
    for loss_function in (diffsynth.FlowMatchSFTLoss, adapter):
        torch.manual_seed(1)
        losses.append(loss_function(pipe, **inputs))
        gradients.append(torch.autograd.grad(losses[-1], pipe.dit.weight)[0].float())
    assert adapter.metrics["loss/denoising"].item() == pytest.approx(losses[0].item(), rel=tolerance)
    assert (gradients[1] - gradients[0]).norm() < tolerance * gradients[0].norm()


def test_recovered_x0_uses_the_sigma_that_the_scheduler_applied(diffsynth):
    pipe, clean = make_pipeline(diffsynth), torch.randn(1, 16, 3, 4, 6)
    # This velocity has an x0 error of exactly 2. Wan's timestep is 1000 times sigma.
    pipe.model_fn = lambda latents, timestep, **_: (latents - clean - 2) / (timestep / 1000)
    adapter = DiffSynthLoss(diffsynth.FlowMatchSFTLoss, [RetrievalUncertainty(UncertaintyConfig(channels=16))])
    for _ in range(5):
        adapter(pipe, input_latents=clean)
        assert adapter.metrics["loss/retrieval_uncertainty"].item() == pytest.approx(4, rel=1e-3)


@pytest.mark.parametrize("flags", [[], ["--use_retrieval_uncertainty", "--retrieval_uncertainty_weight", "0.5"]])
def test_manual_example_optimizes_and_exports_the_head_only_with_the_flag(diffsynth, flags):
    parser, module = ArgumentParser(), diffsynth.DiffusionTrainingModule()
    add_retrieval_arguments(parser)
    module.pipe = make_pipeline(diffsynth)
    scope = {"self": module, "pipe": module.pipe, "FlowMatchSFTLoss": diffsynth.FlowMatchSFTLoss}
    scope |= {"args": parser.parse_args(flags), "inputs": {"input_latents": torch.randn(1, 16, 3, 4, 6)}}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/video.md").read_text("utf-8"), re.DOTALL)[-1], scope)
    scope["loss"].backward()
    torch.optim.SGD(module.trainable_modules(), 0.1).step()
    weights = module.export_trainable_state_dict(module.state_dict(), remove_prefix="pipe.dit.")
    head_weights = [weight for name, weight in weights.items() if name.endswith("head.output.weight")]
    assert [bool(weight.any()) for weight in head_weights] == [True] * bool(flags)
    if flags:
        metrics = module.retrieval_loss.metrics
        expected = metrics["loss/denoising"] + 0.5 * metrics["loss/retrieval_uncertainty"]
        assert scope["loss"].item() == pytest.approx(expected.item())
