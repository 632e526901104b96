"""Print versions and each device's back end, and check the kernels against the reference there."""

import argparse
import itertools
import platform
import sys
from importlib import import_module

import torch
from torch import Tensor

from .core.checks import make_options
from .ops import Passes, Saved, State
from .ops.backends import REFERENCE, backend_for
from .version import __version__

TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 6e-3}
SHAPE = (3, 16, 40, 44)  # Large enough that a GPU splits each channel over blocks.
# Activation, per sample, backward from the output, residual.
CASES = [
    ('elu', False, False, False),
    ('none', True, False, False),
    ('leaky_relu', False, True, False),
    ('relu', False, False, True),
]


def run_passes(passes: Passes, x: Tensor, dy: Tensor, case: tuple) -> list[Tensor]:
    activation, per_sample, from_output, has_residual = case
    options = make_options(activation, None, 1e-5, 0.1, True, per_sample=per_sample)
    ramp = torch.linspace(0.5, 1.5, x.size(1), device=x.device)
    state = State(ramp, ramp - 1, torch.zeros_like(ramp), torch.ones_like(ramp))
    y, table = passes.normalize(options, x, None, state, dy if has_residual else None, from_output)
    saved = Saved(y if from_output else x, table, y if has_residual else None, from_output)
    # The gradient vanishes at the kink, where rounding decides the side.
    gradients = passes.gradients(options, saved, dy * y.abs(), (torch.float32, torch.float32))
    return [tensor for tensor in (y, *gradients, *state[2:]) if tensor is not None]


def worst_error(device: torch.device, dtype: torch.dtype, layout: torch.memory_format) -> float:
    values = torch.randn(2, *SHAPE, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    x, dy = (tensor.contiguous(memory_format=layout) for tensor in (values[0] + 3, values[1]))
    errors = []
    for case in CASES:
        actual = run_passes(backend_for(device).bind(x, case[1]), x, dy, case)
        expected = run_passes(REFERENCE.bind(x, case[1]), x, dy, case)
        for ours, truth in zip(actual, expected):
            errors.append((ours.double() - truth.double()).norm() / truth.double().norm())
    return float(torch.stack(errors).max())


def check_device(device: torch.device) -> bool:
    backend = backend_for(device)
    card = f' ({torch.cuda.get_device_name(device)})' if device.type == 'cuda' else ''
    print(f'{device}{card}: {backend.name}')
    if backend is REFERENCE:
        print('  no kernels to check')
        return True
    passed = True
    layouts = {'channels-first': torch.contiguous_format, 'channels-last': torch.channels_last}
    for (dtype, tolerance), layout in itertools.product(TOLERANCES.items(), layouts):
        error = worst_error(device, dtype, layouts[layout])
        verdict = 'ok' if error <= tolerance else f'MISMATCH (the limit is {tolerance})'
        print(f'  {dtype!s:15} {layout:15} error {error:.1e}  {verdict}')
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
