#!/usr/bin/env bash
# Runs the tests that need a GPU: on real cards if there are any, and otherwise on virtual ones.
# Arguments go to pytest. It sets up .venv, unless PYTHON names an interpreter that is ready.
set -euo pipefail
if [[ -n ${PYTHON:-} ]]; then
  cd "$(dirname "$0")/.."
  export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
else
  source "$(dirname "$0")/setup_env.sh" test,models
  export PYTHON=python REQUIRE_OPENMMLAB=1
fi

# A fallback to the reference is an error, or the tests could pass without our kernels.
export MMSYNCNORM_BACKEND=kernels
cards=$("$PYTHON" -c 'import torch; print(torch.cuda.device_count())')
if ((cards > 0)); then
  echo "Running the GPU tests on real cards. torch finds $cards."
  exec "$PYTHON" -m pytest -m gpu "$@"
fi
echo 'torch finds no GPU, so the GPU tests run on virtual cards. They say nothing of speed.'
exec tools/on_virtual_cards.sh "$PYTHON" -m pytest -m gpu "$@"
