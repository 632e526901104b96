"""Builds ``mmsyncnorm.ops._C``, which needs a C++17 compiler and neither torch nor CUDA."""

import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path('mmsyncnorm/ops/csrc')
QUIET = '-Wno-maybe-uninitialized'  # GCC 12 warns about its own AVX-512 header.
# Only these files may use wider instructions. cpu/run.cpp picks among them at run time.
INSTRUCTION_SETS = {
    # Untuned, GCC 9 and 10 cut each unaligned load and store in two.
    'x86_avx2.cpp': ['-mavx2', '-mfma', '-mf16c', '-mtune=haswell'],
    'x86_avx512.cpp': ['-mavx512f', '-mavx512bw', '-mavx512vl', '-mavx512dq', '-mfma', QUIET],
}


class BuildWithFlagsPerFile(build_ext):
    def build_extensions(self) -> None:
        compile_files = self.compiler.compile

        def compile_each(sources: list[str], extra_postargs: list[str], **options) -> list[str]:
            def compile_one(source: str) -> str:
                flags = extra_postargs + INSTRUCTION_SETS.get(Path(source).name, [])
                return compile_files([source], extra_postargs=flags, **options)[0]

            with ThreadPoolExecutor() as pool:
                return list(pool.map(compile_one, sources))

        self.compiler.compile = compile_each
        super().build_extensions()


setup(
    ext_modules=[
        Extension(
            'mmsyncnorm.ops._C',
            sources=[
                str(path)
                for path in sorted(SOURCE.rglob('*.cpp'))
                if platform.machine() == 'x86_64' or path.name not in INSTRUCTION_SETS
            ],
            depends=[str(path) for path in SOURCE.rglob('*.h')],
            define_macros=[('Py_LIMITED_API', '0x030A0000')],
            py_limited_api=True,
            extra_compile_args=[
                *('-std=c++17', '-O3', '-g0', '-fvisibility=hidden'),
                *('-fno-math-errno', '-fno-trapping-math'),  # Neither changes a result.
            ],
            libraries=['dl'],
        )
    ],
    cmdclass={'build_ext': BuildWithFlagsPerFile},
    options={'bdist_wheel': {'py_limited_api': 'cp310'}},
)
