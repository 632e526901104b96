"""Installed outside the checkout, the package runs on its kernels."""

import os
import shutil
import sys

import pytest
from commands import ROOT, run

PROBE = """
import mmsyncnorm, mmsyncnorm.__main__ as check
from mmsyncnorm.ops import nvrtc
print(mmsyncnorm.__file__, check.main(), nvrtc.load().compile(nvrtc.SAMPLE_VARIANTS[4], 80)[1:4])
"""


@pytest.mark.slow
def test_a_git_url_gives_a_wheel_that_needs_no_toolkit_and_no_particular_torch(tmp_path):
    source, site = tmp_path / 'source', tmp_path / 'site'
    shutil.copytree(ROOT / 'mmsyncnorm', source / 'mmsyncnorm')
    for name in ('.gitignore', 'setup.py', 'pyproject.toml', 'MANIFEST.in', 'README.md', 'LICENSE'):
        shutil.copy(ROOT / name, source)
    author = '-c', 'user.name=test', '-c', 'user.email=test@example.com'
    for command in (['init'], ['add', '.'], [*author, 'commit', '-m', 'Add the source']):
        run('git', *command, cwd=source)

    pip = sys.executable, '-m', 'pip'
    run(*pip, 'wheel', '--no-deps', '--no-cache-dir', f'git+file://{source}', cwd=tmp_path)
    (wheel,) = tmp_path.glob('*-cp310-abi3-*.whl')
    run(*pip, 'install', '--no-deps', '--target', site, wheel)
    shutil.rmtree(source)

    libraries = run('ldd', site / 'mmsyncnorm/ops/_C.abi3.so')
    names = [line.split()[0] for line in libraries.splitlines()]
    assert names and not [
        name for name in names if name.startswith(('libtorch', 'libc10', 'libcu'))
    ]
    output = run(sys.executable, '-c', PROBE, cwd=tmp_path, PYTHONPATH=str(site), PATH=os.devnull)
    assert 'cpu: CPU kernels' in output
    assert f"{site}/mmsyncnorm/__init__.py 0 b'ELF'" in output
