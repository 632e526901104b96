# Sourced by the other scripts: installs the checkout, with the extras in $1, into .venv.
# TORCH names the torch to install there, with any packages that must match it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
unset PYTHONDONTWRITEBYTECODE  # Modules are compiled when first imported, not when installed.
[[ -x .venv/bin/python ]] || python3 -m venv .venv
source .venv/bin/activate
if [[ ,${MMSYNCNORM_INSTALLED:-}, != *,$1,* ]]; then  # A calling script may have done it.
  python -m pip install --quiet --no-compile ${TORCH:---requirement requirements/torch-newest.txt}
  python -m pip install --quiet --no-compile --editable ".[$1]"
  export MMSYNCNORM_INSTALLED=$1
fi
