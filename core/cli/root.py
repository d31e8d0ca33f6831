"""The root command group, which converts each `UserError` into a message."""

import logging
import signal
import threading
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from copy import copy
from functools import cache
from typing import Any

import click

from core.cli import audit, encode, export, reconstruct, runs
from core.cli.data import data
from core.cli.plugins import plugins
from core.errors import PluginError, UserError
from core.registry.discovery import DISTRIBUTION_NAME, list_installed_sources

COMMANDS_HOOK = "scene_state_commands"


@cache
def load_all_commands() -> dict[str, click.Command]:
    """Return the built-in and plugin commands. A broken or conflicting plugin command is skipped with a warning."""
    commands, owners = dict(main.commands), dict[str, str]()
    for source in list_installed_sources():
        try:
            for command in (
                source.call_hooks([COMMANDS_HOOK])[COMMANDS_HOOK] if source.name.endswith("commands") else ()
            ):
                if not (isinstance(command, click.Command) and command.name):
                    raise PluginError(f"The plugin {source} returned {command!r}, which is not a click.Command.")
                _add_command(commands, command, str(source), owners)
        except PluginError as error:
            click.echo(f"Warning: {error}", err=True)
    return commands


def _add_command(
    commands: MutableMapping[str, click.Command],
    command: click.Command,
    source: str,
    owners: dict[str, str],
    parent_path: str = "",
) -> None:
    """Add `command` to `commands`. Groups of the same name are merged, which lets a plugin extend `core data`."""
    name, path = str(command.name), f"{parent_path} {command.name}".strip()
    existing = commands.get(name)
    if isinstance(command, click.Group) and isinstance(existing, click.Group):
        merged = commands[name] = copy(existing)
        merged.commands = dict(existing.commands)
        for subcommand in command.commands.values():
            _add_command(merged.commands, subcommand, source, owners, path)
    elif existing:
        matches = (owner for owned_path, owner in owners.items() if f"{path} ".startswith(f"{owned_path} "))
        raise PluginError(
            f"The command '{path}' of {source} is already that of {next(matches, DISTRIBUTION_NAME)}."
        )
    else:
        commands[name], owners[path] = command, source


@contextmanager
def _raise_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise `KeyboardInterrupt`, so that staged outputs and locks are removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


class _RootGroup(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        return list(load_all_commands())

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        builtin = self.commands.get(name)
        return builtin if builtin and not isinstance(builtin, click.Group) else load_all_commands().get(name)

    def invoke(self, context: click.Context) -> Any:
        try:
            with _raise_on_sigterm():
                return super().invoke(context)
        except BrokenPipeError:
            raise
        except UserError as error:
            raise click.ClickException(str(error)) from None
        except OSError as error:
            raise click.ClickException(
                f"{error.filename}: {error.strerror}." if error.filename else str(error)
            ) from None


@click.group(
    "core",
    cls=_RootGroup,
    commands=[
        reconstruct.reconstruct,
        runs.train,
        runs.evaluate,
        runs.score,
        runs.freeze,
        encode.encode,
        export.render,
        export.export,
        export.view,
        audit.audit,
        runs.compare,
        data,
        plugins,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name=DISTRIBUTION_NAME)
def main() -> None:
    """Encode calibrated images into an auditable 3D state, and render new views from it."""
    logging.basicConfig(format="Warning: %(message)s")
