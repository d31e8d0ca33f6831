"""`core plugins`."""

from pathlib import Path

import click

from core.cli import options
from core.cli.tables import print_table


@click.command()
@options.plugin_files
def plugins(plugin_files: tuple[Path, ...]) -> None:
    """List the plugins, and any that failed to load."""
    registry = options.open_registry(plugin_files)
    rows = [
        (entry.plugin.kind, entry.plugin.name, entry.source.origin, entry.summary) for entry in registry.entries
    ]
    print_table(("kind", "name", "from", "summary"), sorted(rows))
    for error in registry.list_errors():
        click.echo(f"Warning: {error}", err=True)
