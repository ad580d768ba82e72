#!/usr/bin/env bash
# Fuzzes each decoder for some seconds: fuzz.sh [SECONDS [core|streams]]. It needs a nightly Rust and cargo-fuzz.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
for crate in ${2:-core streams}; do
    cd "$root/$crate"
    for target in $(cargo +nightly fuzz list); do
        cargo +nightly fuzz run "$target" -- -dict=fuzz/words.dict -malloc_limit_mb=256 -max_total_time="${1:-60}"
    done
done
