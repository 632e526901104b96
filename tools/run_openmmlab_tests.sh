#!/usr/bin/env bash
# Tests with upstream mmseg, mmdet and mmdet3d, on the oldest torch that we support. They need a
# compiled mmcv, which micromamba takes from conda-forge. Arguments go to pytest.
# It runs the compiled module that tools/run_tests.sh built, to show that one binary serves both.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix=$PWD/.envs/openmmlab
if [[ ! -f $prefix/complete ]]; then
  micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge \
    python=3.10 'mmcv=2.1.0=cpu*' 'pytorch=2.1' 'numpy<2' pip
  pip=("$prefix/bin/python" -m pip install --quiet --no-compile)
  "${pip[@]}" mmdet==3.3.0 mmsegmentation==1.2.2 ftfy regex 'numpy<2' \
    'opencv-python-headless<4.12' pytest scikit-learn scikit-image onnx onnxruntime
  "${pip[@]}" --no-deps mmdet3d==1.4.0
  touch "$prefix/complete"
fi
if [[ ! -f mmsyncnorm/ops/_C.abi3.so ]]; then
  echo 'The compiled module is missing. Run tools/run_tests.sh first.' >&2
  exit 1
fi
REQUIRE_OPENMMLAB=1 PYTHONPATH=$PWD "$prefix/bin/python" -m pytest -p no:cacheprovider \
  --basetemp "$prefix/tmp" -m 'not slow' "$@"
