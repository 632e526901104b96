#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup_env.sh" test
python -m pytest "$@"
