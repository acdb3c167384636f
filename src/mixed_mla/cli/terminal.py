"""What the commands' output has in common. Results go to stdout; progress and errors to stderr."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

Item = TypeVar("Item")

WIDTH = 100  # holds the widest table: in fewer columns rich would cut figures short


class UsageError(Exception):
    """The command cannot run as asked. The message names the option."""


def say(*texts: str | Table, style: str | None = None) -> None:
    """Text is printed as it is: a path or a compiler's message is neither wrapped nor read as markup."""
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = max(console.width, WIDTH)
    for text in texts:
        console.print(text, style=style, soft_wrap=isinstance(text, str))


def new_table(labels: Sequence[str], figures: Sequence[str]) -> Table:
    table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in labels:
        table.add_column(header, no_wrap=True)
    for header in figures:
        table.add_column(header, justify="right", no_wrap=True)
    return table


def track(items: Sequence[Item], describe: Callable[[Item], str]) -> Iterator[Item]:
    """A progress bar, where stderr is a terminal. It redraws between items: a thread would upset timings."""
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    if not console.is_terminal:
        yield from items
        return
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(items))
        for done, item in enumerate(items):
            progress.update(task, completed=done, description=describe(item), refresh=True)
            yield item
