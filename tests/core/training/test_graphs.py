"""CUDA graph replay against eager execution."""

import pytest
import torch

import core
from core.kernels.dispatch import CUDA_SWITCH
from core.randomness import fork_seeded_rng
from core.training.graphs import CudaGraphCache
from core.training.optimizers import Muon
from core.training.trainer import Trainer

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.fixture(autouse=True)
def enable_cuda_kernels(monkeypatch):
    monkeypatch.setenv(CUDA_SWITCH, "1")


def test_gradients_accumulate_as_in_backward_when_the_output_buffers_are_reused(monkeypatch):
    static_gradients = {}

    def run_with_static_outputs(self, function, inputs, variant):
        gradients, *metrics = function(inputs)
        return [(key, static_gradients.setdefault(key, value).copy_(value)) for key, value in gradients], *metrics

    config = core.load_config(plugin="legacy", preset="smoke", device="cpu")
    graphed, eager = Trainer(config, core.Registry()), Trainer(config, core.Registry())
    monkeypatch.setattr(CudaGraphCache, "run", run_with_static_outputs)
    monkeypatch.setattr(graphed._graphed_step, "can_capture", lambda _: True)
    for steps in (range(2), range(2, 4)):
        torch.testing.assert_close(list(graphed.update(steps)), list(eager.update(steps)))
    assert static_gradients
    for actual, expected in zip(graphed.learner.parameters(), eager.learner.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad)
        assert actual.grad.stride() == expected.grad.stride()


@requires_cuda
def test_replay_follows_the_inputs_and_the_seed():
    cache, call_sizes = CudaGraphCache(), []

    def add_noise(inputs):
        call_sizes.append(len(inputs[0]))
        return inputs[0] + torch.rand_like(inputs[0])

    for step in range(10):
        values = torch.full((3 + step % 2,), float(step), device="cuda")
        with fork_seeded_rng(0, step, "test"):
            actual = cache.run(add_noise, [values]).clone()
        with fork_seeded_rng(0, step, "test"):
            assert torch.equal(actual, values + torch.rand_like(values))
    assert call_sizes == [3, 4, 3, 4], "Each shape runs once eagerly and once under capture."


@requires_cuda
@pytest.mark.parametrize("plugin", ["legacy", "evidence_residual", "evidence_fine"])
def test_graphs_give_eager_gradients_and_metrics_for_alternating_view_counts(plugin):
    pytest.importorskip("numba_cuda", reason="the cuda extra is not installed")
    config = core.load_config(plugin=plugin, preset="smoke", overrides=["precision=float32", "transforms={}"])
    graphed, eager = Trainer(config, core.Registry()), Trainer(config, core.Registry())
    eager.model.capturable = False
    windows = [eager.dataset.window("train", step).select_context(range(3 + step % 2)) for step in range(8)]
    graphed.batches = eager.batches = windows
    assert graphed._graphed_step.can_capture(windows[0].to("cuda"))
    for first_step in range(0, 8, 2):
        eager.learner.load_state_dict(graphed.learner.state_dict())
        actual, expected = (list(trainer.update(range(first_step, first_step + 2))) for trainer in (graphed, eager))
        torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-4)
        actual, expected = (
            torch.cat(
                [
                    parameter.grad.flatten()
                    for parameter in trainer.learner.parameters()
                    if parameter.grad is not None
                ]
            )
            for trainer in (graphed, eager)
        )
        assert (actual - expected).norm() < 1e-2 * expected.norm()


@requires_cuda
def test_muon_on_cuda_matches_the_cpu():
    generator = torch.Generator().manual_seed(0)
    shapes = [(16, 8, 3, 3), (40, 12), (16, 8, 3, 3), (12, 40)]
    parameters = {device: [torch.zeros(shape, device=device) for shape in shapes] for device in ("cpu", "cuda")}
    optimizers = {device: Muon([{"params": values}], 0.1, 0.01) for device, values in parameters.items()}
    for step in range(4):
        gradients = [torch.randn(shape, generator=generator) for shape in shapes]
        for device, optimizer in optimizers.items():
            for parameter, gradient in zip(parameters[device], gradients, strict=True):
                parameter.grad = gradient.to(device)
            optimizer.param_groups[0]["lr"] = 0.1 * (step + 1)
            optimizer.step()
    for actual, expected in zip(parameters["cuda"], parameters["cpu"], strict=True):
        # CUDA iterates in bf16.
        assert (actual.cpu() - expected).norm() < 0.08 * expected.norm()
