"""Whole training steps of stock models, with loss and optimiser, at their configs' batches."""

import sys
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module, machinery
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mmsyncnorm
from mmsyncnorm.preview import contenders
from mmsyncnorm.preview.any_model import workload_of_model
from mmsyncnorm.preview.contenders import Contender
from mmsyncnorm.preview.models import quietly
from mmsyncnorm.preview.report import AGREES, MIB
from mmsyncnorm.preview.shapes import Shape
from mmsyncnorm.preview.steps import Step, Workload
from mmsyncnorm.preview.trial import Result, run_trial
from mmsyncnorm.preview.workloads import by, workload_of

from . import report
from .measure import Case, Row, Settings
from .resnet import resnet
from .stock_models import CONFIGS, LOCAL, config_of
from .unet import UNet3d

CONFIGURED = (
    *('PSPNet-R50', 'DeepLabV3+-R50', 'HRNet-18', 'PIDNet-S'),
    *('RTMDet-S', 'YOLOX-S', 'RetinaNet-R50'),
)
# Each with its batch on a GPU, and on a CPU.
PLAIN: dict[str, tuple[Callable[[], nn.Module], Shape, Shape]] = {
    'ResNet-50': (partial(resnet, 50), (128, 3, 224, 224), (8, 3, 128, 128)),
    '3D U-Net': (UNet3d, (2, 4, 128, 128, 128), (2, 4, 32, 32, 32)),
}
SHORT_FORM = 'PSPNet-R50', 'HRNet-18', 'PIDNet-S', 'YOLOX-S', 'ResNet-50'
PROFILED_STEPS = 3


