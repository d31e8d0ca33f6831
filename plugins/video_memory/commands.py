"""`core ablate`."""

from pathlib import Path
from typing import Any

import click

import core
from core.cli import options, print_table
from core.plugin import hookimpl


@click.command()
@click.argument("output_directory", metavar="DIR", type=options.PATH)
@click.option("--preset", metavar="NAME", help="The base run's: quick (the default) or main.")
@click.option("--config", "file", type=options.PATH, help="A YAML file of changes to the base run's config.")
@click.option("--data", type=options.PATH, help="A video data set. The default is procedural rooms.")
@click.option("--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Any config key of the base run.")
@click.option(
    "--steps", type=click.IntRange(1), help="Steps of each row. The default is a tenth of the base run's."
)
@click.option("--seeds", type=click.IntRange(1), default=3, show_default=True, help="Runs of each row.")
@click.option("--windows", type=click.IntRange(1), default=128, show_default=True, help="Scored in each split.")
def ablate(
    preset: str | None, file: Path | None, data: Path | None, overrides: tuple[str, ...], **arguments: Any
) -> None:
    """Measure which retrieval losses help a video model. Run it again to continue."""
    from plugins.video_memory.ablation import running, table

    values: dict[str, Any] = {"preset": preset} if preset else {}
    values |= {"data": {"path": str(data), "name": None}} if data else {}
    result = running.ablate(
        core.load_config(file, plugin="video_memory", overrides=overrides, **values), **arguments
    )
    print_table(table.HEADINGS, result.format_rows(), numeric=True)
    click.echo("\n".join([*result.format_notes(), f"Table: {arguments['output_directory'] / 'table.md'}"]))


@hookimpl
def scene_state_commands() -> list[click.Command]:
    """Register the command."""
    return [ablate]
