"""The `core encode` command."""

from pathlib import Path
from typing import Any

import click

import core
from core.cli import options
from core.cli.conventions import pose_convention

# A longer list of views is summarized.
MAX_LISTED_VIEWS = 16


@click.command()
@click.argument("run", type=options.PATH)
@click.argument("capture", type=options.PATH)
@click.option("--out", type=options.PATH, required=True, metavar="STATE.safetensors", help="The output file.")
@click.option("--views", metavar="LIST", help="Frame numbers (from 0, in file order) or file names, with commas.")
@click.option(
    "--max-pixels", type=int, default=512 * 512, show_default=True, help="Larger images are reduced to this area."
)
@click.option("--refine", is_flag=True, help="Optimize Gaussians against the images.")
@click.option("--refine-steps", type=click.IntRange(0, 10**7), help="Refine for this many steps.")
@click.option("--refine-seconds", type=click.FloatRange(0, 10**6, min_open=True), help="Refine for this long.")
@options.metric
@pose_convention
@options.device
@options.plugin_files
def encode(
    views: str | None,
    refine: bool,
    refine_steps: int | None,
    refine_seconds: float | None,
    plugin_files: tuple[Path, ...],
    **arguments: Any,
) -> None:
    """Encode a capture into a self-contained state. RUN is a run directory, or `pretrained`."""
    if views is not None:
        arguments["views"] = [int(view) if view.isdecimal() else view for view in options.split_list(views)]
    if refine or refine_steps is not None or refine_seconds is not None:
        arguments["refine"] = core.RefinementConfig(steps=refine_steps, seconds=refine_seconds)
    encoding = core.encode(**arguments, registry=options.open_registry(plugin_files))
    frames, cameras = encoding.frames, encoding.state.require_context_cameras()
    names = ", ".join(f"{frame.number} ({frame.name})" for frame in frames)
    click.echo(f"Views: {names if len(frames) <= MAX_LISTED_VIEWS else f'{len(frames):,} frames'}")
    if encoding.excluded:
        click.echo(f"Left out: {len(encoding.excluded):,} frames")
    click.echo(f"Size:  {encoding.state.describe_size()}, from images of {cameras.width}x{cameras.height}")
    click.echo(f"State: {arguments['out']}")
