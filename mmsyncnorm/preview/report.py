"""Puts a trial into words."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from .agreement import Agreement
from .trial import Trial

MIB = 2**20
VERDICTS = {
    True: 'The two models agree.',
    False: 'The two models DISAGREE. Do not train this model with the hook, and please report it.',
    None: 'Agreement is undecided: rounding alone moves the stock model too far. Try more images.',
}


def _some(paths: Sequence[str], most: int = 3) -> str:
    """Paths that differ only in their numbers are named once."""
    alike = defaultdict(list)
    for path in paths:
        alike[re.sub(r'\d+', '*', path)].append(path)
    names = [own[0] if len(own) == 1 else pattern for pattern, own in alike.items()]
    others = sum(map(len, list(alike.values())[most:]))
    return ', '.join(names[:most]) + (f' and {others} more' if others else '')


def _costs(trial: Trial) -> Iterator[str]:
    yield f'{"":32}{"stock":>10}{"ours":>10}{"change":>9}'
    for title, field, unit in (
        ('time of a step, ms', 'seconds', 1e-3),
        ('held for backward, MiB', 'held', MIB),
        ('peak of a step, MiB', 'peak', MIB),
        ('peak of the first steps, MiB', 'first_peak', MIB),
    ):
        stock, ours = getattr(trial.stock, field), getattr(trial.ours, field)
        if stock:
            yield f'{title:32}{stock / unit:10.1f}{ours / unit:10.1f}{ours / stock - 1:+9.0%}'
    yield 'Memory is that beyond the weights and their gradients.'


def _norms(trial: Trial) -> Iterator[str]:
    yield f'Norms: {len(trial.outcomes)} found, {trial.converted} converted, {trial.fused} fused.'
    patterns = Counter(what for what, _ in trial.outcomes.values() if what)
    for what, count in patterns.most_common():
        yield f'{count:5} fused with {what}'
    left = defaultdict(list)
    for path, (_, why) in trial.outcomes.items():
        if why:
            left[why].append(path)
    for why, paths in sorted(left.items(), key=lambda item: -len(item[1])):
        yield f'{len(paths):5} left: {why}'
        yield f'{"":8}{_some(paths)}'


def _agreement(each: Agreement) -> str:
    title = f'{str(each.dtype).removeprefix("torch.")} {each.kind}'
    line = f'  {title:30}differ by {each.error:.1e}, rounding allows {each.limit:.1e}'
    if each.beyond_limit:
        return f'{line}; beyond their own limits: {_some(each.beyond_limit)}'
    return line if each.is_conclusive else f'{line}: too noisy to tell'


def describe(trial: Trial) -> str:
    verdict = VERDICTS[trial.agrees], *map(_agreement, trial.agreements)
    return '\n\n'.join('\n'.join(lines) for lines in (_costs(trial), _norms(trial), verdict))
