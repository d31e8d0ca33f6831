"""The acceptance gates that need a GPU."""

import pytest
import torch

import contracts
import core

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

CUDA_GATES = ("finite_cuda_bf16", "main_resolution_cuda")


@pytest.mark.parametrize("plugin", ["evidence_residual", "evidence_fine"])
def test_the_main_preset_passes_the_cuda_gates(plugin, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = contracts.run_gates(core.load_config(plugin=plugin, preset="main"), only=CUDA_GATES)
    assert not {name: report.gates[name] for name in CUDA_GATES if name in report.unmet}
