"""Two processes under torchrun, on loopback, against one."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch

from core.runs.logs import read_log
from core.training.distributed import select_backend
from tests.helpers.cli import assert_cli_succeeds
from tests.helpers.runs import load_run_weights

# An odd count leaves one process without a micro-step in the last update. The uncertainty loss has parameters.
ARGUMENTS = (
    *("train", "--plugin", "evidence_residual", "--preset", "smoke", "--steps", "41"),
    *("--loss", "retrieval_uncertainty", "--set", "accumulation=4", "--set", "validate_every=20"),
    *("--set", "monitor_windows=2", "--set", "optimizer.algorithm=adamw"),
)


def start_torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launcher = ("torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}")
    return subprocess.Popen(
        [sys.executable, "-m", *launcher, "-m", "core", *map(str, arguments)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.slow
def test_two_processes_match_one_across_a_stop_and_a_resume(tmp_path):
    distributed_run, single_run = tmp_path / "shared", tmp_path / "alone"
    with start_torchrun(*ARGUMENTS, "--out", distributed_run) as job:
        while job.poll() is None and not read_log(distributed_run):
            time.sleep(0.005)
        job.send_signal(signal.SIGTERM)
        assert "Stopped and saved" in job.communicate()[0]
    with start_torchrun("train", "--resume", distributed_run) as job:
        output = job.communicate()[0]
    assert job.returncode == 0, output
    assert output.count("Figures:") == 1

    assert_cli_succeeds(*ARGUMENTS, "--set", "device=cpu", "--out", single_run)
    assert load_run_weights(distributed_run)["losses.retrieval_uncertainty_loss.head.output.weight"].any()
    torch.testing.assert_close(load_run_weights(distributed_run), load_run_weights(single_run), rtol=0, atol=2e-5)
    assert [pytest.approx(row, rel=1e-3, abs=1e-5) for row in read_log(single_run)] == read_log(distributed_run)
    (report,) = distributed_run.glob("evaluations/*/metrics.json")
    assert len(json.loads(report.read_text())["scenes"]) == 4


@pytest.mark.slow
def test_an_error_in_the_main_process_ends_every_process(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with start_torchrun(*ARGUMENTS, "--out", tmp_path) as job:
        output = job.communicate()[0]
    assert job.returncode != 0
    assert "never overwrites" in output
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("has_cuda", "has_nccl", "expected"),
    [(True, True, "cpu:gloo,cuda:nccl"), (True, False, "gloo"), (False, True, "gloo")],
)
def test_nccl_is_selected_only_where_torch_has_it(has_cuda, has_nccl, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    assert select_backend() == expected
