#!/usr/bin/env bash
# Builds one of Cargo's test programs, and prints its path: test-program.sh CRATE_FOLDER NAME
set -euo pipefail
cd "$(dirname "$0")/.."

# With --workspace, the dependencies have the features that `cargo test --workspace` built them with.
cargo test --locked --workspace --test "$2" --no-run --message-format json-render-diagnostics |
    grep -F "/$1/Cargo.toml\"" | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' | grep . ||
    { echo "$0: cargo built no test $2 in $1" >&2; exit 1; }
