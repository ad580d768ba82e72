#!/usr/bin/env bash
# Runs the fault run over verbs, in the Soft-RoCE guest. Arguments go to the run, as `--faults 40 --seed 2`.
set -euo pipefail
cd "$(dirname "$0")/../.."

run=$(cargo test --locked --workspace --test faults --no-run --message-format json-render-diagnostics |
    sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')
[ -x "$run" ] || { echo "$0: cargo built no fault run" >&2; exit 1; }
strict=$(tests/libibverbs/build.sh)

export RDMA_VM_TIMEOUT=${RDMA_VM_TIMEOUT:-1200}
# The guest is emulated, so a living peer may be silent for longer.
exec tests/rigs/rdma-vm.sh env TFWIRE_TEST_EMULATED=1 "LD_PRELOAD=$strict" "$run" --faults 20 --timeout 15 "$@"
