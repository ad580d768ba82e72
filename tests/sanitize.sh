#!/usr/bin/env bash
# Runs tests under AddressSanitizer: sanitize.sh [rust] [c] [shim]. The default is all three.
#
#   rust   the Rust tests, with LeakSanitizer
#   c      the programs in ffi/tests, against an instrumented libtfwire
#   shim   the Python tests of the shim, which is instrumented; it needs pytest with tfwire on the PATH
set -euo pipefail
cd "$(dirname "$0")/.."

host=$(rustc --print host-tuple)
target=${CARGO_TARGET_DIR:-target}
# UCX would patch the code of mmap, which the sanitizer has replaced, and jump astray.
export UCX_MEM_MMAP_HOOK_MODE=none
# Tests ask for impossible amounts, and expect an error.
export ASAN_OPTIONS=allocator_may_return_null=1

# The first variable lets a stable compiler take the flag, and with a target, build scripts go without it.
# The plug-ins find the sanitizer in the test program.
instrumented() {
    RUSTC_BOOTSTRAP=1 RUSTFLAGS="-Zsanitizer=address -Clink-arg=-rdynamic" cargo "$1" --locked --target "$host" \
        --workspace --exclude tfwire-faults --exclude tfwire-mpi "${@:2}"
}

sanitize_rust() {
    # `bounds` counts glibc's heap, which the sanitizer replaces. Its own allocator's locks do not survive a fork.
    instrumented test --no-fail-fast --lib --test conformance --test behaviour --test endpoint --test group \
        --test streams --test tables --test checks -- --skip bounds:: --skip children_of_a_busy_process
}

sanitize_c() {
    # With the tests, so that the dependencies have the features that they were just built with.
    instrumented build --lib --test headers
    local runtime=("$(rustc --print target-libdir)"/librustc-*_rt.asan.a) source
    for source in ffi/tests/*.c; do
        echo "$source"
        cc -g -fsanitize=address -Iffi/include -c "$source" -o "$target/$host/sanitized.o"
        cc "$target/$host/sanitized.o" -Wl,--whole-archive "${runtime[0]}" -Wl,--no-whole-archive \
            "$target/$host/debug/libtfwire.a" -pthread -ldl -lm -o "$target/$host/sanitized"
        "$target/$host/sanitized"
    done
}

sanitize_shim() {
    export TFWIRE_CACHE_DIR=$target/sanitized-shims
    # Abseil and protobuf would lay their classes out differently from the wheel's if they saw the macro.
    CXXFLAGS="-fsanitize=address -U__SANITIZE_ADDRESS__ -g1 -fno-omit-frame-pointer" python -m tfwire build
    # The wheel is not instrumented, so freed memory is overwritten, which makes its use there a crash.
    # It also keeps much until it exits, and frees with another size or function than it allocated with.
    ASAN_OPTIONS+=:max_free_fill_size=4096:detect_leaks=0:new_delete_type_mismatch=0:alloc_dealloc_mismatch=0 \
        LD_PRELOAD="$(cc -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
        python -m pytest -n 2 -m "not slow" -k "not mpi and not ucx and not 4_gib" \
        tests/test_{calls,cancellation,eager,mirrored_algorithms,session,data_service}.py
}

[ $# -gt 0 ] || set -- rust c shim
for part; do
    ("sanitize_$part")
done
