#!/usr/bin/env bash
# Tests the MPI transport: test.sh [openmpi] [mpich]. The default is both.
# Needs libopenmpi-dev, openmpi-bin, libmpich-dev, mpich and libclang-dev.
set -euo pipefail
cd "$(dirname "$0")/../.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Everything stays on this machine's loopback, and works as root and on few cores.
export UCX_NET_DEVICES=lo OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_hwloc_base_binding_policy=none

build() {
    if [ "$mpi" = "$default" ]; then
        scripts/test-program.sh transports/mpi "$1"
        return
    fi
    # Cargo does not notice a change of MPICC, so any other MPI has a folder of its own.
    MPICC=mpicc.$mpi cargo test --locked -p tfwire-mpi --target-dir "${CARGO_TARGET_DIR:-target}/$mpi" \
        --test "$1" --no-run --message-format json-render-diagnostics | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p'
}

launch() { timeout --kill-after 5 60 "mpirun.$mpi" -n "$@" < /dev/null; }

scenario() {
    echo "$mpi: $2"
    launch "$1" "$job" "$2" "${3:-$(mktemp -d -p "$scratch")}"
}

# The one that the workspace is built with.
default=$(realpath "$(command -v "${MPICC:-mpicc}")")
case $default in *opal_wrapper | *openmpi*) default=openmpi ;; *mpich*) default=mpich ;; esac

[ $# -gt 0 ] || set -- openmpi mpich
for mpi; do
    command -v "mpicc.$mpi" > /dev/null || { echo "mpicc.$mpi is not installed" >&2; exit 1; }
    "$(build unlaunched)"
    suite=$(build conformance)
    job=$(build job)

    # One at a time: a case counts the descriptors of the process.
    launch 1 "$suite" --test-threads 1

    for name in every_size_crosses more_than_2_gib_crosses a_sleeping_rank_is_woken \
        closing_frees_both_sides exit_with_operations_pending the_program_owns_mpi \
        a_wildcard_receive_takes_nothing a_low_thread_level_is_refused a_late_rank_is_an_error_not_a_hang; do
        scenario 2 "$name"
    done
    scenario 4 all_pairs_connect_at_once

    # As between machines. MPICH 4.0 then hangs in about one exit of 70; see docs/transports/mpi.md.
    for name in every_size_crosses closing_frees_both_sides exit_with_operations_pending a_wildcard_receive_takes_nothing; do
        OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp UCX_TLS=self,tcp MPIR_CVAR_NOLOCAL=1 scenario 2 "$name"
    done

    status=0
    scenario 2 a_failing_rank_ends_the_job > "$scratch/failing" 2>&1 || status=$?
    # MPICH may report the signal with which it ended the other rank.
    [[ $status =~ ^(7|9|15)$ ]] || { cat "$scratch/failing"; echo "the job ended with $status" >&2; exit 1; }

    place=$(mktemp -d -p "$scratch")
    scenario 1 listen_to_another_job "$place" &
    scenario 1 dial_another_job "$place"
    wait $!
done
