"""Progress bars for work that names its tasks as it goes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID


@contextmanager
def task_bars() -> Iterator[Callable[[str, int, int], None]]:
    """Draw a bar for each task on standard error, if that is a terminal. It gives a `cohort.Progress`."""
    console = Console(stderr=True)
    tasks: dict[str, TaskID] = {}
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:

        def report(task: str, done: int, total: int) -> None:
            if task not in tasks:
                tasks[task] = bars.add_task(task)
            bars.update(tasks[task], completed=done, total=total)

        yield report


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Draw a single bar, as `task_bars` does. Call what it gives with how many more are done."""
    done = 0

    def advance(more: int) -> None:
        nonlocal done
        done += more
        report(title, done, total)

    with task_bars() as report:
        advance(0)
        yield advance
