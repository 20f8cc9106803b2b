#!/usr/bin/env bash
# Build the wheel, install it in a new environment outside the checkout, and train and sample with it.
# With --git, install from the checkout's git URL instead.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"
"${PYTHON:-python3}" -m venv venv
package="git+file://$root"
if [ "${1:-}" != --git ]; then
  venv/bin/pip wheel --quiet --no-deps --wheel-dir dist "$root"
  package="$(echo dist/*.whl)"
fi
venv/bin/pip install --quiet --no-compile --constraint "$root/constraints.txt" "$package"
venv/bin/ddpm-hf train --max-steps 2 --eval-every 0 --output-dir model
venv/bin/ddpm-hf sample model --num-images 2 --steps 2 --output-dir samples
test -s samples/grid.png
venv/bin/python -c "from importlib.resources import files; assert files('ddpm_hf').joinpath('hub/card.md.jinja').is_file()"
echo "The installed package trains and samples."
