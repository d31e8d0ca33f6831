"""Progress bars on standard error."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

# If standard error is not a terminal, a line is printed at this interval instead of a bar.
LOG_INTERVAL_SECONDS = 30


class Bar:
    """The progress of one task."""

    def __init__(self, progress: Progress, description: str, total: int, done: int) -> None:
        self._progress = progress
        self._task = progress.add_task(description, total=total, completed=done, note="")
        self._last_log_time = time.monotonic()

    def advance(self, amount: int = 1) -> None:
        """Add `amount` to the completed work."""
        self._progress.advance(self._task, amount)
        if self._progress.disable and time.monotonic() - self._last_log_time > LOG_INTERVAL_SECONDS:
            self._last_log_time, task = time.monotonic(), self._progress.tasks[0]
            remaining = timedelta(seconds=task.time_remaining or 0)
            self._progress.console.out(
                f"{task.description}: {task.completed}/{task.total}, {remaining} left", task.fields["note"]
            )

    def note(self, text: str) -> None:
        """Show `text` next to the bar."""
        self._progress.update(self._task, note=text)


@contextmanager
def progress_bar(description: str, total: int, done: int = 0) -> Iterator[Bar]:
    """Show a bar for `total` units of work, `done` of them already complete, until the block ends."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_interactive, refresh_per_second=2
    ) as progress:
        yield Bar(progress, description, total, done)
