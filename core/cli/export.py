"""The `core render`, `core export` and `core view` commands."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

import core
from core.cli import conventions, options


def _parse_size(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, int] | None:
    """Convert WIDTHxHEIGHT to (height, width)."""
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+)[xX](\d+)", text)):
        raise click.BadParameter(f"expected WIDTHxHEIGHT in pixels, such as 1280x720, got {text!r}.")
    return int(match[2]), int(match[1])


def _read_pose_convention(state_path: Path) -> str | None:
    """Return the --pose-convention that the state was encoded with, if any."""
    from core.io import read_header

    convention: str | None = read_header(state_path, "state").get("notes", {}).get("pose_convention")
    return convention


@click.command()
@click.argument("state_path", metavar="STATE", type=options.PATH)
@click.option(
    "--cameras", type=options.PATH, help="A capture, a transforms.json without images, or a nerfstudio camera path."
)
@click.option("--out", type=options.PATH, required=True, metavar="DIR", help="The output directory.")
@click.option(
    "--only", metavar="LIST", default="", help="With --cameras: measurements to write, such as rgb,depth."
)
@click.option(
    "--size", metavar="WxH", callback=_parse_size, help="The size of a video panel. Default: the input's."
)
@click.option("--seconds", type=float, help="The video's duration. Default: 2 to 30, by the length of the path.")
@click.option("--panels", metavar="LIST", help="The video's panels, such as rgb,depth,support. Default: rgb.")
@conventions.pose_convention
@options.plugin_files
def render(
    state_path: Path,
    cameras: Path | None,
    out: Path,
    only: str,
    size: tuple[int, int] | None,
    seconds: float | None,
    panels: str | None,
    pose_convention: str | None,
    plugin_files: tuple[Path, ...],
) -> None:
    """Render a state at given cameras or, without --cameras, as a fly-through video. It needs no run."""
    if cameras and (size, seconds, panels) != (None, None, None):
        raise click.UsageError("--size, --seconds and --panels apply to the video, so they exclude --cameras.")
    if not cameras and (only or pose_convention):
        raise click.UsageError(f"{'--only' if only else '--pose-convention'} needs --cameras.")
    registry = options.open_registry(plugin_files)
    if cameras:
        # A mistyped path is reported before a large state is loaded.
        cameras.stat()
    state = core.load_state(state_path, registry=registry)
    if cameras:
        from core.registry import open_cameras

        frames = open_cameras(
            cameras,
            pose_convention=pose_convention,
            state_convention=_read_pose_convention(state_path),
            state_cameras=state.context_cameras,
            registry=registry,
        )
        core.render_to_folder(state, frames, out, options.split_list(only))
        click.echo(f"Rendered {len(frames)} views to {out}")
    else:
        path = out / "flythrough.mp4"
        core.write_flythrough(state, path, size=size, seconds=seconds, panels=options.split_list(panels or "rgb"))
        click.echo(f"Video: {path}")


@click.command()
@click.argument("state_path", metavar="STATE", type=options.PATH)
@click.option(
    "--out", type=options.PATH, required=True, metavar="FILE", help="A .ply or .glb mesh, or .ply or .spz splats."
)
@click.option("--splats", is_flag=True, help="Write 3D Gaussian splats in place of a mesh.")
@click.option("--points", is_flag=True, help="Write the mesh's vertices alone, as .ply.")
@click.option("--min-confidence", type=click.FloatRange(0, 1), default=0.0, help="Omit what has less confidence.")
@click.option(
    "--min-support",
    type=click.IntRange(0, 2),
    default=0,
    help="Keep only what is observed (1) or triangulated (2).",
)
@click.option("--whole", is_flag=True, help="Keep a dense state's surface outside the context views.")
@click.option("--upright", is_flag=True, help="Center a .glb mesh, and rotate the cameras' up direction to +y.")
@options.plugin_files
def export(
    state_path: Path,
    out: Path,
    splats: bool,
    points: bool,
    whole: bool,
    upright: bool,
    plugin_files: tuple[Path, ...],
    **limits: Any,
) -> None:
    """Write a state as a mesh, points or Gaussian splats, in the world frame and units of its input."""
    from core.export import export_glb, export_ply, export_splats

    suffix = out.suffix.lower()
    splats = splats or suffix == ".spz"
    if suffix not in (".ply", ".glb", ".spz"):
        raise click.UsageError(f"--out must end in .ply, .glb or .spz, got {out}.")
    if points and (splats or suffix != ".ply"):
        raise click.UsageError("--points needs a .ply file, and excludes --splats.")
    if upright and suffix != ".glb":
        raise click.UsageError("--upright needs a .glb file.")
    state = core.load_state(state_path, registry=options.open_registry(plugin_files))
    if splats:
        result = export_splats(state, out, **limits)
        click.echo(f"Wrote {result.splat_count:,} splats to {out}")
        if result.origin.any():
            click.echo(f"Positions are float32, so they are relative to the world point {result.origin.tolist()}.")
        return
    if suffix == ".glb":
        surface = export_glb(state, out, upright=upright, whole=whole, **limits)
    else:
        surface = export_ply(state, out, points=points, whole=whole, **limits)
    click.echo(f"Wrote {len(surface.vertices):,} vertices to {out}")


@click.command()
@click.argument("state_path", metavar="STATE", type=options.PATH)
@click.option("--data", type=options.PATH, metavar="CAPTURE", help="The capture whose images the frusta show.")
@click.option(
    "--port", type=click.IntRange(1, 65535), default=8080, show_default=True, help="Or the next free one."
)
@options.plugin_files
def view(state_path: Path, data: Path | None, port: int, plugin_files: tuple[Path, ...]) -> None:
    """Show a state and its cameras in the browser. The server listens on 127.0.0.1 only."""
    from core.export.viewer import Viewer

    registry = options.open_registry(plugin_files)
    convention = _read_pose_convention(state_path)
    frames = core.open_capture(data, pose_convention=convention, registry=registry).frames if data else ()
    viewer = Viewer(core.load_state(state_path, registry=registry), port, frames)
    click.echo(f"Open {viewer.url} and press Ctrl-C to stop.")
    with suppress(KeyboardInterrupt):
        viewer.serve_forever()
