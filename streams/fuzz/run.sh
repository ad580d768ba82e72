#!/usr/bin/env bash
# Fuzzes each decoder for some seconds: run.sh [SECONDS]. It needs a nightly Rust and cargo-fuzz.
set -euo pipefail
cd "$(dirname "$0")/.."
for target in $(cargo +nightly fuzz list); do
    cargo +nightly fuzz run "$target" -- -dict=fuzz/words.dict -malloc_limit_mb=256 -max_total_time="${1:-60}"
done
