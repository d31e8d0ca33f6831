"""The `core reconstruct` command."""

from pathlib import Path
from statistics import fmean
from typing import Any

import click

import core
from core.cli import options
from core.reconstruction.defaults import DEFAULT_MAX_PIXELS


@click.command()
@click.argument("source", metavar="INPUT", type=options.PATH)
@click.option("--out", type=options.PATH, required=True, metavar="DIR", help="The output directory.")
@click.option(
    "--max-pixels", default=DEFAULT_MAX_PIXELS, show_default=True, help="The working size, as an area in pixels."
)
@click.option("--refine-steps", type=click.IntRange(0, 10**7), help="Refine for this many steps.")
@click.option("--refine-seconds", type=click.FloatRange(0, 10**6, min_open=True), help="Refine for this long.")
@click.option("--held-out", type=int, help="The number of frames to score, not encode. The default is up to 4.")
@click.option("--video-frames", type=int, help="The most frames to take from a video. The default is 60 to 300.")
@click.option("--flythrough-seconds", type=float, help="The duration of flythrough.mp4. The default is up to 10.")
@options.pose_convention
@options.device
@options.plugin_files
def reconstruct(
    refine_steps: int | None, refine_seconds: float | None, plugin_files: tuple[Path, ...], **arguments: Any
) -> None:
    """Turn photographs, a video or a capture into splats, a mesh, a video and a report.

    INPUT is a directory of photographs, a video file, or a capture with poses. Repeat the command to resume it.
    """
    registry = options.open_registry(plugin_files)
    refine = core.RefinementConfig(steps=refine_steps, seconds=refine_seconds)
    result = core.reconstruct(**arguments, refine=refine, registry=registry, on_status=click.echo)
    click.echo()
    for name, path in result.files.items():
        click.echo(f"{f'{name.capitalize()}:':<12}{path}")
    if scores := list(result.held_out_psnr.values()):
        height, width = result.working_size
        click.echo(f"Held-out PSNR: {fmean(scores):.2f} dB at {width}x{height} (held-out frames: {len(scores)})")
    else:
        click.echo("Held-out PSNR: not measured, because no frame was held out. See --held-out.")
