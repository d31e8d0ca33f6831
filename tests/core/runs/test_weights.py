"""Weights are loaded in chunks, completely, and with little extra memory."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from core.errors import UserError
from core.io import save_tensors
from core.runs import weights

MEMORY_PROGRAM = """
import re, sys, torch
from pathlib import Path
from core.io import save_tensors
from core.runs.weights import load_weights
module = torch.nn.ParameterList(torch.ones(2**20) for _ in range(64))
def read_peak_kib():
    return int(re.search("VmHWM:(.*)kB", Path("/proc/self/status").read_text())[1])
before = read_peak_kib()
save_tensors(Path(sys.argv[1]), "weights", module.state_dict())
load_weights(module, Path(sys.argv[1]))
print(read_peak_kib() - before)
"""


def build_network(width=3, depth=2):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width)) for _ in range(depth)))


@pytest.mark.parametrize("chunk_bytes", [1, 40, 2**20])
def test_every_chunk_size_loads_all_weights_and_finds_every_mismatch(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(weights, "MAX_CHUNK_BYTES", chunk_bytes)
    expected, actual, path = build_network(), build_network(), tmp_path / "weights"
    expected(torch.arange(6.0).reshape(2, 3))
    save_tensors(path, "weights", expected.state_dict(prefix="model.") | {"other": torch.ones(1)})
    weights.load_weights(actual, path, prefix="model.")
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    for network, message in (
        (build_network(depth=3), "Missing"),
        (build_network(depth=1), "Unexpected"),
        (build_network(width=4), "size mismatch"),
    ):
        with pytest.raises(UserError, match=message):
            weights.load_weights(network, path, prefix="model.")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory from /proc")
def test_saving_and_loading_256_mib_takes_less_than_a_quarter_of_that(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", MEMORY_PROGRAM, tmp_path / "weights"], text=True)
    assert int(output) < 64 * 1024
