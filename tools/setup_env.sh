# Sourced by demo.sh and run_tests.sh: installs the checkout, with the extras in $1, into .venv.
# TORCH names the torch to install there.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[[ -x .venv/bin/python ]] || python3 -m venv .venv
source .venv/bin/activate
python -m pip install --quiet "${TORCH:-torch==2.13.0}"
python -m pip install --quiet --editable ".[$1]"
