"""Display the progress of a long operation on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

ProgressCallback = Callable[[str, int | None, int], None]
"""Receives a stage's name, its total if known, and the number of units completed since the previous call."""

_LOG_INTERVAL_SECONDS = 30
_BAR_INTERVAL_SECONDS = 0.1


@contextmanager
def show_progress(unit: str) -> Iterator[ProgressCallback]:
    """Yield a callback that updates a progress bar on a terminal, and otherwise prints a periodic log line.

    `unit` is the plural name of what is counted, such as "rows".
    """
    if not sys.stderr.isatty():
        yield _ProgressDisplay(None, unit).update_stage
        return

    from rich.console import Console  # Slow to import.
    from rich.progress import BarColumn, Progress, TextColumn

    bars = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        "{task.fields[status]}",
        console=Console(stderr=True),
        redirect_stdout=False,
        transient=True,
    )
    with bars:
        yield _ProgressDisplay(bars, unit).update_stage


@dataclass(slots=True)
class _Stage:
    bar_id: TaskID | None
    start_time: float
    completed_count: int = 0


class _ProgressDisplay:
    """Shows the latest stage, at a limited refresh rate. Without `bars`, it prints log lines."""

    def __init__(self, bars: Progress | None, unit: str) -> None:
        self._bars = bars
        self._unit = unit
        self._interval_seconds = _BAR_INTERVAL_SECONDS if bars else _LOG_INTERVAL_SECONDS
        self._stages: dict[str, _Stage] = {}
        self._last_update_time = time.monotonic()
        self._last_display_time = self._last_update_time

    def update_stage(self, name: str, total: int | None, increment: int) -> None:
        stage = self._stages.get(name) or self._start_stage(name, total)
        stage.completed_count += increment
        now = time.monotonic()
        self._last_update_time = now
        if now - self._last_display_time < self._interval_seconds:
            return
        self._last_display_time = now
        status = _format_status(stage.completed_count, total, now - stage.start_time, self._unit)
        if self._bars and stage.bar_id is not None:
            self._bars.update(stage.bar_id, completed=stage.completed_count, status=status)
        else:
            print(f"{name}: {status}", file=sys.stderr)

    def _start_stage(self, name: str, total: int | None) -> _Stage:
        bar_id = None
        if self._bars:
            for earlier_bar_id in self._bars.task_ids:
                self._bars.update(earlier_bar_id, visible=False)
            bar_id = self._bars.add_task(name, total=total, status="")
        # A stage's first update comes after some of its work, so it is timed from the previous stage's last update.
        self._stages[name] = _Stage(bar_id, self._last_update_time)
        return self._stages[name]


def _format_status(completed_count: int, total: int | None, elapsed_seconds: float, unit: str) -> str:
    rate = completed_count / elapsed_seconds
    if not (total and completed_count):
        return f"{completed_count:,} {unit}, {rate:,.1f}/s"
    remaining_time = timedelta(seconds=round((total - completed_count) / rate))
    return f"{completed_count:,} of {total:,} {unit}, {rate:,.1f}/s, {remaining_time} left"
