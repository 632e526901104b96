"""Telling processors apart. Another's rules would change the speed, and at most the last bit."""

import platform
import re
from pathlib import Path

import pytest
from commands import ROOT, compiled, run

pytestmark = pytest.mark.skipif(platform.machine() != 'x86_64', reason='needs CPUID')


def test_the_family_number_is_the_one_that_linux_reports(tmp_path):
    number, _ = run(compiled('print_processor.cpp', tmp_path)).split()
    assert number == re.search(r'cpu family\s*: (\d+)', Path('/proc/cpuinfo').read_text())[1]


def test_each_tuned_processor_gets_its_own_rules(tmp_path):
    emulation = ROOT / 'tests/emulation'
    flags = '-I', emulation, '-include', emulation / 'processors.h'
    program = compiled('print_processor.cpp', tmp_path, *flags)
    expected = {'skylake': '6 1', 'xeon': '6 1', 'zen3': '25 2', 'zen4': '25 3', 'zen5': '26 4'}
    assert {name: run(program, EMULATED_PROCESSOR=name).strip() for name in expected} == expected
