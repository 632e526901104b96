"""Runs the CUDA source and the real launcher on the CPU, through a stand-in for the driver."""

import ctypes
import os
from functools import cache, partial
from pathlib import Path

import torch

from mmsyncnorm.ops import _C, nvrtc
from mmsyncnorm.ops.backends import Backend
from mmsyncnorm.ops.native import NativePasses
from support import builds

HERE = Path(__file__).parent
FLAGS = ['-std=c++17', '-fno-gnu-unique', '-Wl,-Bsymbolic', '-fno-strict-aliasing']
FLAGS += os.environ.get('EMULATION_FLAGS', '').split()
STREAM = 0x5EA


@cache
def _folder():
    sources = [*nvrtc.source_files(), HERE / 'driver.cpp', HERE / 'cuda_on_cpu.h']
    return builds.folder_for('emulation', sources, FLAGS)


def _library(name, *arguments):
    return builds.shared_library(_folder() / name, *FLAGS, f'-I{nvrtc.SOURCE_DIR}', *arguments)


@cache
def build_driver():
    return _library('driver.so', HERE / 'driver.cpp', '-ldl')


@cache
def driver():
    library = ctypes.CDLL(str(build_driver()))
    library.emulation_last_stream.restype = ctypes.c_void_p
    return library


@cache
def image(dtype, width, layout, activation):
    """Build a packing's library when it is first needed."""
    macros = nvrtc.Variant(dtype, width, layout, 'activation_of_image').macros()
    source = ['-include', HERE / 'cuda_on_cpu.h', '-x', 'c++', nvrtc.ENTRY]
    linked = ['-x', 'none', build_driver(), f'-Wl,-rpath,{_folder()}']
    library = _library(f'kernels_{dtype}_{width}_{layout}.so', *macros, *source, *linked)
    return f'{activation}{library}'.encode()


def dirty_scratch(size):
    return torch.full([size], 1e30, dtype=torch.float64, device='cpu')


def open_gpu(ordinal=0, compile=image):
    return _C.open_gpu(str(build_driver()), ordinal, compile, dirty_scratch)


def backend(ordinal=0, compile=image, passes=NativePasses):
    gpu = open_gpu(ordinal, compile)
    return Backend('emulation', partial(passes, target=gpu, threads_or_stream=lambda: STREAM))
