#!/usr/bin/env bash
# Compiles the layer that has Soft-RoCE behave as real cards do, and prints the path to preload.
set -euo pipefail
cd "$(dirname "$0")/../.."

folder=${CARGO_TARGET_DIR:-target}/tmp
mkdir -p "$folder"
cc -shared -fPIC -O1 -Wall -Werror tests/libibverbs/strict.c -o "$folder/libstrict.so" -Wl,--no-as-needed -libverbs
realpath "$folder/libstrict.so"
