"""Lets a CUDA build of torch see GPUs on a machine that has none. docs/gpu.md says what it shows.

    tools/on_virtual_cards.sh COMMAND...

``VIRTUAL_CARDS`` sets their number (2), and ``VIRTUAL_CARD_MIB`` the memory of each (16384).

launch.py       builds the libraries, and starts a command with them
startup/        calls attach.py in each Python process, once it has imported torch
cuda/           the runtime, the driver, NVRTC, NVML and NCCL. Our kernels run in ../emulation
aten/           runs torch's CPU kernels in place of its CUDA kernels
operators.py    those of torch's operators that have no CPU kernel

A call of the runtime that cuda/ lacks fails with "driver version is insufficient".
"""

import os

IS_RUNNING = 'VIRTUAL_CARD_LIBRARIES' in os.environ
