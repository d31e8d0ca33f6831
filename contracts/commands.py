"""`core check` and `core gates`."""

from collections import Counter
from itertools import groupby
from pathlib import Path
from textwrap import indent
from typing import Any

import click

import contracts
from contracts.outcomes import Status
from core.cli import options, print_table
from core.plugin import hookimpl


@click.command("check")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@options.plugin_files
def run_check_command(names: tuple[str, ...], plugin_files: tuple[Path, ...]) -> None:
    """Run the contract checks of the named plugins, or of all of them."""
    outcomes = contracts.check_plugins(names, registry=options.open_registry(plugin_files))
    rows = []
    for plugin, group in groupby(outcomes, lambda outcome: (outcome.kind, outcome.plugin)):
        statuses = [(outcome.check, outcome.status) for outcome in group]
        passed, failed, not_run = (
            [name for name, actual in statuses if actual is status]
            for status in (Status.PASSED, Status.FAILED, Status.NOT_RUN)
        )
        rows.append((*plugin, f"{len(passed)}/{len(statuses)}", ", ".join(failed), ", ".join(not_run)))
    print_table(("kind", "name", "passed", "failed", "not run"), rows)

    click.echo()
    skipped = ((outcome.check, outcome.message) for outcome in outcomes if outcome.status is Status.NOT_RUN)
    for name, reason in dict.fromkeys(skipped):
        click.echo(f"Not run: {name}, because {reason}.")
    for outcome in outcomes:
        if outcome.status in (Status.FAILED, Status.EXPECTED_FAILURE):
            click.echo(
                f"{outcome.status.capitalize()}: {outcome.plugin}, {outcome.check}\n{indent(outcome.message, '  ')}"
            )
    counts = Counter(outcome.status for outcome in outcomes)
    click.echo("Checks: " + "; ".join(f"{status} {counts[status]}" for status in Status if counts[status]) + ".")
    if counts[Status.FAILED]:
        raise SystemExit(1)


@click.command("gates")
@options.run_config
@click.option("--only", metavar="LIST", default="", help="Comma-separated names. The rest keep their outcomes.")
@click.option("--overfit-steps", type=click.IntRange(2), default=1000, show_default=True, help="On one window.")
@click.option("--validation-steps", type=click.IntRange(1), default=400, show_default=True, help="On all scenes.")
@options.plugin_files
def run_gates_command(
    plugin_files: tuple[Path, ...], only: str, overfit_steps: int, validation_steps: int, **flags: Any
) -> None:
    """Run the acceptance gates for the config that these options give `core train`."""
    registry = options.open_registry(plugin_files)
    result = contracts.run_gates(
        options.config_from(registry, **flags),
        only=options.split_list(only),
        overfit_steps=overfit_steps,
        validation_steps=validation_steps,
        registry=registry,
    )
    print_table(("gate", "outcome", "seen"), [(name, *gate.values()) for name, gate in result.gates.items()])
    click.echo(f"Record: {result.file}")
    if result.unmet:
        raise click.ClickException(f"These acceptance gates have not passed: {', '.join(result.unmet)}.")


@hookimpl
def scene_state_commands() -> list[click.Command]:
    """Register the commands."""
    return [run_check_command, run_gates_command]
