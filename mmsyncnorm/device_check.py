"""Prints versions and each device's back end, and holds its kernels against the reference."""

import platform
from importlib import import_module

import torch

from .ops.backends import REFERENCE, backend_for
from .ops.nvrtc import SAMPLE_VARIANTS
from .ops.self_check import TOLERANCES, worst_error
from .version import __version__


def check_device(device: torch.device) -> bool:
    card = f' ({torch.cuda.get_device_name(device)})' if device.type == 'cuda' else ''
    backend = backend_for(device)
    print(f'{device}{card}: {backend.name}')
    if backend is REFERENCE:
        print('  no kernels to check')
        return True
    passed = True
    for variant in SAMPLE_VARIANTS:
        tolerance = TOLERANCES[variant.torch_dtype]
        try:
            error = worst_error(backend.bind_unchecked or backend.bind, device, variant)
        except RuntimeError as failure:  # It may have left the device unusable.
            print(f'  {variant}: FAILED: {failure}')
            return False
        verdict = 'ok' if error <= tolerance else f'MISMATCH (the limit is {tolerance})'
        print(f'  {variant!s:70} error {error:.1e}  {verdict}')
        passed &= error <= tolerance
    return passed


def check_devices() -> int:
    """Return the exit status."""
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
    print('The check failed. Set MMSYNCNORM_BACKEND=reference to train without the kernels.')
    return 1
