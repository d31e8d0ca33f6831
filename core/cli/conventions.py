"""The `--pose-convention` option, for every command that reads camera poses."""

import click

# The names of `core.captures.conventions.CONVENTIONS`. Importing that module would load torch for `core --help`.
CONVENTION_NAMES = [
    f"{axes}-{direction}" for direction in ("c2w", "w2c") for axes in ("opencv", "opengl", "pytorch3d")
]

pose_convention = click.option(
    "--pose-convention",
    type=click.Choice(CONVENTION_NAMES, case_sensitive=False),
    help="The camera axes and direction (camera-to-world or the inverse) of the stored poses. "
    "The default is what the file format specifies.",
)
