#!/usr/bin/env bash
# Runs the Rust tests that need RDMA devices or a kernel of their own, in one boot of the Soft-RoCE guest.
#
#   test.sh SUITE... [-- ARGUMENT...]
#
#   verbs     the verbs transport, and its registrations in a steady step
#   gdr       GPUDirect, on the stand-in driver
#   pool      the endpoint on verbs and on UCX's verbs lane, while its pool unmaps
#   endpoint  all the endpoint's tests on those two
#   ucx       the UCX transport on its verbs lane
#   yama      who may read a task that uses shm, under Yama
#
# verbs runs under tests/libibverbs/strict.c, which behaves as the drivers of real cards do.
# The arguments go to the test harness: `test.sh verbs -- striped` runs the tests with that in their name.
set -euo pipefail
cd "$(dirname "$0")/../.."

suites=()
while [ $# -gt 0 ] && [ "$1" != -- ]; do
    suites+=("$1")
    shift
done
[ $# = 0 ] || shift
[ ${#suites[@]} -gt 0 ] || { echo "usage: $0 SUITE... [-- ARGUMENT...]" >&2; exit 2; }

strict=$(tests/libibverbs/build.sh)
script='status=0;'
add() { # add CRATE_FOLDER NAME [ARGUMENT...]
    local program
    program=$(scripts/test-program.sh "$1" "$2")
    # One at a time: some tests count a device's packets, or lower the limits of the process.
    script+=" $(printf '%q ' env "LD_PRELOAD=${preload:-}" "$program" --test-threads 1 "${@:3}") || status=1;"
}
for suite in "${suites[@]}"; do
    case $suite in
    verbs)
        preload=$strict add transports/verbs guest "$@"
        preload=$strict add collectives group --ignored "$@"
        ;;
    gdr) add tests/gpu stand_in --ignored "$@" ;;
    pool) add core endpoint --ignored mapped_anew "$@" ;;
    endpoint)
        preload=$strict add core endpoint --ignored --skip guest_ucx "$@"
        add core endpoint --ignored --skip guest_verbs "$@"
        ;;
    ucx) add transports/ucx verbs "$@" ;;
    yama) add transports/shm yama --ignored the_tasks "$@" ;;
    *) echo "$0: there is no suite $suite" >&2; exit 2 ;;
    esac
done

export RDMA_VM_TIMEOUT=${RDMA_VM_TIMEOUT:-$((600 * ${#suites[@]}))}
# UCX 1.13 connects over verbs only through rdma_cm, which does not take the loopback address.
exec tests/rigs/rdma-vm.sh env TFWIRE_TEST_EMULATED=1 RDMA_ADDRESS=192.0.2.1 UCX_SOCKADDR_TLS_PRIORITY=rdmacm \
    bash -c "$script exit \$status"
