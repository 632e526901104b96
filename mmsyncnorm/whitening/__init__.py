"""The statistics of network deconvolution (Ye et al., ICLR 2020), over ranks and replicas."""

import torch
from mmengine.logging import MessageHub

from ..compat.devices import multiplies_coarsely
from ..log import warn_once

HAS_THE_HOOK = 'mmsyncnorm_hook'  # The hook sets this key in the Runner's message hub.


def working_type(x: torch.Tensor) -> torch.dtype:
    """Float32 where that means float32. The flags are global, so we must not toggle them."""
    if x.dtype == torch.float64 or multiplies_coarsely(x.device.type):
        return torch.float64
    return torch.float32


def warn_if_the_runner_lacks_the_hook() -> None:
    hub = MessageHub.get_current_instance()
    if hub.get_info('loop_stage') == 'train' and not hub.get_info(HAS_THE_HOOK):
        warn_once(
            "A whitening layer's running statistics lag behind the weights, which spoils "
            'validation and checkpoints. To have them recalibrated, add to the config: '
            "default_hooks = dict(fuse=dict(type='mmsyncnorm.FuseNormHook'))"
        )
