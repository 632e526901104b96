"""Turns measured rows into Markdown tables."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from .measure import Row

MEASURES = {'device_us': 'device time', 'wall_us': 'wall time', 'bytes': 'memory'}
UNITS = {'device_us': ('ms', 1e3), 'wall_us': ('ms', 1e3), 'bytes': ('MiB', 2**20)}


def markdown(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    rule = ['---'] * len(header)
    return '\n'.join(f'| {" | ".join(map(str, line))} |' for line in (header, rule, *lines))


def ratios(rows: list[Row]) -> dict[tuple[str, int, str, str], list[tuple[float, Row]]]:
    """Each peer's figure over ours, by table, thread count, measure and peer."""
    found = defaultdict(list)
    for row in rows:
        for measure in MEASURES:
            figures = list(getattr(row, measure).items())
            for peer, figure in figures[1:]:
                found[row.table, row.threads, measure, peer].append((figure / figures[0][1], row))
    return dict(sorted(found.items(), key=lambda item: item[0][0]))


def summary(rows: list[Row]) -> str:
    def lines() -> Iterator[tuple]:
        for (table, threads, measure, peer), pairs in ratios(rows).items():
            values = [value for value, _ in pairs]
            spread = f'{min(values):.2f} to {max(values):.2f}' if len(values) > 1 else ''
            mean = f'{statistics.geometric_mean(values):.2f}'
            yield table, threads, MEASURES[measure], peer, mean, spread, len(values)

    header = 'benchmark', 'threads', 'measure', 'peer', 'peer / ours', 'range', 'cases'
    return markdown(header, lines())


def details(rows: list[Row]) -> str:
    sections = []
    for table in dict.fromkeys(row.table for row in rows):
        own = [row for row in rows if row.table == table]
        columns = dict.fromkeys(
            (m, name) for m in MEASURES for row in own for name in getattr(row, m)
        )
        header = [
            f'{name}, {"device " * (measure == "device_us")}{UNITS[measure][0]}'
            for measure, name in columns
        ]
        lines = [
            [row.case, row.variant, row.threads]
            + [
                f'{getattr(row, m)[name] / UNITS[m][1]:.4g}' if name in getattr(row, m) else ''
                for m, name in columns
            ]
            for row in own
        ]
        sections.append(f'## {table}\n\n{markdown(["case", "variant", "threads", *header], lines)}')
    return '\n\n'.join(sections)
