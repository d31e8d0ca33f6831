"""Runs the benchmarks, prints a table and writes JSON."""

import json
from pathlib import Path

import click

from benchmarks.cases import CASES
from core.cli.tables import print_table
from core.io.atomic import write_atomically


@click.command()
@click.argument("run", type=click.Path(exists=True, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--out", "output_path", type=click.Path(path_type=Path), default="outputs/bench.json")
def main(run: Path, names: tuple[str, ...], output_path: Path) -> None:
    """Time the named groups, or all. RUN is a trained run, since speed depends on a state's occupancy."""
    results = [result for name in names or CASES for result in CASES[name](run)]
    rows = [
        (
            name,
            f"{seconds:.3f}",
            "" if peak is None else f"{peak:.0f}",
            *((peer, f"{peer_seconds:.3f}", f"{peer_seconds / seconds:.1f}x") if peer_seconds else ("",) * 3),
        )
        for name, seconds, peer, peer_seconds, peak in results
    ]
    print_table(("workload", "seconds", "peak MB", "peer", "peer seconds", "ratio"), rows, numeric=True)
    write_atomically(output_path, json.dumps([result._asdict() for result in results], indent=1).encode())


if __name__ == "__main__":
    main()
