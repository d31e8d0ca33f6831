"""`core data generate`."""

from pathlib import Path

import click

import core
from core.plugin import hookimpl
from plugins.datasets import scenes
from plugins.datasets.scenes.kinds import DEFAULT_FRAME_COUNT, DEFAULT_IMAGE_SIZE, DEFAULT_KIND, KINDS


@click.command("generate", context_settings={"show_default": True})
@click.argument("output_directory", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option("--kind", type=click.Choice(list(KINDS)), default=DEFAULT_KIND, help="The kind of scene.")
@click.option("--frames", "frame_count", default=DEFAULT_FRAME_COUNT, help="The number of images.")
@click.option(
    "--size", "image_size", type=(int, int), default=DEFAULT_IMAGE_SIZE, metavar="HEIGHT WIDTH", help="In pixels."
)
@click.option("--seed", default=0, help="Selects the scene.")
def write_generated_capture(
    output_directory: Path, kind: str, frame_count: int, image_size: tuple[int, int], seed: int
) -> None:
    """Render a procedural scene into DIR as a capture with exact poses and depth."""
    if output_directory.exists() and any(output_directory.iterdir()):
        raise core.UserError(f"{output_directory} is not empty. Choose a new directory for the capture.")
    core.write_capture(output_directory, scenes.generate_capture(kind, seed, frame_count, image_size))
    click.echo(f"Capture: {output_directory} ({kind}, {frame_count} frames, in meters)")


@hookimpl
def scene_state_commands() -> list[click.Command]:
    """Add `generate` to `core data`."""
    return [click.Group("data", [write_generated_capture])]
