"""`core data download hypersim` and `core data boundary`."""

from pathlib import Path
from typing import Any

import click

from core.cli import options
from core.plugin import hookimpl
from plugins.datasets.hypersim.layout import ENCODINGS, PARTITIONS


@click.command("hypersim")
@click.argument("root", metavar="DIR", type=options.PATH)
@click.option(
    "--split",
    "partitions",
    type=click.Choice(PARTITIONS),
    multiple=True,
    default=("train", "val"),
    show_default=True,
    help="An official partition to download.",
)
@click.option("--scene", "scenes", metavar="NAME", multiple=True, help="Download only these scenes.")
@click.option(
    "--encoding",
    type=click.Choice(ENCODINGS),
    default=ENCODINGS[0],
    show_default=True,
    help="The preview encoding.",
)
@click.option("--all-trajectories", is_flag=True, help="Download every trajectory, not only each scene's first.")
@click.option("--tables-only", is_flag=True, help="Download only the official split and intrinsics.")
@click.option("--dry-run", is_flag=True, help="Print the download size, and write nothing.")
@click.option(
    "--keep-free",
    type=click.FloatRange(0),
    default=100,
    show_default=True,
    help="GiB that must stay free on the disk.",
)
@click.option("--workers", type=click.IntRange(1, 32), help="Concurrent scenes. The default is 4.")
@click.option("--attempts", type=click.IntRange(1), help="Attempts per file. The default is 6.")
@click.option(
    "--timeout", type=click.FloatRange(0, min_open=True), help="Read timeout in seconds. The default is 60."
)
@click.option("--scenes-url", metavar="URL", help="A mirror of the directory of zip files.")
@click.option("--tables-url", metavar="URL", help="A mirror of the ml-hypersim repository.")
def download_command(root: Path, tables_only: bool, keep_free: float, **arguments: Any) -> None:
    """Download Hypersim's previews, depth, normals and cameras. Run it again to resume."""
    from plugins.datasets.hypersim.download import GIB, download_hypersim, get_free_bytes
    from plugins.datasets.hypersim.remote import Source

    source_settings = {
        name: arguments.pop(name) for name in ("workers", "attempts", "timeout", "scenes_url", "tables_url")
    }
    source = Source(**{name: value for name, value in source_settings.items() if value is not None})
    arguments |= {"partitions": (), "scenes": ()} if tables_only else {}
    plans = download_hypersim(root, keep_free_gib=keep_free, source=source, **arguments)
    size, file_count = sum(plan.size for plan in plans), sum(len(plan.members) for plan in plans)
    click.echo(
        f"{'To download' if arguments['dry_run'] else 'Downloaded'}: {file_count:,} files of {len(plans)} scenes, "
        f"{size / GIB:.2f} GiB ({size:,} bytes)\n"
        f"Already on disk: {sum(plan.on_disk for plan in plans):,} files\n"
        f"Listed but not in the archives: {sum(plan.unpublished for plan in plans):,} files"
    )
    if arguments["dry_run"]:
        remaining_gib = (get_free_bytes(root) - size) / GIB
        click.echo(
            f"Free afterwards: {remaining_gib:.1f} GiB"
            + f", less than --keep-free {keep_free:g}" * (remaining_gib < keep_free)
        )


@click.command("boundary")
@click.argument("root", metavar="DIR", type=options.PATH)
@click.option(
    "--diagnostic", type=options.PATH, metavar="LIST.txt", help="The test scenes that have been evaluated."
)
@click.option("--expect", type=int, default=20, show_default=True, help="The required length of the list.")
@click.option("--none-evaluated", is_flag=True, help="No test scene has been evaluated, so all are the holdout.")
def boundary_command(root: Path, diagnostic: Path | None, expect: int, none_evaluated: bool) -> None:
    """Permanently split Hypersim's test scenes into diagnostic scenes and the sealed holdout."""
    from plugins.datasets.hypersim.boundary import BOUNDARY_FILE, declare_boundary, read_scene_list

    if bool(diagnostic) == none_evaluated:
        raise click.UsageError("Exactly one of --diagnostic and --none-evaluated is required.")
    scenes = read_scene_list(diagnostic) if diagnostic else []
    boundary = declare_boundary(root, scenes, expected=expect if diagnostic else 0)
    click.echo(f"{len(boundary.diagnostic)} diagnostic scenes and {len(boundary.holdout)} in the holdout")
    click.echo(f"Boundary: {root / BOUNDARY_FILE}")


@hookimpl
def scene_state_commands() -> list[click.Command]:
    """Register the subcommands of `core data`."""
    return [
        click.Group(
            "data", [click.Group("download", [download_command], help="Download a data set."), boundary_command]
        )
    ]
