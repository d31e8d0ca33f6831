"""`core audit`."""

from pathlib import Path
from typing import Any

import click

import core
from core.cli import options
from core.cli.tables import print_table


@click.command()
@click.argument("path", metavar="RUN_OR_STATE", type=options.PATH)
@options.evaluation_data
@options.pose_convention
@click.option("--windows", type=int, default=8, show_default=True, help="How many windows or frames to audit.")
@click.option(
    "--out", type=options.PATH, metavar="DIR", help="The default is under RUN/audits, or beside the state."
)
@options.device
@options.plugin_files
def audit(plugin_files: tuple[Path, ...], **arguments: Any) -> None:
    """Report what a state, or a run's states, observed and made up. For a state, --data is its capture."""
    result = core.audit(**arguments, registry=options.open_registry(plugin_files))
    for line in result.coverage.format_summary():
        click.echo(line)
    click.echo(
        f"Rendered at {', '.join(f'{width}x{height}' for height, width in result.image_sizes)} (width x height).\n"
    )
    rows = [(name, finding.verdict, finding.summary) for name, finding in result.findings.items()]
    print_table(("diagnostic", "verdict", "result"), rows)
    click.echo(f"Metrics: {result.findings_file}\nReport:  {result.report_file}")
    if result.broken:
        advice = "".join(f"\n{name}: {text}" for name, text in result.broken.items())
        raise click.ClickException(f"Broken invariants: {', '.join(result.broken)}.{advice}")
