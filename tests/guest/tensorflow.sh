#!/usr/bin/env bash
# Runs TensorFlow on grpc+verbs in the Soft-RoCE guest. It takes minutes, most of them to import.
#
#   tensorflow.sh PYTHON
#
# PYTHON has TensorFlow, and tfwire with its verbs plug-in.
set -euo pipefail

[ $# = 1 ] || { echo "usage: $0 PYTHON" >&2; exit 2; }
python=$1
here=$(dirname "$(realpath "$0")")

# Out here, since the guest would compile the shim for an hour and then throw it away.
"$python" -m tfwire build

export RDMA_VM_CPUS=1 RDMA_VM_CPU=Haswell-v4 RDMA_VM_MEM=4096 RDMA_VM_TIMEOUT=${RDMA_VM_TIMEOUT:-1200}
export RDMA_VM_ENV="TFWIRE_CACHE_DIR TFWIRE_LOG XDG_CACHE_HOME" TFWIRE_LOG=info
exec "$here/../rigs/rdma-vm.sh" "$python" -u "$here/tensorflow_on_verbs.py"
