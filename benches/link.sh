#!/usr/bin/env bash
# Prints the speed of tcp beside iperf3's, on links that are slower than this machine.
#
#   link.sh [plain] [capped] [long] [beside]     The default is all four.
#
#   plain    1 Gbit/s between two network namespaces
#   capped   the same, and an eighth of that for each flow
#   long     a round trip of 50 ms, through tests/rigs/delayed.py
#   beside   on the plain link, a 4-byte all-reduce beside a large one
#
# It needs root, iproute2 and iperf3. The two programs take turns, RUNS times (3), and the medians are printed.
set -euo pipefail
shopt -s inherit_errexit
self=$(realpath "$0")
cd "$(dirname "$self")/.."

programs=${PROGRAMS:-${CARGO_TARGET_DIR:-target}/release}
scratch=$(mktemp -d)
trap 'jobs -p | xargs -r kill; rm -rf "$scratch"' EXIT
near=(ip netns exec near) near_address=192.0.2.1
far=(ip netns exec far) far_address=192.0.2.2

make_hosts() {
    # `ip netns` keeps its names there. They vanish with this mount namespace.
    mount -t tmpfs tmpfs /run
    ip netns add near
    ip netns add far
    ip link add wire netns near type veth peer name wire netns far
    ip -n near address add $near_address/24 dev wire
    ip -n far address add $far_address/24 dev wire
    for host in near far; do
        ip -n $host link set wire up
        ip -n $host link set lo up
    done
}

limit_link() {
    for host in near far; do
        tc -n $host qdisc add dev wire root tbf rate 1gbit burst 1mb latency 20ms
    done
}

# The far side's flows are told apart by eight bits of the port that dialed.
limit_each_flow() {
    local flow
    {
        echo "qdisc add dev wire root handle 1: htb"
        echo "class add dev wire parent 1: classid 1:1 htb rate 1gbit burst 1mb cburst 1mb quantum 65536"
        for flow in {0..255}; do
            echo "class add dev wire parent 1:1 classid 1:$((flow + 2)) htb rate 1mbit ceil 125mbit cburst 128kb quantum 65536"
            echo "filter add dev wire parent 1: protocol ip prio 1 u32 match ip dport $((2 * flow)) 0x1fe flowid 1:$((flow + 2))"
        done
    } | tc -n far -batch -
}

# Each of the next two prints millions of bytes a second, from the far side to the near one.

iperf() { # iperf FLOWS
    "${far[@]}" timeout 60 iperf3 --server --one-off --bind $far_address > /dev/null &
    until [ -n "$("${far[@]}" ss -Htln)" ]; do sleep 0.05; done
    "${near[@]}" iperf3 --client $far_address --reverse --parallel "$1" --time 3 --omit 1 --format m |
        awk '/receiver/ { speed = $(NF - 2) / 8 } END { print speed }'
    wait $!
}

tfwire() { # tfwire MEBIBYTES ROUNDS
    local arguments=(tcp "$scratch/ticket" $(($1 << 20)) "$2")
    rm -f "$scratch/ticket"
    TFWIRE_ADDRESS=$far_address "${far[@]}" "$programs/tfwire-bench" serve "${arguments[@]}" &
    TFWIRE_ADDRESS=$near_address "${near[@]}" "$programs/tfwire-bench" fetch "${arguments[@]}"
    wait $!
}

median() { sort -g "$1" | awk '{ sorted[NR] = $1 } END { print sorted[int((NR + 1) / 2)] }'; }

row() { # row LABEL FLOWS MEBIBYTES ROUNDS
    local run
    for ((run = 0; run < ${RUNS:-3}; run++)); do
        iperf "$2" >> "$scratch/theirs"
        tfwire "$3" "$4" >> "$scratch/ours"
    done
    awk -v label="$1" -v flows="$2" -v size="$3" -v ours="$(median "$scratch/ours")" \
        -v theirs="$(median "$scratch/theirs")" 'BEGIN {
        printf "%s: %d MiB at %.1f MB/s, iperf3 -P %d at %.1f: %.0f%%\n", label, size, ours, flows, theirs, 100 * ours / theirs
    }'
}

beside() {
    TFWIRE_HOST_ID=far TFWIRE_ADDRESS=$far_address "${far[@]}" "$programs/beside" 1 "$scratch" &
    echo -n "beside: "
    TFWIRE_HOST_ID=near TFWIRE_ADDRESS=$near_address "${near[@]}" "$programs/beside" 0 "$scratch"
    wait $!
}

if [ "${1:-}" = --inside ]; then
    case $2 in
    plain) make_hosts; limit_link; row plain 1 64 5 ;;
    capped) make_hosts; limit_each_flow; row capped 16 64 8 ;;
    long) near=(env) far=(env) near_address=10.77.0.1 far_address=10.77.0.1; row long 8 256 5 ;;
    beside) make_hosts; limit_link; beside ;;
    esac
    exit
fi

[ $# -gt 0 ] || set -- plain capped long beside
[ -n "${PROGRAMS:-}" ] || cargo build --quiet --release --locked -p tfwire-bench
for case; do
    case $case in
    long) tests/rigs/delayed.py --ms 25 -- "$self" --inside long ;;
    plain | capped | beside) unshare --net --mount "$self" --inside "$case" ;;
    *) echo "$0: no case is named $case" >&2; exit 2 ;;
    esac
done
