#!/usr/bin/env bash
# Sets up .venv, checks the kernels, and trains on digits with one sample on each of two CPU ranks.
set -euo pipefail
source "$(dirname "$0")/setup_env.sh" demo
python -m mmsyncnorm
CUDA_VISIBLE_DEVICES= tools/dist_train.sh configs/digits/naive_sync_bn.py 2 "$@"
