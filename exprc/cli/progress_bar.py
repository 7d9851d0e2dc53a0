"""Shows a scan's progress on stderr: as a bar on a terminal, and otherwise as a few lines."""

import contextlib
import sys
from collections.abc import Iterator

from rich import progress
from rich.console import Console

from exprc.precompile.progress import LoggedProgress, Progress


class _Bar(LoggedProgress):
    def __init__(self, display: progress.Progress) -> None:
        self._display = display
        self._task = display.add_task("Scanning", total=None, detail="")

    def scanned(self, place: str, files: int) -> None:
        self._display.update(self._task, detail=f"{place} ({files} files to compile)" if files else place)

    def compiled(self, done: int, total: int) -> None:
        detail = f"{done} of {total} files"
        self._display.update(self._task, description="Compiling", completed=done, total=total, detail=detail)


@contextlib.contextmanager
def showing_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield LoggedProgress()
        return
    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(bar_width=20),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[detail]}", markup=False),  # A place is named by the user.
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as display:
        yield _Bar(display)
