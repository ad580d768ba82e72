#!/usr/bin/env bash
# Tests the UCX transport over verbs, in a guest with a Soft-RoCE device. Arguments go to the harness.
set -euo pipefail
cd "$(dirname "$0")"

suite=$(cargo test --locked -p tfwire-ucx --test verbs --no-run --message-format json-render-diagnostics |
    sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')
../../tests/rigs/rdma-vm.sh env RDMA_ADDRESS=192.0.2.1 UCX_SOCKADDR_TLS_PRIORITY=rdmacm "$suite" "$@"
