#!/usr/bin/env bash
# Trains on several ranks: one for each GPU or, with no GPU, on the CPU.
# For several machines set NNODES, NODE_RANK, MASTER_ADDR and PORT on each.
set -euo pipefail
if [[ $# -lt 2 || ! $2 =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: $0 CONFIG RANKS_ON_THIS_MACHINE [options of tools/train.py]" >&2
  exit 2
fi
source "$(dirname "$0")/start_ranks.sh"
start_ranks "$2" train.py "$1" --launcher pytorch "${@:3}"
