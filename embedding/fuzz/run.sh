#!/usr/bin/env bash
# Fuzzes the reader of dumps, starting from the stored sample: run.sh [SECONDS]. It needs a nightly Rust
# and cargo-fuzz.
set -euo pipefail
cd "$(dirname "$0")/.."
sample=tests/dumps/1/t_0
seeds=fuzz/corpus/dump
mkdir -p "$seeds"
cat "$sample-key" <(printf '|') "$sample-weight" <(printf '|') "$sample-Adam-m" >"$seeds/without-manifest"
cat "$seeds/without-manifest" <(printf '|') "$sample-manifest" >"$seeds/with-manifest"
cargo +nightly fuzz run dump -- -malloc_limit_mb=256 -max_total_time="${1:-60}"
