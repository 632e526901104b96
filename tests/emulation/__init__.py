"""Runs the CUDA source and the real launcher on the CPU, through a stand-in for the driver."""

import ctypes
import hashlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import torch

from mmsyncnorm.ops import _C, nvrtc
from mmsyncnorm.ops.backends import Backend
from mmsyncnorm.ops.native import NativePasses

HERE = Path(__file__).parent
FLAGS = ['-std=c++17', '-fPIC', '-shared', '-fno-gnu-unique', '-Wl,-Bsymbolic', '-O1']
FLAGS += ['-fno-strict-aliasing', f'-I{nvrtc.SOURCE_DIR}']
FLAGS += os.environ.get('EMULATION_FLAGS', '').split()
STREAM = 0x5EA


@cache
def build():
    """Compile the driver and every variant, unless these sources were compiled before."""
    sources = [*nvrtc.source_files(), HERE / 'driver.cpp', HERE / 'cuda_on_cpu.h']
    digest = hashlib.sha256(b''.join(map(Path.read_bytes, sources)) + repr(FLAGS).encode())
    folder = HERE.parents[1] / 'build' / 'emulation' / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)

    def compile_library(name, *arguments):
        library, draft = folder / name, folder / f'{name}.{os.getpid()}'
        if not library.exists():
            subprocess.run(['g++', *FLAGS, *arguments, '-o', draft], check=True)
            draft.replace(library)
        return library

    def compile_variant(variant):
        header = ['-include', HERE / 'cuda_on_cpu.h']
        link = ['-x', 'none', driver, f'-Wl,-rpath,{folder}']
        name = 'kernels_{}_{}_{}.so'.format(*variant)
        return compile_library(name, *variant.macros(), *header, '-x', 'c++', nvrtc.ENTRY, *link)

    driver = compile_library('driver.so', HERE / 'driver.cpp', '-ldl')
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return driver, dict(zip(nvrtc.VARIANTS, pool.map(compile_variant, nvrtc.VARIANTS)))


@cache
def driver():
    library = ctypes.CDLL(str(build()[0]))
    library.emulation_last_stream.restype = ctypes.c_void_p
    return library


def image(*variant):
    return bytes(build()[1][variant])


def dirty_scratch(size):
    return torch.full([size], 1e30, dtype=torch.float64, device='cpu')


def open_gpu(ordinal=0, compile=image, single_kernel=True):
    return _C.open_gpu(str(build()[0]), ordinal, single_kernel, compile, dirty_scratch)


def backend(*arguments, **options):
    gpu = open_gpu(*arguments, **options)
    return Backend('emulation', partial(NativePasses, target=gpu, threads_or_stream=lambda: STREAM))
