"""Puts a preview into words."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from ..conversion.outcomes import summary
from ..ops.backends import backend_for
from .agreement import Agreement
from .choice import LEVEL, Preview
from .contenders import changed_options
from .steps import Workload
from .table import AGREES as AGREES  # The benchmarks' reports use these two.
from .table import MIB as MIB
from .trial import LARGEST_BATCH, Cost, Result, Trial

VERDICTS = {
    True: 'Ours agrees with stock.',
    False: 'Ours DISAGREES with stock, or fails. Do not train with that row, and please report it.',
    None: 'Agreement is undecided: rounding alone moves the stock model too far. Try more samples.',
}


def heading(what: str, workload: Workload, compile: dict | None) -> str:
    settings = str(workload.dtype).removeprefix('torch.') + ', compiled' * (compile is not None)
    return f'{what}, {settings}\n{workload.device}: {backend_for(workload.device).name}'


def config_line(options: dict[str, bool]) -> str:
    settings = ', '.join(["type='mmsyncnorm.FuseNormHook'", *changed_options(options)])
    return f'default_hooks = dict(fuse=dict({settings}))'


def python_line(options: dict[str, bool]) -> str:
    """The calls that ``FuseNormHook.prepare`` makes."""
    changed = {setting.partition('=')[0]: f', {setting}' for setting in changed_options(options)}
    model = f'mmsyncnorm.convert(model{changed.pop("sync", "")})'
    if changed.pop('channels_last', None):
        model = f'mmsyncnorm.to_channels_last({model})'
    return f'mmsyncnorm.fuse({model}{"".join(changed.values())})'


def _some(paths: Sequence[str], most: int = 3) -> str:
    """Paths that differ only in their numbers are named once."""
    alike = defaultdict(list)
    for path in paths:
        alike[re.sub(r'\d+', '*', path)].append(path)
    names = [own[0] if len(own) == 1 else pattern for pattern, own in alike.items()]
    others = sum(map(len, list(alike.values())[most:]))
    return ', '.join(names[:most]) + (f' and {others} more' if others else '')


def _under_the_table(preview: Preview) -> Iterator[str]:
    yield 'Held is what forward keeps for backward, and peak is the most that a step adds.'
    total = 'all that torch reserves' if preview.is_on_gpu else 'the peak'
    yield f"Total is {total}, with the weights and the optimiser's state."
    if preview.is_synchronised:
        lacks = '' if preview.is_on_gpu else ", but not in stock: torch's SyncBN needs a GPU"
        yield f"Times include SyncBN's exchanges, as in a group of one{lacks}."
    largest = [
        f'{size}{" or more" * (size == LARGEST_BATCH)} for {result.contender.name}'
        for result in (preview.trial.stock, *preview.trial.others)
        if (size := result.largest_batch) is not None
    ]
    if largest:
        yield f'The largest batch that fits is {" and ".join(largest)}.'


def _norms(trial: Trial) -> Iterator[str]:
    result = next((result for result in trial.others if result.agreements), trial.others[0])
    found = result.outcomes
    yield f'Norms: {len(found)} found, {result.converted} converted, {result.fused} fused.'
    if result.agreements:  # Otherwise its step did not end, and the reasons would mislead.
        yield from summary(found)
    if result.contender.compile is not None:
        yield 'That, and the comparison below, is uncompiled. The compiler does its own fusing.'


def _agreement(each: Agreement) -> str:
    title = f'{str(each.dtype).removeprefix("torch.")} {each.kind}'
    line = f'  {title:30}differ by {each.error:.1e}, rounding allows {each.limit:.1e}'
    if each.beyond_limit:
        return f'{line}; beyond their own limits: {_some(each.beyond_limit)}'
    return line if each.is_conclusive else f'{line}: too noisy to tell'


def _verdict(trial: Trial) -> Iterator[str]:
    """With the figures of the worst contender."""
    worst = max(trial.applicable, key=lambda each: (each.agrees is False, not each.agrees))
    none_ran = trial.agrees is None and not any(result.agreements for result in trial.others)
    yield 'Nothing was compared, since no row of ours ran.' if none_ran else VERDICTS[trial.agrees]
    if trial.is_compared_without_loss:
        yield 'The loss is left out of this, since rounding alone moves its gradients too far.'
    if worst.agreements:
        yield f'The row "{worst.contender.name}":'
        yield from map(_agreement, worst.agreements)


def _beside(result: Result, stock: Cost | None) -> str:
    assert result.cost is not None
    if stock is None:
        return 'which fits where stock does not'
    time, memory = result.cost.seconds / stock.seconds, result.cost.total / stock.total
    return f"at {time:.0%} of stock's time and {memory:.0%} of its total memory"


def _advice(preview: Preview, line: Callable[[dict[str, bool]], str]) -> Iterator[str]:
    fastest, smallest, stock = preview.fastest, preview.smallest, preview.trial.stock.cost
    if not (fastest and fastest.cost and smallest and smallest.cost):
        yield 'There is no line to paste: no row both fits and is known to agree with stock.'
        return
    options = fastest.contender.options or {}
    saves = stock is None or smallest.cost.total * LEVEL < stock.total
    if not (fastest.converted or options.get('graphs') or saves):
        yield 'The model has no norm that we convert, and gains nothing, so keep the stock model.'
        return
    if stock and stock.seconds * LEVEL < fastest.cost.seconds:
        memory = 'but ours saves memory' if saves else 'and about as small'
        yield f'Stock is faster than every row of ours, {memory}.'
    choices = {'Our fastest and smallest': fastest}
    if smallest is not fastest:
        choices = {'Our fastest': fastest, 'Our smallest': smallest}
    for title, result in choices.items():
        yield f'{title}, {_beside(result, stock)}:'
        yield f'    {line(result.contender.options or {})}'


def describe(preview: Preview, line: Callable[[dict[str, bool]], str]) -> str:
    """What follows the table's rows. ``line`` writes out the hook with its options."""
    trial = preview.trial
    parts = _under_the_table(preview), _norms(trial), _verdict(trial), _advice(preview, line)
    return '\n\n'.join('\n'.join(lines) for lines in parts)
