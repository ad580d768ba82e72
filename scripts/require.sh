#!/usr/bin/env bash
# Makes sure that the tools and libraries for a make target are there: require.sh demo|test|full|bench
# On Debian and Ubuntu it installs what is missing. Anywhere else, or without the right to, it names it.
set -euo pipefail

missing=()
need() { # need PACKAGE CHECK...
    "${@:2}" > /dev/null 2>&1 || missing+=("$1")
}
header() { echo "#include <$1>" | cc -E - ; }
library() { PATH=$PATH:/sbin:/usr/sbin ldconfig -p | grep "$1"; }
from_conda_forge() { # from_conda_forge PROGRAM PACKAGE FOLDER, which the Makefile has on the PATH if need be
    command -v "$1" > /dev/null && return
    command -v micromamba > /dev/null || { echo "Please install $2, or micromamba to fetch it" >&2; exit 1; }
    micromamba create -y -q -p "$CACHE/$3" -c conda-forge "$2"
}

need g++ command -v g++
need python3-venv "${PYTHON:-python3}" -c 'import ensurepip, venv'
if [ "$1" = test ]; then
    need git command -v git
    need pkg-config command -v pkg-config
    need valgrind command -v valgrind
    need libclang-dev library 'libclang-[0-9]'
    need libibverbs-dev header infiniband/verbs.h
    need ibverbs-providers test -e /etc/libibverbs.d/rxe.driver
    need libucx-dev header ucp/api/ucp.h
    need ucx-utils command -v ucx_perftest
    need perftest command -v ib_read_bw
    need libopenmpi-dev mpicc.openmpi -E -x c -include mpi.h /dev/null
    need openmpi-bin command -v mpirun.openmpi
    need libmpich-dev mpicc.mpich -E -x c -include mpi.h /dev/null
    need mpich command -v mpirun.mpich
    # For the guest with a Soft-RoCE device.
    need qemu-system-x86 command -v qemu-system-x86_64
    # shellcheck disable=SC2016 # The inner shell expands it.
    need busybox-static bash -c 'command -v busybox && ! ldd "$(command -v busybox)"'
    need cpio command -v cpio
    need kmod test -x /sbin/depmod
    # For that, and for the fault run's hosts.
    need iproute2 command -v ip
    need util-linux command -v unshare
    # For the hosts that are reached over ssh. Their server is downloaded, and not installed.
    need openssh-client command -v ssh-keygen
    need libwrap0 library libwrap.so.0
    need procps command -v pgrep
elif [ "$1" = full ]; then
    # The released crates, to which the interface is compared, build with it.
    need librdmacm-dev header rdma/rdma_cma.h
    need buildah command -v buildah
    need podman command -v podman
    need runc command -v runc
    need debootstrap test -x /usr/sbin/debootstrap
    need slurmctld test -x /usr/sbin/slurmctld
    need slurmd test -x /usr/sbin/slurmd
    need slurm-client command -v srun
    from_conda_forge bazel bazel=7.7.1 bazel
    from_conda_forge buildifier buildifier buildifier
    from_conda_forge docker-compose docker-compose compose
    from_conda_forge "$CACHE/openmpi5/bin/mpirun" openmpi=5 openmpi5
elif [ "$1" = bench ]; then
    need iperf3 command -v iperf3
fi

if [ ${#missing[@]} -gt 0 ]; then
    as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    echo "Installing ${missing[*]}"
    if ! { command -v apt-get > /dev/null && "${as_root[@]}" apt-get update -qq &&
        "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
            "${missing[@]}" > /dev/null; }; then
        echo "Please install these, by their names in Debian: ${missing[*]}" >&2
        exit 1
    fi
fi

command -v cargo > /dev/null || { echo "Please install Rust 1.88 or later: https://rustup.rs" >&2; exit 1; }
if [ "$1" = full ] && ! command -v cargo-fuzz > /dev/null; then
    cargo install --quiet --locked --root "$CACHE/fuzz" cargo-fuzz
fi
if [ "$1" = full ] && ! command -v cargo-semver-checks > /dev/null; then
    cargo install --quiet --locked --root "$CACHE/semver" cargo-semver-checks
fi
