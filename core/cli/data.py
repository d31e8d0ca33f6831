"""`core data`, to which data set plugins add their own commands."""

from pathlib import Path
from typing import Any

import click

import core
from core.cli import options
from core.cli.conventions import pose_convention
from core.cli.tables import print_table

MAX_PRINTED_PROBLEMS = 20


@click.group()
def data() -> None:
    """Validate, download and split data sets."""


@data.command()
@click.argument("path", type=options.PATH)
@click.option("--out", type=options.PATH, default="outputs/cameras.png", show_default=True, help="The camera plot.")
@options.metric
@pose_convention
@click.option(
    "--scenes", type=int, default=4, show_default=True, help="The number of a data set's scenes to inspect."
)
@click.option("--preset", metavar="NAME", default="quick", show_default=True, help="Gives the volume and windows.")
@options.overrides
@options.plugin_files
def check(plugin_files: tuple[Path, ...], **arguments: Any) -> None:
    """Validate the poses, scale and labels of a capture or a data set against its images."""
    result = core.check_data(**arguments, registry=options.open_registry(plugin_files))
    print_table((str(arguments["path"]), ""), result.facts.items())
    for name, scene in result.scenes.items():
        click.echo()
        print_table((name, ""), scene.facts.items())
    click.echo(f"\nCameras: {result.image_file}" if result.image_file else "\nThere is no scene to inspect.")
    if problems := result.problems:
        remainder = [f"And {len(problems) - MAX_PRINTED_PROBLEMS:,} more."] * (len(problems) > MAX_PRINTED_PROBLEMS)
        raise click.ClickException("\n".join(problems[:MAX_PRINTED_PROBLEMS] + remainder))
