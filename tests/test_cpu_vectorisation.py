"""The loops that cpu/statistics.h leaves to the compiler. A scalar one changes only the speed."""

import platform
import re
import runpy
import sys
import sysconfig
from unittest import mock

import pytest
from commands import ROOT, run

from mmsyncnorm.ops.nvrtc import SOURCE_DIR

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        (sys.platform, platform.machine()) != ('linux', 'x86_64'), reason="reads GCC's x86 report"
    ),
]
# The steps that do any work, but for the buffers' update, which stays scalar.
STEPS = {
    'store_all<Forward>',
    'find_map_terms<Forward, true>',
    'find_map_terms<Forward, false>',
    'find_reduce_terms<Backward>',
    'store_all<Backward>',
    'find_map_terms<Backward, true>',
    'find_map_terms<Backward, false>',
}


def flags_of_the_build():
    with mock.patch('setuptools.setup') as setup:
        runpy.run_path(str(ROOT / 'setup.py'))
    (extension,) = setup.call_args.kwargs['ext_modules']
    return [*sysconfig.get_config_var('CFLAGS').split(), '-fPIC', *extension.extra_compile_args]


def test_the_usual_call_takes_its_channels_in_vectors(tmp_path):
    if int(run('g++', '-dumpversion').partition('.')[0]) < 12:
        pytest.skip('GCC leaves most of these loops scalar before version 12')
    report = tmp_path / 'report'
    options = f'-fdump-tree-vect-optimized={report}', '-S', '-o', tmp_path / 'run.s'
    run('g++', *flags_of_the_build(), *options, SOURCE_DIR / 'cpu/run.cpp')
    functions = re.sub(r'(\w+|\{anonymous\})::', '', report.read_text()).split(';; Function ')
    vectorised = {
        function.partition(' (')[0]
        for function in functions
        if re.search(r'statistics\.h:.* loop vectorized', function)
    }
    assert not STEPS - vectorised
