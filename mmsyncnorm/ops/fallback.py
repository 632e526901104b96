"""What happens where kernels cannot run."""

import torch

from ..log import warn_once
from ..settings import backend_choice


def report_fallback(device: torch.device, reason: str) -> None:
    """Say why the reference runs, or raise if the user has asked for the kernels."""
    if backend_choice() == 'kernels':
        raise RuntimeError(
            f'MMSYNCNORM_BACKEND=kernels, but {device} cannot run them. {reason} Unset the '
            'variable to fall back to the slow plain-torch reference.'
        )
    warn_once(f'{device} runs the slow plain-torch reference. {reason}')
