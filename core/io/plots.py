"""Plot files."""

from pathlib import Path

from matplotlib.figure import Figure

from core.errors import UserError
from core.io.outputs import write_output_file

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def validate_plot_path(path: str | Path) -> Path:
    """Return `path`, or raise `UserError` if its suffix is not that of a plot format."""
    if Path(path).suffix.lower() not in PLOT_SUFFIXES:
        raise UserError(f"The plot's path must end in one of {', '.join(PLOT_SUFFIXES)}, got {path}.")
    return Path(path)


def save_plot(figure: Figure, path: str | Path) -> None:
    """Write `figure` to the output `path`, in the format of its suffix."""
    with write_output_file(validate_plot_path(path)) as staged_path:
        figure.savefig(staged_path, format=Path(path).suffix[1:].lower())
