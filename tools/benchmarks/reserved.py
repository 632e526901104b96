"""What torch reserves on a GPU for a training step under AMP. It times nothing."""

from collections.abc import Iterator
from functools import partial

import torch

from mmsyncnorm.preview import contenders
from mmsyncnorm.preview.report import MIB
from mmsyncnorm.preview.trial import Result, measure
from mmsyncnorm.preview.workloads import by, workload_of

from .measure import Case, Row, Settings
from .stock_models import CONFIGS, LOCAL, config_of
from .training import do_without_compiled_mmcv

SHAPES = {'HRNet-18': (2, 3, 640, 640), 'PIDNet-S': (2, 3, 512, 512)}


def case(name: str, settings: Settings) -> list[Row]:
    do_without_compiled_mmcv()
    shape = (2, 3, 64, 64) if settings.quick else SHAPES[name]
    device = torch.empty(0, device=settings.device).device
    workload = workload_of(config_of(*CONFIGS[name]), device, torch.float16, shape).workload
    results = [Result(each) for each in (LOCAL, contenders.ours(), contenders.ours(graphs=True))]
    with torch.cuda.stream(torch.cuda.default_stream()):
        measure(workload, results, timed_steps=0)
    cells = {
        f'{result.contender.name}, MiB': f'{result.cost.total / MIB:.0f}' if result.cost else ''
        for result in results
    }
    failed = any(result.is_broken for result in results)
    return [Row('reserved memory', name, by(shape), cells=cells, failed=failed)]


def reserved(settings: Settings) -> Iterator[Case]:
    for name in SHAPES if settings.on_gpu else ():
        yield partial(case, name, settings)
