#!/usr/bin/env bash
# Makes .envs/torch-oldest, with PyPI's CUDA build of the oldest torch that we support, for
#   PYTHON=.envs/torch-oldest/bin/python tools/run_gpu_tests.sh
# That uses the compiled module that tools/run_tests.sh built. This torch needs Python 3.10 or 3.11.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix=.envs/torch-oldest
[[ -x $prefix/bin/python ]] || python3 -m venv "$prefix"
"$prefix/bin/python" -m pip install --quiet --no-compile --requirement requirements/torch-oldest.txt
