#!/usr/bin/env bash
# Prints the speed of large transfers over tcp beside iperf3's, between two network namespaces whose link is
# limited to 1 Gbit/s. It needs root, iproute2 and iperf3.
set -euo pipefail
cd "$(dirname "$0")/.."
cargo build --quiet --release --locked -p tfwire-bench
bench=${CARGO_TARGET_DIR:-target}/release/tfwire-bench
near=tfwire-near-$$ far=tfwire-far-$$ scratch=$(mktemp -d)
trap 'jobs -p | xargs -r kill; ip netns del $near; ip netns del $far; rm -rf "$scratch"' EXIT

ip netns add $near
ip netns add $far
ip link add wire netns $near type veth peer name wire netns $far
for end in "$near 192.0.2.1" "$far 192.0.2.2"; do
    read -r namespace address <<< "$end"
    ip -n "$namespace" address add "$address/24" dev wire
    ip -n "$namespace" link set wire up
    ip -n "$namespace" link set lo up
    tc -n "$namespace" qdisc add dev wire root tbf rate 1gbit burst 1mb latency 20ms
done

ip netns exec $far timeout 60 iperf3 --server --one-off --bind 192.0.2.2 > /dev/null &
until [ -n "$(ss -N $far -Htln)" ]; do sleep 0.05; done
theirs=$(ip netns exec $near iperf3 --client 192.0.2.2 --reverse --time 5 --omit 1 --format m |
    awk '/receiver/ { print $(NF - 2) / 8 }')

arguments=(tcp "$scratch/ticket" $((64 << 20)) 10)
TFWIRE_ADDRESS=192.0.2.2 ip netns exec $far "$bench" serve "${arguments[@]}" &
ours=$(TFWIRE_ADDRESS=192.0.2.1 ip netns exec $near "$bench" fetch "${arguments[@]}")
wait
awk -v ours="$ours" -v theirs="$theirs" \
    'BEGIN { printf "tfwire %.1f MB/s, iperf3 %.1f MB/s: %.1f%%\n", ours, theirs, 100 * ours / theirs }'
