#!/usr/bin/env bash
# Starts the corpus of the reader of dumps from the stored sample, for scripts/fuzz.sh.
set -euo pipefail
cd "$(dirname "$0")/.."
sample=tests/dumps/1-with-names/t_0
seeds=fuzz/corpus/dump
mkdir -p "$seeds"
cat "$sample-key" <(printf '|') "$sample-weight" <(printf '|') "$sample-Adam-m" >"$seeds/without-manifest"
cat "$seeds/without-manifest" <(printf '|') "$sample-manifest" >"$seeds/with-manifest"
