"""Times a CPU training step alone and beside busy processes: `python -m benchmarks.contention [SPIN_COUNT]...`."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import click

import core.cli

LIBGOMP_DEFAULT_SPIN_COUNT = 300_000
THREAD_VARIABLES = ("OMP_WAIT_POLICY", "OMP_NUM_THREADS", "NUMBA_NUM_THREADS")


def time_step_ms(spin_count: int, busy_process_count: int, seconds: float) -> float:
    """Return the wall time of a `quick` step of `evidence_residual`, in a new process with `spin_count`."""
    environment = {name: value for name, value in os.environ.items() if name not in THREAD_VARIABLES}
    arguments = ["evidence_residual", "quick", "--set", "device=cpu", "--seconds", str(seconds)]
    with ExitStack() as stack:
        for _ in range(busy_process_count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        output = subprocess.check_output(
            [sys.executable, "-m", "benchmarks.training_step", *arguments],
            env=environment | {"GOMP_SPINCOUNT": str(spin_count)},
        )
    return json.loads(output)["with_data"]["wall_ms"]


@click.command()
@click.argument("spin_counts", nargs=-1, type=int)
@click.option("--busy-processes", default=2, show_default=True)
@click.option("--seconds", default=8.0, show_default=True, help="The duration of each timing.")
def main(spin_counts: tuple[int, ...], busy_processes: int, seconds: float) -> None:
    """Compare values of GOMP_SPINCOUNT. The default is libgomp's own and the one that `core` sets."""
    rows = []
    for spin_count in spin_counts or (LIBGOMP_DEFAULT_SPIN_COUNT, core._OPENMP_SPIN_COUNT):
        quiet_ms, busy_ms = (time_step_ms(spin_count, count, seconds) for count in (0, busy_processes))
        rows.append((str(spin_count), f"{quiet_ms:.0f}", f"{busy_ms:.0f}", f"{busy_ms / quiet_ms:.1f}x"))
    core.cli.print_table(("spin count", "quiet ms", "busy ms", "ratio"), rows, numeric=True)


if __name__ == "__main__":
    main()
