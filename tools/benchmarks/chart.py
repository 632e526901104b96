"""Draws how many times faster we are than each peer."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

from .measure import Row
from .report import PEERS, speedups


def draw(rows: list[Row], setting: str, path: Path) -> None:
    groups: dict[str, list[float]] = {}
    for peer, ratio, row in speedups(sorted(rows, key=lambda row: row.table)):
        if peer in PEERS:
            groups.setdefault(f'{row.table}, beside {peer}', []).append(ratio)
    figure = Figure(figsize=(9, 1.3 + 0.36 * len(groups)), layout='constrained')
    axes = figure.subplots()
    for place, values in enumerate(groups.values()):
        mean = statistics.geometric_mean(values)
        axes.barh(place, mean, color='#9ecae1')
        axes.plot(values, [place] * len(values), '|', color='#08519c', markersize=6, alpha=0.6)
        axes.text(1.01, place, f'{mean:.1f}x', va='center', transform=axes.get_yaxis_transform())
    axes.axvline(1, color='black', linewidth=0.8)
    axes.set_yticks(range(len(groups)), list(groups))
    axes.invert_yaxis()
    axes.set_xlabel('times faster, forward plus backward (bar: geometric mean; ticks: cases)')
    figure.suptitle(setting, fontsize=9, parse_math=False)
    figure.savefig(path, dpi=110)
