"""The CUDA kernels: emulated on the CPU, compiled to machine code, and run on a GPU if there is one."""

import ctypes
import os
import re
import struct
import subprocess
import sys
from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import core
from core.devices import _create_constant
from core.kernels import dispatch
from core.training.trainer import Trainer
from tests.helpers.kernel_cases import CASES, assert_matches_reference
from tests.helpers.paths import ROOT

CAPABILITY = (9, 0)
PTX_TYPE_SIZES = {"u8": 1, "s8": 1, "u32": 4, "s32": 4, "f32": 4, "u64": 8, "s64": 8, "f64": 8}


@pytest.fixture(autouse=True)
def enable_cuda_kernels(monkeypatch):
    monkeypatch.setenv(dispatch.CUDA_SWITCH, "1")


@pytest.mark.slow
def test_emulated_threads_match_the_references():
    result = subprocess.run(
        [sys.executable, "-m", "tests.helpers.kernel_cases"],
        cwd=ROOT,
        env=os.environ | {"NUMBA_DISABLE_JIT": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_threads_compile_to_float32_code_with_the_launchers_parameter_layout(case, monkeypatch):
    pytest.importorskip("numba_cuda", reason="the cuda extra is not installed")
    from core.kernels import cuda

    compiled = set()

    def compile_kernel(kernel, count, arguments):
        signature, values = cuda.flatten_arguments((count, tuple(arguments)), torch.device("cpu"))
        if (kernel, signature) not in compiled:
            compiled.add((kernel, signature))
            ptx = cuda.compile_ptx(kernel.thread, kernel.threads_per_index, signature, CAPABILITY)
            assert not [line for line in ptx.splitlines() if ".f64" in line and "cvt" not in line], kernel.thread
            parameter_types = re.findall(r"\.param \.(\w+)", re.search(r"\.entry[^)]*", ptx)[0])
            slot_codes = re.sub(r"\dx", "", cuda.get_slot_format(signature))
            assert [PTX_TYPE_SIZES[name] for name in parameter_types] == list(map(struct.calcsize, slot_codes))
            assert len(values) == len(parameter_types)
            assert cuda.assemble_cubin(ptx, CAPABILITY).startswith(b"\x7fELF")
        # Later launches may depend on this one's output.
        kernel.loop(*(value.numpy() if torch.is_tensor(value) else value for value in arguments))

    # Device functions are compiled for the current device, and there may be none.
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: Mock(compute_capability=CAPABILITY))
    monkeypatch.setattr(dispatch, "is_on_gpu", lambda _: True)
    monkeypatch.setattr(dispatch, "launch_threads", compile_kernel)
    case("cpu")
    assert compiled


@pytest.mark.slow
def test_the_launcher_passes_one_pointer_for_each_parameter_and_caches_the_cubin(monkeypatch, tmp_path):
    pytest.importorskip("numba_cuda", reason="the cuda extra is not installed")
    from core.kernels import cuda

    @dispatch.inlined
    def fill(index, output, options):
        output[options[0], index] = options[1] if options[2] else 0

    parameter_types = [*[ctypes.c_int64] * 11, ctypes.c_float, ctypes.c_bool]
    success, launches = cuda.driver.CUresult.CUDA_SUCCESS, []

    def record_launch(function, *arguments):
        pointers = (ctypes.c_void_p * len(parameter_types)).from_address(arguments[-2])
        values = [
            ctype.from_address(pointer).value for ctype, pointer in zip(parameter_types, pointers, strict=True)
        ]
        launches.append((arguments[:6], int(arguments[7]), values))
        return (success,)

    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: Mock(compute_capability=CAPABILITY))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: CAPABILITY)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: Mock(cuda_stream=77))
    for name in ("_select_compilation_device", "_push_context"):
        monkeypatch.setattr(cuda, name, lambda _: nullcontext())
    monkeypatch.setattr(cuda, "assemble_cubin", assemble := Mock(wraps=cuda.assemble_cubin))
    monkeypatch.setattr(cuda.driver, "cuModuleLoadData", load_module := Mock(return_value=(success, "module")))
    monkeypatch.setattr(
        cuda.driver, "cuModuleGetFunction", get_function := Mock(return_value=(success, "function"))
    )
    monkeypatch.setattr(cuda.driver, "cuLaunchKernel", record_launch)

    output = torch.zeros(2, 5)
    for _ in range(2):
        cuda.launch(fill, 5, 32, [output, (1, np.float32(0.5), True)])
        cuda._load_function.cache_clear()
    expected_values = [160, 0, 0, 10, 4, output.data_ptr(), 2, 5, 20, 4, 1, 0.5, True]
    assert launches == [((2, 1, 1, 128, 1, 1), 77, expected_values)] * 2
    assert assemble.call_count == 1
    assert get_function.call_args.args[1] + b"\0" in load_module.call_args.args[0]


class SynchronizationRecorder(TorchFunctionMode):
    """Records the calls that synchronize on CUDA but succeed on the meta device, where reading a value raises."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), function.__name__
        first = args[0] if args else None
        is_upload = name in ("tensor", "as_tensor", "to") and not getattr(first, "is_meta", False)
        index = args[1] if name in ("__getitem__", "__setitem__") else ()
        has_list_index = any(isinstance(part, list) for part in (index if isinstance(index, tuple) else [index]))
        is_blocking = name in ("new_tensor", "det", "inverse") or re.match("linalg_(inv|svd|solve|eigh|det)", name)
        if ((is_blocking or has_list_index) and first.is_meta) or (is_upload and result.is_meta):
            self.calls.append(name)
        return result


@pytest.mark.slow
@pytest.mark.parametrize("plugin", ["legacy", "evidence_residual", "evidence_fine"])
def test_a_training_step_does_not_synchronize(plugin, monkeypatch):
    trainer = Trainer(core.load_config(plugin=plugin, preset="smoke", device="cpu"), core.Registry())
    trainer.learner.to("meta")
    window = trainer.batches[0].to("meta")
    monkeypatch.setattr(dispatch, "is_on_gpu", lambda tensor: tensor.is_meta)
    monkeypatch.setattr(dispatch, "is_cuda_compiler_available", lambda: True)
    monkeypatch.setattr(dispatch, "launch_threads", lambda *_: None)

    def record_synchronizations():
        with SynchronizationRecorder() as recorder:
            record = trainer.model(window, trainer.objective.needs)
            trainer.objective(record)[0].backward()
            trainer.model.statistics(record)
        return recorder.calls

    _create_constant.cache_clear()
    assert record_synchronizations(), "The first step uploads the constants."
    assert not record_synchronizations()


def test_cuda_uses_the_references_without_the_extra_or_the_switch(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "core.kernels.cuda", None)
    monkeypatch.setattr(dispatch, "is_on_gpu", lambda tensor: tensor.is_meta)
    monkeypatch.setattr(dispatch, "is_cuda_compiler_available", dispatch.is_cuda_compiler_available.__wrapped__)
    assert not dispatch.can_fuse(torch.empty(1, device="meta"))
    assert ".[cuda]" in caplog.text
    monkeypatch.setattr(dispatch, "is_cuda_compiler_available", lambda: True)
    assert dispatch.can_fuse(torch.empty(1, device="meta"))
    monkeypatch.delenv(dispatch.CUDA_SWITCH)
    assert not dispatch.can_fuse(torch.empty(1, device="meta"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("case", CASES)
def test_gpu_kernels_match_the_references_on_a_side_stream(case):
    pytest.importorskip("numba_cuda", reason="the cuda extra is not installed")
    assert dispatch.can_fuse(torch.empty(1, device="cuda"))
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_matches_reference(case, "cuda")
