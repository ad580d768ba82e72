#!/usr/bin/env bash
# Fuzzes each decoder for some seconds: fuzz.sh [SECONDS [core|streams|embedding]]. It needs a nightly Rust and
# cargo-fuzz.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
for crate in ${2:-core streams embedding}; do
    cd "$root/$crate"
    options=(-malloc_limit_mb=256 -max_total_time="${1:-60}")
    if [ -f fuzz/words.dict ]; then options+=(-dict=fuzz/words.dict); fi
    if [ -f fuzz/seed.sh ]; then fuzz/seed.sh; fi
    for target in $(cargo +nightly fuzz list); do
        cargo +nightly fuzz run "$target" -- "${options[@]}"
    done
done
