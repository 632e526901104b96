#!/usr/bin/env bash
# Runs a command, and all that it starts, on two virtual cards: see docs/gpu.md.
# PYTHON names an interpreter that has one of the files in requirements/ installed.
set -euo pipefail
if [[ $# == 0 ]]; then
  echo "usage: $0 COMMAND..." >&2
  exit 2
fi
unset PYTHONDONTWRITEBYTECODE  # Modules are compiled when first imported, not when installed.
root=$(cd "$(dirname "$0")/.." && pwd)
export PYTHONPATH=$root:$root/tests${PYTHONPATH:+:$PYTHONPATH}
exec "${PYTHON:-python}" -m support.virtual_card.launch "$@"
