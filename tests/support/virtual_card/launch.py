"""Builds the virtual card for this Python's torch, and then becomes the given command."""

import os
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from support import builds

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
KERNEL_SOURCES = ROOT / 'mmsyncnorm/ops/csrc'
TORCH = Path(find_spec('torch').origin).parent
NVIDIA_HEADERS = sorted(TORCH.parent.glob('nvidia/*/include'))


def compile_libraries(folder):
    import torch  # Only here, since it takes seconds.

    flags = ['-std=c++20', f'-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}']
    flags += [f'-isystem{headers}' for headers in (TORCH / 'include', *NVIDIA_HEADERS)]
    flags += [f'-I{KERNEL_SOURCES}']
    nvrtc, nvml = HERE / 'cuda/nvrtc.cpp', HERE / 'cuda/nvml.cpp'
    cuda = sorted(set(HERE.glob('cuda/*.cpp')) - {nvrtc, nvml})
    builds.shared_library(folder / 'libcuda.so.1', *flags, *cuda, '-Wl,-soname,libcuda.so.1')
    # mmsyncnorm looks for NVRTC where NVIDIA's wheels put it, on Python's path.
    major = torch.version.cuda.split('.')[0]
    builds.shared_library(folder / f'nvidia/virtual/lib/libnvrtc.so.{major}', *flags, nvrtc)
    builds.shared_library(folder / 'libnvidia-ml.so.1', *flags, nvml)
    linked = f'-L{TORCH / "lib"}', '-ltorch_cpu', '-ltorch_cuda', '-lc10', '-lc10_cuda'
    builds.shared_library(folder / 'aten.so', *flags, HERE / 'aten/kernels.cpp', *linked)


def libraries():
    if not any((headers / 'crt/host_defines.h').exists() for headers in NVIDIA_HEADERS):
        sys.exit(
            "The virtual card needs a CUDA build of torch from PyPI, and NVIDIA's headers for it. "
            f'Install one of the files in requirements/ for {sys.executable}.'
        )
    sources = [*HERE.glob('*/*.cpp'), *HERE.glob('*/*.h')]
    sources += [*KERNEL_SOURCES.glob('*.h'), *KERNEL_SOURCES.glob('cuda/*.h')]
    folder = builds.folder_for('virtual-card', sorted(sources), version('torch'))
    if not (folder / 'aten.so').exists():
        print(f'Building the virtual card, once, in {folder}.', file=sys.stderr)
        compile_libraries(folder)
    return folder


def prepend(variable, *paths):
    os.environ[variable] = ':'.join(filter(None, [*map(str, paths), os.environ.get(variable)]))


def main(command):
    folder = libraries()
    os.environ.update(
        VIRTUAL_CARD_LIBRARIES=str(folder),
        MMSYNCNORM_CACHE_DIR=str(folder / 'kernels'),  # They are of no use to a real card.
        NCCL_SOCKET_IFNAME='lo',
        PYTHON=sys.executable,
    )
    prepend('LD_PRELOAD', folder / 'libcuda.so.1')
    prepend('LD_LIBRARY_PATH', folder)
    prepend('PYTHONPATH', folder, HERE / 'startup')
    prepend('PATH', Path(sys.executable).parent)
    os.execvp(command[0], command)


if __name__ == '__main__':
    main(sys.argv[1:])
