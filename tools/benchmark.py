"""Time forward plus backward beside the peers, in one run, after checking that they agree."""

import argparse
import json
import os
import platform
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from benchmarks import (
    chart,
    compiled,
    host_time,
    layers,
    models,
    report,
    reserved,
    scaling,
    stock_models,
    sync,
    traffic,
    training,
    whitening,
)
from benchmarks.measure import Case, Row, Settings
from tqdm import tqdm

from mmsyncnorm.ops.backends import backend_for

SUITES: dict[str, Callable[[Settings], Iterator[Case]]] = {
    'batch': layers.batch,
    'other': layers.other,
    'instance': layers.instance,
    'group': layers.group,
    'inplace': layers.inplace,
    'compiled': compiled.compiled,
    'stack': models.stacks,
    'whitening': whitening.layers,
    'scaling': scaling.scaling,
    'traffic': traffic.traffic,
    'host': layers.host,
    'step': host_time.steps,
    'sync': sync.sync,
    'exchange': sync.alone,
    'stock': stock_models.stock_models,
    'full-size': stock_models.full_size,
    'layer-norm': stock_models.layer_norm,
    'reserved': reserved.reserved,
    # These come last, since their profiler slows whatever runs after it on a GPU.
    'training-short': partial(training.steps, is_short=True),
    'training': training.steps,
}
# They stand for a GPU's host, where torch's layers wake no CPU threads.
ON_ONE_THREAD = {'step', 'exchange'}
# They need mmseg and mmdet, or timm.
BY_NAME_ONLY = {'stock', 'full-size', 'layer-norm', 'reserved', 'training-short', 'training'}
# Only at the last thread count: it plays no part in them, or they take minutes.
RUN_ONCE = {'stack', 'compiled', 'whitening', 'scaling', 'traffic', 'step', 'sync', 'exchange'}
RUN_ONCE |= BY_NAME_ONLY


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    by_default = [name for name in SUITES if name not in BY_NAME_ONLY]
    parser.add_argument('--suites', nargs='+', choices=SUITES, default=by_default)
    parser.add_argument(
        '--device', choices=['cpu', 'cuda'], default='cuda' if torch.cuda.is_available() else 'cpu'
    )
    parser.add_argument('--threads', nargs='+', type=int, help='default: 1 and 2; 1 with a GPU')
    parser.add_argument('--seconds', type=float, default=0.2, help='for each contender and case')
    parser.add_argument(
        '--compile-every',
        type=int,
        default=1,
        metavar='N',
        help='add torch.compile, which is slow to start, to every Nth case; 0 for none',
    )
    parser.add_argument('--quick', action='store_true', help='tiny cases, to see that it runs')
    parser.add_argument('--json', type=Path, metavar='FILE', help='write the results here')
    parser.add_argument('--chart', type=Path, metavar='FILE', help='draw them as a PNG or an SVG')
    parser.add_argument(
        '--read',
        type=Path,
        metavar='FILE',
        help='report the results in a JSON file; measure nothing',
    )
    arguments = parser.parse_args()
    for path in filter(None, (arguments.json, arguments.chart)):
        if not path.parent.is_dir():
            parser.error(f'There is no folder {path.parent} for {path.name}. Create it first.')
    if arguments.chart and arguments.chart.suffix.lower() not in ('.png', '.svg'):
        parser.error('--chart needs a name that ends in .png or .svg.')
    if arguments.read and not arguments.read.is_file():
        parser.error(f'There is no file {arguments.read}. Give one that --json wrote.')
    if arguments.device == 'cuda' and not torch.cuda.is_available():
        parser.error('torch finds no CUDA device. Use --device cpu.')
    arguments.threads = arguments.threads or ([1] if arguments.device == 'cuda' else [1, 2])
    if min(arguments.threads) < 1:
        parser.error('--threads must be at least 1.')
    return arguments


def measure(arguments: argparse.Namespace) -> list[Row]:
    device = torch.device(arguments.device)
    settings = Settings(device, arguments.seconds, arguments.compile_every, arguments.quick)
    chosen, cases = [name for name in SUITES if name in arguments.suites], []
    for threads in arguments.threads:
        torch.set_num_threads(threads)
        is_last = threads == arguments.threads[-1]
        for suite in (name for name in chosen if is_last or name not in RUN_ONCE):
            count = 1 if suite in ON_ONE_THREAD else threads
            cases += [(count, suite, case) for case in SUITES[suite](settings)]
    rows = []
    with ExitStack() as stack, tqdm(cases, unit='case') as progress:
        os.environ.setdefault('NCCL_SOCKET_IFNAME', 'lo')
        if settings.on_gpu:  # Graphs need a side stream, and SyncBatchNorm needs a group.
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
            dist.init_process_group('nccl', store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        for threads, suite, case in progress:
            progress.set_description(suite)
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            rows += case()
    return rows


def hardware(device: str) -> str:
    if device == 'cuda':
        return torch.cuda.get_device_name()
    models = re.findall(r'model name\s*: (.*)', Path('/proc/cpuinfo').read_text())
    return f'{os.cpu_count()} cores of {models[0] if models else platform.machine()}'


def main() -> None:
    arguments = parse_arguments()
    if arguments.read:
        results = json.loads(arguments.read.read_bytes())
        rows = [Row(**row) for row in results['rows']]
    else:
        with redirect_stdout(sys.stderr):  # Keeps the layers' logs out of the tables.
            rows = measure(arguments)
        results = {
            'command': shlex.join(['python', 'tools/benchmark.py', *sys.argv[1:]]),
            'hardware': hardware(arguments.device),
            'torch': str(torch.__version__),
            'backend': backend_for(torch.empty(0, device=arguments.device).device).name,
            'rows': [asdict(row) for row in rows],
        }
    if arguments.json:
        arguments.json.write_text(json.dumps(results) + '\n')
    setting = '{hardware}, torch {torch}, {backend}'.format(**results)
    print(f'{setting}.\n\n{report.whole(rows)}')
    if arguments.chart:
        chart.draw(rows, setting, arguments.chart)
    failed = dict.fromkeys(row.case for row in rows if row.failed)
    if failed:
        sys.exit(f'A contender failed, or disagrees with the stock model: {", ".join(failed)}.')


if __name__ == '__main__':
    main()
