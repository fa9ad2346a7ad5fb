"""Progress on standard error: redrawn in a terminal, plain lines anywhere else."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import click

from testyard.core.model.run import Progress, ShardProgress
from testyard.core.model.units import format_duration
from testyard.core.report.text import one_line

_PLAIN_INTERVAL = 15
_MAX_FAILURES = 100  # a thousand are better read in the report
_ROWS = 12


def say(text: str, nl: bool = True, err: bool = False) -> None:
    """A reader that has left, as `head` does, must not end a run or change its status."""
    try:
        click.echo(text, nl=nl, err=err)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), (sys.stderr if err else sys.stdout).fileno())


@contextlib.contextmanager
def progress_display(plain: bool = False) -> Iterator[Callable[[Progress], None]]:
    if plain or not sys.stderr.isatty():
        yield _Plain().show
        return
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    console = Console(stderr=True)
    if console.is_dumb_terminal:
        yield _Plain().show
        return
    news, drawn = _News(), 0.0

    def show(progress: Progress) -> None:
        nonlocal drawn
        for line in news.of(progress):
            console.print(Text(line, style="yellow"), soft_wrap=True)
        if time.monotonic() - drawn < 0.2 or not progress.shards:
            return
        drawn = time.monotonic()
        table = Table.grid(padding=(0, 2), expand=True)
        for ratio in (None, None, None, 1):
            table.add_column(no_wrap=True, ratio=ratio, overflow="ellipsis")
        unfinished = (shard for shard in progress.shards if shard.state != "done")
        for shard in sorted(unfinished, key=lambda shard: shard.state != "running")[:_ROWS]:
            bar = ProgressBar(shard.total or 1, shard.done, width=20)
            activity = Text(_activity(shard), style="dim")
            table.add_row(Text(shard.name), bar, f"{shard.done}/{shard.total or '?'}", activity)
        live.update(Group(table, Text(_overall(progress), style="bold")), refresh=True)

    with Live(console=console, transient=True, auto_refresh=False) as live:
        yield show


class _News:
    def __init__(self) -> None:
        self._told = 0

    def of(self, progress: Progress) -> list[str]:
        failures = progress.failures[: _MAX_FAILURES - self._told]
        self._told += len(failures)
        return [*(one_line(item, 300) for item in failures), *map(one_line, progress.news)]


class _Plain:
    def __init__(self) -> None:
        self._news = _News()
        self._told = time.monotonic()
        self._states: dict[str, str] = {}

    def show(self, progress: Progress) -> None:
        lines = self._news.of(progress)
        for shard in progress.shards:
            state = _state(shard)
            if state and self._states.get(shard.name) != state:
                self._states[shard.name] = state
                lines.append(f"{shard.name}: {state}")
        if progress.shards and time.monotonic() - self._told > _PLAIN_INTERVAL:
            self._told = time.monotonic()
            lines.append(_overall(progress))
        for line in lines:
            say(line, err=True)


def _state(shard: ShardProgress) -> str:
    if shard.state == "done":
        return f"ended, {_counts([shard])}" if shard.done else ""
    return "running" if shard.state == "running" else _activity(shard)


def _activity(shard: ShardProgress) -> str:
    prefix = "waiting " if shard.state == "waiting" and shard.activity else ""
    return prefix + one_line(shard.activity)


def _counts(shards: Sequence[ShardProgress]) -> str:
    done, total = sum(shard.done for shard in shards), sum(shard.total for shard in shards)
    failed = sum(shard.failed for shard in shards)
    if not total:
        return "no test has started yet"
    return f"{done:,} of {total:,} done" + f", {failed:,} failed" * bool(failed)


def _overall(progress: Progress) -> str:
    left = progress.seconds_left
    return _counts(progress.shards) + (f", about {format_duration(left)} left" if left else "")
