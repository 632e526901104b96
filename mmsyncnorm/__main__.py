"""Print versions and each device's back end, and check the kernels against the reference there."""

import argparse
import itertools
import platform
import sys
from importlib import import_module

import torch

from .ops.backends import REFERENCE, awaits_opt_in, backend_for, kernels_for
from .ops.first_use_check import FirstUseCheck
from .ops.self_check import SHAPES, TOLERANCES, worst_error
from .version import __version__


def check_device(device: torch.device) -> bool:
    backend = backend_for(device)
    card = f' ({torch.cuda.get_device_name(device)})' if device.type == 'cuda' else ''
    print(f'{device}{card}: {backend.name}')
    if awaits_opt_in(device):
        backend = kernels_for(device)
        print(f'  with MMSYNCNORM_BACKEND=kernels: {backend.name}')
    if backend is REFERENCE:
        print('  no kernels to check')
        return True
    bind = backend.bind.bind if isinstance(backend.bind, FirstUseCheck) else backend.bind
    passed = True
    for (dtype, tolerance), last in itertools.product(TOLERANCES.items(), (False, True)):
        errors = [worst_error(bind, device, dtype, last, shape) for shape in SHAPES]
        error, layout = float(torch.tensor(errors).max()), 'last' if last else 'first'
        verdict = 'ok' if error <= tolerance else f'MISMATCH (the limit is {tolerance})'
        print(f'  {dtype!s:15} channels-{layout:6} error {error:.1e}  {verdict}')
        passed &= error <= tolerance
    return passed


def main() -> int:
    print(f'mmsyncnorm {__version__}\nPython {platform.python_version()}')
    for package in ('torch', 'mmengine', 'mmcv'):
        try:
            print(package, import_module(package).__version__)
        except ImportError as error:
            print(f'{package} is not available: {error}')
    gpus = [torch.device('cuda', index) for index in range(torch.cuda.device_count())]
    verdicts = [check_device(device) for device in (torch.device('cpu'), *gpus)]
    if all(verdicts):
        return 0
    print('Wrong results. Set MMSYNCNORM_BACKEND=reference to train without the kernels.')
    return 1


if __name__ == '__main__':
    argparse.ArgumentParser('python -m mmsyncnorm', description=__doc__).parse_args()
    sys.exit(main())
