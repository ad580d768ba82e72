#!/usr/bin/env bash
# Prints the speed of large transfers through tfwire beside that of each library's own benchmark.
#
#   transports.sh [ucx-tcp] [ucx-shm] [mpi] [verbs]     The default is all four.
#
# Needs ucx-utils, perftest, Open MPI, a python3 with mpi4py, and what tests/rigs/rdma-vm.sh needs.
# The two programs take turns, RUNS times (5), and the medians are printed.
set -euo pipefail
shopt -s inherit_errexit
self=$(realpath "$0")
cd "$(dirname "$self")/.."

bench=${CARGO_TARGET_DIR:-target}/release/tfwire-bench
runs=${RUNS:-5}
bytes=$((64 << 20))
rounds=30
serve="serve"
scratch=$(mktemp -d)
trap 'jobs -p | xargs -r kill; rm -rf "$scratch"' EXIT

export TFWIRE_LOG=warn UCX_NET_DEVICES=lo OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo
mpirun=(timeout --kill-after 5 120 mpirun --allow-run-as-root --oversubscribe --bind-to none)

# Each of the next five prints millions of bytes a second.

tfwire() {
    local arguments=("$1" "$scratch/ticket" "$bytes" "$rounds")
    rm -f "$scratch/ticket"
    if [ "$1" = mpi ]; then
        "${mpirun[@]}" -n 1 "$bench" "$serve" "${arguments[@]}" : -n 1 "$bench" fetch "${arguments[@]}"
    else
        "$bench" "$serve" "${arguments[@]}" &
        "$bench" fetch "${arguments[@]}"
        wait $!
    fi
}

ucx_perftest() {
    client_of ucx_perftest -t tag_bw -s "$bytes" -n "$rounds" -w 3 -f -v |
        awk -F , '/^ *[0-9]/ { print $6 * 1.048576 }'
}

pingpong() { "${mpirun[@]}" -n 2 python3 benches/pingpong.py "$bytes" $((rounds / 2)); }

mpi4py_bench() {
    "${mpirun[@]}" -n 2 python3 -m mpi4py.bench pingpong -m "$bytes" -n "$bytes" \
        --skip-huge 3 --loop-huge $((rounds / 2)) --no-header | awk '{ print $2 }'
}

ib_read_bw() {
    client_of ib_read_bw -d rxe0 -x 1 -F -s "$bytes" -n "$rounds" --output bandwidth |
        awk 'END { print $1 * 1.048576 }'
}

# Runs a benchmark as a server on a free port, and then as its client.
client_of() {
    local port
    for port in {23400..23500}; do
        [ -n "$(ss -Htan "sport = $port")" ] || break
    done
    timeout 120 "$@" -p "$port" &> "$scratch/server.log" &
    until [ -n "$(ss -Htln "sport = $port")" ]; do
        kill -0 $! 2> /dev/null || { cat "$scratch/server.log" >&2; return 1; }
        sleep 0.05
    done
    timeout 120 "$@" -p "$port" 127.0.0.1 2> "$scratch/client.log" || { cat "$scratch/client.log" >&2; return 1; }
    wait $!
}

median() { sort -g "$1" | awk '{ sorted[NR] = $1 } END { print sorted[int((NR + 1) / 2)] }'; }

# row LABEL TRANSPORT ITS_BENCHMARK
row() {
    local run
    rm -f "$scratch"/{ours,theirs}
    for ((run = 0; run < runs; run++)); do
        "$3" >> "$scratch/theirs"
        tfwire "$2" >> "$scratch/ours"
    done
    awk -v label="$1" -v size=$((bytes >> 20)) -v name="$3" -v ours="$(median "$scratch/ours")" \
        -v theirs="$(median "$scratch/theirs")" 'BEGIN {
        if (theirs + 0 <= 0) { print name " printed no speed" > "/dev/stderr"; exit 1 }
        printf "| %s | %d MiB | %.0f | %s | %.0f | %.0f%% |\n", label, size, ours, name, theirs, 100 * ours / theirs
    }'
}

if [ "${1:-}" = --in-guest ]; then
    # Soft-RoCE's longest read, which ib_read_bw cannot split.
    bytes=$((8 << 20)) rounds=10
    row "verbs, Soft-RoCE in an emulated guest" verbs ib_read_bw
    exit
fi

[ $# -gt 0 ] || set -- ucx-tcp ucx-shm mpi verbs
for case; do
    [[ $case =~ ^(ucx-tcp|ucx-shm|mpi|verbs)$ ]] || { echo "$0: no case is named $case" >&2; exit 2; }
    cargo build --quiet --release --locked -p "tfwire-${case%-*}"
done
cargo build --quiet --release --locked -p tfwire-bench

echo "| Transport | Size | tfwire, MB/s | The library's benchmark | Its MB/s | Ratio |"
echo "|---|---|---|---|---|---|"
for case; do
    case $case in
        ucx-tcp) UCX_TLS=tcp row "ucx, tcp lane" ucx ucx_perftest ;;
        ucx-shm) UCX_TLS=sm,tcp row "ucx, shared-memory lanes" ucx ucx_perftest ;;
        mpi)
            # The sender's page size sets the speed, and NumPy's default is not malloc's.
            NUMPY_MADVISE_HUGEPAGE=0 row "mpi, 4 KiB pages" mpi pingpong
            serve=serve-huge row "mpi, huge pages" mpi pingpong
            serve=serve-huge row "mpi, against the zero page" mpi mpi4py_bench
            ;;
        verbs) RDMA_VM_ENV="CARGO_TARGET_DIR RUNS" tests/rigs/rdma-vm.sh "$self" --in-guest ;;
    esac
done
