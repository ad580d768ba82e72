#!/usr/bin/env bash
# Writes the sdist and the wheel to dist/, with a shim for the TensorFlow of each Python: dist.sh PYTHON...
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# A shim links libtfwire, so the package is built once without them.
"$1" -m pip --disable-pip-version-check install -q --no-compile --target "$scratch/site" . hatchling pycparser
export PYTHONPATH=$scratch/site PATH=$scratch/site/bin:$PATH
for python; do
    shim=$("$python" -m tfwire build)
    install -D -t "$scratch/shims" "$shim"
done
TFWIRE_SHIP_SHIMS=$scratch/shims "$1" -m hatchling build
