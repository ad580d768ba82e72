#!/usr/bin/env bash
# Tests the UCX transport over its tcp and shared-memory lanes. Needs libucx-dev and libclang-dev.
set -euo pipefail
cd "$(dirname "$0")"

UCX_NET_DEVICES=lo cargo test --locked -p tfwire-ucx "$@"
