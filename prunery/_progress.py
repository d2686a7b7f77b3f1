"""Progress as a live bar in a terminal or a notebook, and as plain lines anywhere else."""

import html
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn
from rich.table import Column

SECONDS_BETWEEN_LINES = 15
NOTEBOOK_SECONDS_BETWEEN_UPDATES = 0.5


def printable(text: str) -> str:
    """Names and messages come from uploads and other users, and must not steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else "\ufffd" for char in text)


def stage_text(stage: str) -> str:
    """A job that waits, and not for a worker, waits for its uploads to be read."""
    return "Reading the model and the data" if stage == "waiting" else stage.capitalize()


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes}:{seconds:02}"


class Display:
    """Shows nothing."""

    def show(self, stage: str, fraction: float | None = None, detail: str = "") -> None:
        """Replace what is shown."""

    def log(self, line: str) -> None:
        """Add a line that stays."""

    def show_event(self, kind: str, data: Any) -> None:
        if kind == "log":
            self.log(data["text"])
        elif kind == "job" and data["waiting_for"]:
            self.show(data["waiting_for"])
        elif kind == "job" and data["stage"] != "done":
            self.show(stage_text(data["stage"]), data["progress"]["fraction"], _describe(data))


def _describe(job: Any) -> str:
    progress, best = job["progress"], job["best"]
    finished = progress["trials_finished"]
    parts = [f"{finished} trial{'s' if finished > 1 else ''}"] if finished else []
    if best and best["pruned"]["metric"] is not None:
        parts.append(f"best {best['pruned']['metric']:.2f} at {best['speedup']:.2f}x")
    if progress["seconds_left"] is not None:
        parts.append(f"{clock(progress['seconds_left'])} left")
    return ", ".join(parts)


class _Lines(Display):
    def __init__(self, console: Console) -> None:
        self._console = console
        self._stage, self._shown_at = "", 0.0

    def show(self, stage: str, fraction: float | None = None, detail: str = "") -> None:
        if stage != self._stage or (detail and time.monotonic() - self._shown_at > SECONDS_BETWEEN_LINES):
            self._stage, self._shown_at = stage, time.monotonic()
            self.log(f"{stage}: {detail}" if detail else stage)

    def log(self, line: str) -> None:
        self._console.out(printable(line), highlight=False)


class _Bar(Display):
    def __init__(self, bar: Progress) -> None:
        self._bar = bar
        self._task = bar.add_task("Starting", total=None, detail="")

    def show(self, stage: str, fraction: float | None = None, detail: str = "") -> None:
        self._bar.tasks[0].total = None if fraction is None else 1
        self._bar.update(self._task, description=printable(stage), completed=fraction or 0, detail=detail)

    def log(self, line: str) -> None:
        self._bar.console.out(printable(line), style="dim", highlight=False)


class _Cell(Display):
    """Plain HTML, which needs no widget extension."""

    def __init__(self) -> None:
        from IPython.display import display

        self._handle = display({"text/plain": ""}, raw=True, display_id=True)
        self._shown_at = 0.0
        self._stage = self._line = ""

    def show(self, stage: str, fraction: float | None = None, detail: str = "") -> None:
        if stage == self._stage and time.monotonic() - self._shown_at < NOTEBOOK_SECONDS_BETWEEN_UPDATES:
            return
        self._stage, self._shown_at = stage, time.monotonic()
        text, value = f"{stage} {detail}", "" if fraction is None else f' value="{fraction:.3f}"'
        markup = f"<progress{value}></progress> {html.escape(text)}<br><small>{html.escape(self._line)}</small>"
        self._handle.update({"text/html": markup, "text/plain": text}, raw=True)

    def log(self, line: str) -> None:
        self._line = line

    def clear(self) -> None:
        self._handle.update({"text/plain": ""}, raw=True)


@contextmanager
def open_display(enabled: bool) -> Iterator[Display]:
    """On standard error, so that standard output holds only results."""
    console = Console(stderr=True)
    if not enabled:
        yield Display()
    elif console.is_jupyter:
        cell = _Cell()
        try:
            yield cell
        finally:
            cell.clear()
    elif console.is_interactive:
        columns = (
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
        )
        # Drawing seldom leaves the cores to a latency measurement on the same machine.
        with Progress(*columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False) as bar:
            yield _Bar(bar)
    else:
        yield _Lines(console)
