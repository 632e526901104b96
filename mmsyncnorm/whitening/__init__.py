"""The statistics of network deconvolution (Ye et al., ICLR 2020), over ranks and replicas."""

import torch

from ..compat import constant_when_compiling


@constant_when_compiling
def _multiplies_coarsely(device_type: str) -> bool:
    """Whether the user lets float32 matrix products round their inputs to TF32 or bfloat16."""
    if torch.__version__ < '2.9':
        return torch.get_float32_matmul_precision() != 'highest' or (
            device_type == 'cuda' and torch.backends.cuda.matmul.allow_tf32
        )
    backend = torch.backends.cuda if device_type == 'cuda' else torch.backends.mkldnn
    return backend.matmul.fp32_precision not in ('none', 'ieee')


def working_type(x: torch.Tensor) -> torch.dtype:
    """Float32 where that means float32. The flags are global, so we must not toggle them."""
    if x.dtype == torch.float64 or _multiplies_coarsely(x.device.type):
        return torch.float64
    return torch.float32
