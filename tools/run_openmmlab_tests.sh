#!/usr/bin/env bash
# Runs the quick tests, and real mmseg and mmdet, on torch 2.1. Arguments go to pytest.
# It uses the compiled module that tools/run_tests.sh built, to show that one binary serves both.
set -euo pipefail
source "$(dirname "$0")/setup_openmmlab_env.sh"
if [[ ! -f mmsyncnorm/ops/_C.abi3.so ]]; then
  echo 'The compiled module is missing. Run tools/run_tests.sh first.' >&2
  exit 1
fi
REQUIRE_OPENMMLAB=1 PYTHONPATH=$PWD "$prefix/bin/python" -m pytest -p no:cacheprovider \
  --basetemp "$prefix/tmp" -m 'not slow' "$@"
