"""Prints tables to the terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from core.evaluation.runs import Report

# The width if the output is not a terminal, at which no row wraps.
PIPED_WIDTH = 200


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], *, numeric: bool = False) -> None:
    """Print `rows` under `headings` without interpreting markup. `numeric` right-aligns all but column 0."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    for index, heading in enumerate(headings):
        table.add_column(Text(heading), justify="right" if numeric and index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=None if Console().is_terminal else PIPED_WIDTH).print(table)


def print_report(report: Report) -> None:
    """Print the metrics and baselines of `report`, and the paths of its files."""
    rows = report.evaluation.rows
    columns = list(dict.fromkeys(name for metrics in rows.values() for name in metrics))
    sizes = ", ".join(f"{height}x{width}" for height, width in report.evaluation.image_sizes)
    click.echo(f"{report.split}, {report.windows} windows" + (f" at {sizes} (height x width)" if sizes else ""))
    cells = [
        [row, *(f"{metrics[name]:.3f}" if name in metrics else "" for name in columns)]
        for row, metrics in rows.items()
    ]
    print_table(["", *columns], cells, numeric=True)
    for cause, count in report.skipped.items():
        click.echo(f"Left out: {count:,} {cause}")
    click.echo(f"Run:     {report.run}\nFigures: {report.metrics_file}")
    if report.image_file:
        click.echo(f"Picture: {report.image_file}")
