"""Runs every GPU check and timing without a network, and writes the results to one JSON file."""

import json
import os
import platform
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from subprocess import STDOUT, TimeoutExpired, run
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import click
import torch

from core.kernels.dispatch import CUDA_SWITCH

ROOT = Path(__file__).parents[1]
ARCHITECTURES = ("legacy", "evidence_residual", "evidence_fine")
REPORTED_PACKAGES = ("torch", "numpy", "numba", "numba-cuda", "cuda-bindings")
THREADS_PER_JOB = 2


def _build_pytest_arguments(path: str) -> list[str]:
    return ["pytest", "-q", "-m", "not slow", str(ROOT / "tests" / path)]


# The arguments of `python -m`, by name. Checks run concurrently, and then timings run one at a time.
CHECKS = {
    "kernel_tests": _build_pytest_arguments("core/kernels/test_cuda_kernels.py"),
    "graph_tests": _build_pytest_arguments("core/training/test_graphs.py"),
    "acceptance_gates": _build_pytest_arguments("integration/test_cuda_gates.py"),
    "contracts": ["core", "check"],
    **{
        f"train_{name}": [
            "core",
            "train",
            "--plugin",
            name,
            "--preset",
            "smoke",
            "--set",
            "workers=1",
            "--out",
            name,
        ]
        for name in (*ARCHITECTURES, "video_memory")
    },
}
TIMINGS = {f"step_{name}": ["benchmarks.training_step", name, "main"] for name in ARCHITECTURES[1:]}


def run_module(arguments: list[str], directory: str, timeout: float) -> dict[str, Any]:
    """Run `python -m` with `arguments` in `directory`. Return its status, duration, output and JSON lines."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]),
        "PYTHONUNBUFFERED": "1",
        CUDA_SWITCH: "1",
        "OMP_NUM_THREADS": str(THREADS_PER_JOB),
    }
    start = time.perf_counter()
    # A file, unlike a pipe, does not wait for worker processes that outlive a timeout.
    with TemporaryFile("w+") as log:
        try:
            command = [sys.executable, "-m", *arguments]
            process = run(command, cwd=directory, env=environment, stdout=log, stderr=STDOUT, timeout=timeout)
            status = "failed" if process.returncode else "passed"
        except TimeoutExpired:
            status = "timed out"
        log.seek(0)
        lines = log.read().splitlines()
    result = {"status": status, "seconds": round(time.perf_counter() - start, 1), "arguments": arguments}
    for line in lines:
        result |= json.loads(line) if line.startswith('{"') else {}
    return result | {"output": [line for line in lines if not line.startswith('{"')]}


def describe_machine() -> dict[str, Any]:
    """Return the hardware and the versions of the libraries."""
    versions = {package.name: package.version for package in reversed(list(distributions()))}
    return {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cpu_count": os.cpu_count(),
        "python": platform.python_version(),
        **{name: versions.get(name) for name in REPORTED_PACKAGES},
    }


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*CHECKS, *TIMINGS]))
@click.option("--out", "output_path", type=click.Path(path_type=Path), default="outputs/gpu_check.json")
@click.option("--timeout", default=180.0, show_default=True, help="Seconds for each check or timing.")
def main(names: tuple[str, ...], output_path: Path, timeout: float) -> None:
    """Run the named checks and timings, or all. The exit status is 1 unless all pass on a GPU."""
    report: dict[str, Any] = {"machine": describe_machine(), "results": {}}
    output_path.parent.mkdir(parents=True, exist_ok=True)
    for commands, job_count in ((CHECKS, max(1, (os.cpu_count() or 1) // THREADS_PER_JOB)), (TIMINGS, 1)):
        selected = {name: command for name, command in commands.items() if name in (names or commands)}
        with TemporaryDirectory() as directory, ThreadPoolExecutor(job_count) as pool:
            run_job = partial(run_module, directory=directory, timeout=timeout)
            for name, result in zip(selected, pool.map(run_job, selected.values()), strict=True):
                report["results"][name] = result
                output_path.write_text(json.dumps(report, indent=1))
                click.echo(f"{name}: {result['status']} in {result['seconds']} s")
    if not report["machine"]["gpu"]:
        raise click.ClickException(f"There is no CUDA device, so {output_path} holds CPU results only.")
    if failures := [name for name, result in report["results"].items() if result["status"] != "passed"]:
        raise click.ClickException(f"These did not pass: {', '.join(failures)}. See {output_path}.")


if __name__ == "__main__":
    main()