def do_without_compiled_mmcv() -> None:
    """With mmcv-lite, mmseg and mmdet fail at importing operators that these models never call."""
    if 'mmcv._ext' in sys.modules or find_spec('mmcv._ext'):
        return

    class Absent(types.ModuleType):
        def __getattr__(self, name: str) -> None:
            if name.startswith('__'):
                raise AttributeError(name)

    sys.modules['mmcv._ext'] = Absent('mmcv._ext')
    sys.modules['mmcv._ext'].__spec__ = machinery.ModuleSpec('mmcv._ext', None)
    if find_spec('mmdet'):  # RetinaNet's loss is the exception, so it runs as it does on a CPU.
        focal: Any = import_module('mmdet.models.losses.focal_loss')

        def plain(scores: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            targets = F.one_hot(labels, scores.size(1) + 1)[:, :-1]
            return focal.py_sigmoid_focal_loss(scores, targets, *args, **kwargs)

        focal.sigmoid_focal_loss = plain


def cross_entropy(scores: Tensor) -> Tensor:
    return F.cross_entropy(scores, torch.zeros_like(scores[:, 0], dtype=torch.long))


def workload_named(name: str, dtype: torch.dtype, settings: Settings) -> tuple[Workload, Shape]:
    device = torch.empty(0, device=settings.device).device
    if name in PLAIN:
        make, full_size, shrunken = PLAIN[name]
        shape = full_size if settings.on_gpu else shrunken
        if settings.quick:
            make, shape = partial(resnet, 18), (4, 3, 64, 64)
        inputs = torch.randn(shape, device=device)
        return workload_of_model(make(), inputs, device, cross_entropy, dtype=dtype), shape
    do_without_compiled_mmcv()
    configured = workload_of(config_of(*CONFIGS[name]), device, dtype)
    if not configured.workload.uses_train_step:
        raise RuntimeError(f'{name} cannot run its own step. {" ".join(configured.notes)}')
    return configured.workload, configured.shape


def local_and_laid_out(graphs: bool, model: nn.Module) -> None:
    contenders.make_local(model)
    contenders.lay_out_weights(model)
    if graphs:
        mmsyncnorm.fuse(model, graphs=True)  # It has no layer of ours, so it only gains graphs.


def contenders_for(workload: Workload, compiles: bool) -> list[Contender]:
    """Ours with every option comes first. Those that need a GPU are left out on a CPU."""
    on_gpu = workload.device.type == 'cuda'
    ours = partial(contenders.ours, sync=True)
    found = [
        ours(graphs=graphs, channels_last=channels_last)
        for graphs in ((True, False) if on_gpu else (False,))
        for channels_last in (True, False)
    ]
    found.append(ours(graphs=on_gpu, channels_last=True, recompute=False))
    name = f'stock, {"graphs and " * on_gpu}channels-last'
    found.append(Contender(name, partial(local_and_laid_out, on_gpu), graphs=on_gpu))
    if on_gpu and contenders.synchronises(workload.model, sync=True):
        found.append(replace(contenders.stock(workload.device, sync=True), name='SyncBatchNorm'))
    if compiles:
        found.append(Contender('torch.compile', contenders.make_local, compile={}))
        found.append(replace(ours(compile={}), name='ours, compiled'))
    return found


def time_covered(spans: Sequence[tuple[float, float]]) -> float:
    """Kernels on two streams overlap, and count once."""
    covered, reached = 0.0, float('-inf')
    for start, end in sorted(spans):
        covered += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return covered


def busy_us(step: Step) -> float:
    """How long the GPU runs kernels and copies in one step."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(PROFILED_STEPS):
            step()
        torch.cuda.synchronize()
    spans = [
        (event.time_range.start, event.time_range.end)
        for event in profiler.events()
        if event.device_type == torch.autograd.DeviceType.CUDA
        and not getattr(event, 'is_user_annotation', False)
    ]
    return time_covered(spans) / PROFILED_STEPS


@contextmanager
def as_in_training(workload: Workload) -> Iterator[None]:
    """The other suites run on a side stream, and do not let cuDNN try out its algorithms."""
    stream = torch.cuda.default_stream() if workload.device.type == 'cuda' else None
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        with torch.cuda.stream(stream), contenders.in_a_group_of_one(workload.device), quietly():
            yield
    finally:
        torch.backends.cudnn.benchmark = before


def cells_of(result: Result, first: Result, on_gpu: bool) -> dict[str, str]:
    cost, memory = result.cost, 'reserved, MiB' if on_gpu else 'total, MiB'
    return {
        'contender': result.contender.name,
        'wall, ms': f'{1e3 * cost.seconds:.1f}' if cost else '',
        'over the first': f'{cost.seconds / first.cost.seconds:.2f}' if cost and first.cost else '',
        **({'device, ms': ''} if on_gpu else {}),
        memory: f'{cost.total / MIB:.0f}' if cost else '',
        'agrees': ' '.join((result.failure or '').split())[:200]
        or (AGREES[result.agrees] if result.agreements else ''),
    }


class Comparison:
    """One model in one precision. It has a row for each contender."""

    def __init__(self, name: str, dtype: torch.dtype, compiles: bool, settings: Settings) -> None:
        self.name, self.compiles, self.settings = name, compiles, settings
        self.make_workload = partial(workload_named, name, dtype, settings)
        self.measured: list[tuple[Contender, Row]] = []

    def run(self) -> list[Row]:
        workload, shape = self.make_workload()
        steps = 1 if self.settings.quick else 20 if self.settings.on_gpu else 3
        with as_in_training(workload):
            trial = run_trial(workload, LOCAL, contenders_for(workload, self.compiles), steps)
        results, rows = [*trial.others, trial.stock], []
        variant = f'{by(shape)} {str(workload.dtype).removeprefix("torch.")}'
        for result in results:
            cells = cells_of(result, results[0], self.settings.on_gpu)
            row = Row('training steps', self.name, variant, cells=cells)
            runs_our_code = result.contender.options is not None or result.contender.graphs
            row.failed = result.is_broken and runs_our_code
            rows.append(row)
            if result.cost:
                self.measured.append((result.contender, row))
        if results[0].cost:  # For the summary and the chart.
            costs = {result.contender.name: result.cost for result in results if result.cost}
            rows[0].wall_us = {name: 1e6 * cost.seconds for name, cost in costs.items()}
            rows[0].bytes = {name: cost.total for name, cost in costs.items()}
        print(f'\n{report.details(rows)}', file=sys.stderr)  # In case a later model ends the run.
        return rows

    def add_device_times(self) -> list[Row]:
        workload, _ = self.make_workload()
        with as_in_training(workload):
            for contender, row in self.measured:
                contenders.free_memory()
                row.cells['device, ms'] = f'{device_us(workload, contender) / 1e3:.1f}'
        return []


def device_us(workload: Workload, contender: Contender) -> float:
    with contenders.entered(contender, workload) as model:
        step = Step(workload, model, contender.compile)
        for _ in range(contender.first_steps + 1):
            step()
        return busy_us(step)


def steps(settings: Settings, is_short: bool = False) -> Iterator[Case]:
    names = ['ResNet-50'] if settings.quick else SHORT_FORM if is_short else [*CONFIGURED, *PLAIN]
    missing = [name for name in names if name in CONFIGS and not find_spec(CONFIGS[name][0])]
    if missing:
        print(f"Leaving out {', '.join(missing)}: pip install '.[models]'", file=sys.stderr)
    half = torch.float16 if settings.on_gpu else torch.bfloat16
    dtypes = [torch.float32] if settings.quick else [half] if is_short else [torch.float32, half]
    cases = [(name, dtype) for name in names if name not in missing for dtype in dtypes]
    every = 0 if is_short else settings.compile_every
    comparisons = [
        Comparison(name, dtype, every > 0 and index % every == 0, settings)
        for index, (name, dtype) in enumerate(cases)
    ]
    yield from (comparison.run for comparison in comparisons)
    if settings.on_gpu:  # Once the profiler has run, it slows every launch (pytorch#144455).
        yield from (comparison.add_device_times for comparison in comparisons)
