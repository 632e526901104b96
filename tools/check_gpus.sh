#!/usr/bin/env bash
# Checks this machine's cards: the self-check, and every test that needs one. The names of failing
# tests go to gpu-check/failures.txt, and all output to gpu-check/log.txt. Arguments go to pytest.
# It sets up .venv, unless PYTHON names an interpreter that has the package and its test extra.
set -euo pipefail
results=${RESULTS:-$(dirname "$0")/../gpu-check}
mkdir -p "$results"
results=$(realpath "$results")
rm -f "$results/failures.txt"
if [[ -n ${PYTHON:-} ]]; then
  cd "$(dirname "$0")/.."
else
  source "$(dirname "$0")/setup_env.sh" test
  PYTHON=python
fi

if ! "$PYTHON" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo 'torch finds no CUDA device, so nothing was checked. See nvidia-smi.' >&2
  exit 2
fi

status=0
MMSYNCNORM_BACKEND=kernels "$PYTHON" -m pytest -m gpu --failures="$results/failures.txt" \
  --continue-on-collection-errors "$@" 2>&1 | tee "$results/log.txt" || status=$?
echo "Failing tests: $(wc -l <"$results/failures.txt"), named in $results/failures.txt."
exit "$status"
