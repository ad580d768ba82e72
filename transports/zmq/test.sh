#!/usr/bin/env bash
# Tests the ZeroMQ transport. The library is built from source, which needs a C++ compiler.
set -euo pipefail
cd "$(dirname "$0")"

cargo test --locked -p tfwire-zmq "$@"
