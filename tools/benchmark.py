"""Time forward plus backward beside the peers, in one run, after checking that they agree."""

import argparse
from contextlib import ExitStack

import torch
import torch.distributed as dist
from benchmarks import layers, models, report, scaling, sync, whitening
from benchmarks.measure import Row, Settings
from tqdm import tqdm

SUITES = {
    'batch': layers.batch,
    'instance': layers.instance,
    'inplace': layers.inplace,
    'stack': models.stacks,
    'whitening': whitening.layers,
    'resnet': models.resnets,
    'scaling': scaling.scaling,
    'host': layers.host,
    'sync': sync.sync,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--suites', nargs='+', choices=SUITES, default=list(SUITES))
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
    arguments = parser.parse_args()
    if arguments.device == 'cuda' and not torch.cuda.is_available():
        parser.error('torch finds no CUDA device. Use --device cpu.')
    arguments.threads = arguments.threads or ([1] if arguments.device == 'cuda' else [1, 2])
    if min(arguments.threads) < 1:
        parser.error('--threads must be at least 1.')
    return arguments


def measure(arguments: argparse.Namespace) -> list[Row]:
    device = torch.device(arguments.device)
    settings = Settings(device, arguments.seconds, arguments.compile_every, arguments.quick)
    cases = []
    for threads in arguments.threads:
        torch.set_num_threads(threads)
        for suite in arguments.suites:
            cases += [(threads, suite, case) for case in SUITES[suite](settings)]
    rows = []
    with ExitStack() as stack, tqdm(cases, unit='case') as progress:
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


def main() -> None:
    rows = measure(parse_arguments())
    print(f'{report.details(rows)}\n\n## Summary\n\n{report.summary(rows)}')


if __name__ == '__main__':
    main()
