"""What the user sees: tables on standard output; messages and progress on standard error."""

import datetime
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import rich.box
import rich.progress
import rich.table
from rich.console import Console

from tropbench.progress import Progress
from tropbench.report.results import Result
from tropbench.report.tables import Table

_SECONDS_BETWEEN_LINES = 10
_WIDTH_WITHOUT_TERMINAL = 240


@dataclass(frozen=True)
class Terminal:
    prefix: str = ""
    shared: bool = False
    """Other processes write here too, so a bar cannot redraw itself."""

    def say(self, message: str) -> None:
        print(self.prefix + message, file=sys.stderr, flush=True)

    @contextmanager
    def progress(self) -> Iterator[Progress]:
        if self.shared or not sys.stderr.isatty():
            yield _Lines(self)
            return
        label = rich.progress.TextColumn("{task.description}", markup=False)
        columns = (label, *rich.progress.Progress.get_default_columns()[1:])
        with rich.progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            yield _Bar(bar)


class _Stages:
    """Progress comes in stages. Another label, or a count that falls, begins the next."""

    def __init__(self) -> None:
        self.label, self.done = "", 0

    def __call__(self, label: str, done: int, total: int) -> None:
        if label != self.label or done < self.done:
            self.begin(label, done)
        self.label, self.done = label, done
        self.advance(done, total)

    def begin(self, label: str, done: int) -> None:
        raise NotImplementedError

    def advance(self, done: int, total: int) -> None:
        raise NotImplementedError


class _Bar(_Stages):
    def __init__(self, bar: rich.progress.Progress) -> None:
        super().__init__()
        self.bar, self.task = bar, bar.add_task("", visible=False)

    def begin(self, label: str, done: int) -> None:
        self.bar.reset(self.task, description=label, completed=done, visible=True)

    def advance(self, done: int, total: int) -> None:
        self.bar.update(self.task, completed=done, total=total)


class _Lines(_Stages):
    def __init__(self, terminal: Terminal) -> None:
        super().__init__()
        self.terminal, self.printed = terminal, time.monotonic()

    def begin(self, label: str, done: int) -> None:
        self.began, self.first = time.monotonic(), done

    def advance(self, done: int, total: int) -> None:
        now = time.monotonic()
        if done > self.first and now - self.printed >= _SECONDS_BETWEEN_LINES:
            left = datetime.timedelta(seconds=round((now - self.began) * (total - done) / (done - self.first)))
            self.terminal.say(f"{self.label}: {done / total:.0%}, {left} left")
            self.printed = now


def show(result: Result, folder: Path) -> None:
    show_tables(result.tables)
    print(*filter(None, (result.summary, f"Results: {folder}")), sep="\n", flush=True)


def show_tables(tables: Sequence[Table]) -> None:
    width = None if sys.stdout.isatty() else _WIDTH_WITHOUT_TERMINAL
    console = Console(width=width, markup=False, emoji=False, highlight=False)
    for table in tables:
        columns = (rich.table.Column(title, overflow="fold") for title in table.header)
        grid = rich.table.Table(*columns, box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for row in table.rows:
            grid.add_row(*row)
        console.print(table.title, style="bold")
        console.print(grid)
        if table.note:
            console.print(table.note, end="\n\n")
