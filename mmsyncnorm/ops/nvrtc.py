"""Compiles the CUDA kernels with the NVRTC library that CUDA builds of torch bring."""

import ctypes
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from ..activations import ACTIVATIONS

SOURCE_DIR = Path(__file__).parent / 'csrc'
ENTRY = SOURCE_DIR / 'cuda' / 'kernels.cu'


PLANES, INTERLEAVED, RAGGED = range(3)  # Of csrc/cuda/grid.h.
_LAYOUT_NAMES = 'channels-first', 'channels-last', 'odd channels-first planes'


class Variant(NamedTuple):
    """One compilation of the kernels, in the numbers of csrc/cuda/grid.h."""

    dtype: int
    width: int
    layout: int
    activation: int

    @property
    def torch_dtype(self) -> torch.dtype:
        return (torch.float32, torch.float16, torch.bfloat16)[self.dtype]

    def macros(self) -> list[str]:
        return [f'-DVARIANT_{name.upper()}={value}' for name, value in self._asdict().items()]

    def __str__(self) -> str:
        dtype = str(self.torch_dtype).removeprefix('torch.')
        layout, activation = _LAYOUT_NAMES[self.layout], ACTIVATIONS[self.activation].name
        return f'{dtype}, {layout}, packs of {self.width}, activation {activation}'


# Every type, width and layout that the launcher can ask for. The widest packs have 16 bytes.
PACKINGS = [
    (dtype, width, layout)
    for dtype, widest in enumerate((4, 8, 8))
    for layout, widths in {
        PLANES: (widest, 1),
        INTERLEAVED: (widest, 2, 1),
        RAGGED: (widest,),
    }.items()
    for width in widths
]
# Any packing goes with any activation. These few variants have each of them at least once.
SAMPLE_VARIANTS = [
    Variant(*PACKINGS[i % len(PACKINGS)], i % len(ACTIVATIONS))
    for i in range(max(len(PACKINGS), len(ACTIVATIONS)))
]


def source_files() -> list[Path]:
    """Return ENTRY and all that it includes."""
    kernels = [*ENTRY.parent.glob('*.cu*'), ENTRY.with_name('grid.h'), ENTRY.with_name('peers.h')]
    shared = [
        SOURCE_DIR / name
        for name in ('call.h', 'scalar.h', 'activations.h', 'element.h', 'channel.h')
    ]
    return sorted(kernels + shared)


def _strings(texts: Iterable[str]) -> ctypes.Array:
    encoded = [text.encode() for text in texts]
    return (ctypes.c_char_p * len(encoded))(*encoded)


class Nvrtc:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._call('Version', ctypes.byref(major), ctypes.byref(minor))
        self.version = f'{major.value}.{minor.value}'
        self._call('GetNumSupportedArchs', ctypes.byref(count))
        architectures = (ctypes.c_int * count.value)()
        self._call('GetSupportedArchs', architectures)
        self.architectures: list[int] = list(architectures)

    def _call(self, name: str, *arguments: object) -> None:
        status = getattr(self.library, f'nvrtc{name}')(*arguments)
        if status:
            raise RuntimeError(f'nvrtc{name}: {self.library.nvrtcGetErrorString(status).decode()}')

    def _fetch(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f'Get{what}Size', program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f'Get{what}', program, buffer)
        return buffer.raw

    def target_for(self, architecture: int) -> str:
        """Machine code if this NVRTC knows the card, or else PTX for the driver to finish."""
        if architecture in self.architectures:
            return f'sm_{architecture}'
        older = [known for known in self.architectures if known < architecture]
        if not older:  # PTX runs only on its own architecture and on later ones.
            raise RuntimeError(
                f'NVRTC {self.version} does not support sm_{architecture}. Install a torch that '
                'was built for an older CUDA.'
            )
        return f'compute_{max(older)}'

    def compile(self, variant: Variant, architecture: int) -> bytes:
        target = self.target_for(architecture)
        flags = ['-std=c++17', '-default-device', f'-arch={target}', f'-I{ENTRY.parent}']
        options = _strings(flags + variant.macros())
        program = ctypes.c_void_p()
        source, name = ENTRY.read_bytes(), ENTRY.name.encode()
        self._call('CreateProgram', ctypes.byref(program), source, name, 0, None, None)
        try:
            if self.library.nvrtcCompileProgram(program, len(options), options):
                log = self._fetch(program, 'ProgramLog').decode(errors='replace')
                raise RuntimeError(
                    f'NVRTC {self.version} cannot compile the CUDA kernels for {target}.\n{log}'
                )
            return self._fetch(program, 'CUBIN' if target.startswith('sm_') else 'PTX')
        finally:
            self._call('DestroyProgram', ctypes.byref(program))


@cache
def load() -> Nvrtc:
    """Find the NVRTC of torch's CUDA version: in NVIDIA's wheels, in torch's, then in the system.

    Raises:
        OSError: If there is none.
    """
    major = (torch.version.cuda or '12').split('.')[0]
    name = 'libnvrtc.so.11.2' if major == '11' else f'libnvrtc.so.{major}'
    found = [path for folder in sys.path for path in Path(folder).glob(f'nvidia/*/lib/{name}')]
    found += Path(torch.__file__).parent.glob(f'lib/libnvrtc*.so.{major}*')
    for path in found:
        if 'builtins' not in path.name:
            # NVRTC opens this one by name, and its folder may not be on the search path.
            for builtins in path.parent.glob('libnvrtc-builtins.so.*'):
                ctypes.CDLL(str(builtins))
            return Nvrtc(ctypes.CDLL(str(path)))
    return Nvrtc(ctypes.CDLL(name))
