#!/usr/bin/env bash
# Builds the tests that need RDMA devices, and runs them in one boot of the Soft-RoCE guest.
# Arguments go to the test harness: `test.sh striped` runs the tests with that in their name.
set -euo pipefail

here=$(dirname "$(realpath "$0")")
tests=$(cargo test --manifest-path "$here/Cargo.toml" --locked --test guest --no-run \
    --message-format json-render-diagnostics | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')
[ -x "$tests" ] || { echo "$0: cargo built no test program" >&2; exit 1; }

export RDMA_VM_TIMEOUT=${RDMA_VM_TIMEOUT:-400}
# One at a time: some tests count a device's packets, or lower the limits of the process.
exec "$here/../../tests/rigs/rdma-vm.sh" "$tests" --test-threads 1 "$@"
