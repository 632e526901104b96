"""Prints each row of the preview as it comes, above a progress bar if there is a terminal."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TimeElapsedColumn

from .trial import Cost, Result

MIB = 2**20
COLUMNS = {
    'seconds': ('time, ms', 1e-3),
    'held': ('held, MiB', MIB),
    'peak': ('peak, MiB', MIB),
    'total': ('total, MiB', MIB),
}
AGREES = {True: 'yes', False: 'NO', None: 'undecided'}


def _cells(result: Result, stock: Cost | None) -> Iterator[str]:
    assert result.cost is not None
    for field, (_, unit) in COLUMNS.items():
        value, before = getattr(result.cost, field), getattr(stock, field, 0)
        has_change = before and result.cost is not stock
        change = f'{round(100 * value / before) - 100:+}%' if has_change else ''
        is_blank = result.contender.graphs and field in ('held', 'peak')  # A replay allocates none.
        yield ' ' * 15 if is_blank else f'{value / unit:9.1f}{change:>6}'
        if field == 'seconds':
            yield ' ' * 8 if result.cost.spread is None else f'{result.cost.spread:8.0%}'


def row_of(result: Result, stock: Cost | None, width: int) -> str:
    figures = ''.join(_cells(result, stock)) if result.cost else f'  {result.failure}'
    verdict = AGREES[result.agrees] if result.agreements else ''
    return f'{result.contender.name:{width}}{figures}  {verdict}'.rstrip()


@contextmanager
def printing_rows(names: Sequence[str], then: str) -> Iterator[Callable[[Result], None]]:
    """Gives the function that takes each result, stock's first. ``then`` names the work after."""
    width, results, stages = max(map(len, names)), [], [*names, then]
    time, *memory = (f'{title:>15}' for title, _ in COLUMNS.values())
    print(' ' * width, time, '  spread', *memory, '  agrees', sep='', flush=True)
    console = Console(stderr=True)
    bar = Progress(
        *(SpinnerColumn(), BarColumn(), TimeElapsedColumn(), '{task.description}'),
        console=console,
        refresh_per_second=2,  # Drawing takes time from the steps that are being timed.
        transient=True,
        redirect_stdout=False,  # It would send the rows to stderr.
        disable=not console.is_terminal,
    )
    task = bar.add_task(stages[0], total=len(stages))

    def print_row(result: Result) -> None:
        results.append(result)
        bar.live.stop()
        print(row_of(result, results[0].cost, width), flush=True)
        bar.update(task, advance=1, description=stages[len(results)])
        bar.start()

    with bar:
        yield print_row
