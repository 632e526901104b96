#!/usr/bin/env bash
# Evaluates a checkpoint on several ranks: one for each GPU or, with no GPU, on the CPU.
# For several machines set NNODES, NODE_RANK, MASTER_ADDR and PORT on each.
set -euo pipefail
if [[ $# -lt 3 || ! $3 =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: $0 CONFIG CHECKPOINT RANKS_ON_THIS_MACHINE [options of tools/test.py]" >&2
  exit 2
fi
source "$(dirname "$0")/start_ranks.sh"
start_ranks "$3" test.py "$1" "$2" --launcher pytorch "${@:4}"
