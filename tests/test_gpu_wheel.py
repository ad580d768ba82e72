"""TensorFlow's GPU wheel and the real NCCL, without a GPU. `make test-gpu-wheel` installs them and runs this.

The wheel makes its device on the stand-in driver. It allocates, copies and runs XLA there, but no kernel.
"""

import contextlib
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import gpus
import manual
import tfwire
from tfwire import _shim, _tasks

PACKAGES = ("nccl", "cuda_runtime", "cuda_nvcc")
SHIMS = manual.CACHE / "shims-of-the-gpu-wheel"
C_TYPES = {"c_int": "int", "c_uint": "unsigned", "c_char": "char", "c_void": "void", "usize": "size_t"}


def package(name):
    return _shim.TensorFlow.find().folder.parent / "nvidia" / name


HAS_PACKAGES = all(package(name).exists() for name in PACKAGES)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not HAS_PACKAGES, reason="it is for `make test-gpu-wheel`"),
]


def in_c(rust):
    if pointer := re.fullmatch(r"\*(const|mut) (.*)", rust):
        return f"{in_c(pointer[2])}{' const' * (pointer[1] == 'const')}*"
    if array := re.fullmatch(r"\[u8; (\d+)\]", rust):
        return f"char[{array[1]}]"
    return C_TYPES.get(rust, rust)


def test_every_declaration_of_nccl_matches_its_header(tmp_path):
    source = (gpus.ROOT / "transports/cuda/src/nccl/sys.rs").read_text()
    claims = [f"{name} == {value}" for name, value in re.findall(r"const (\w+): \w+ = ([-\w]+);", source)]
    claims += [
        f"sizeof({name}) == sizeof({in_c(it)})" for name, it in re.findall(r"type (\w+) = (.*);", source)
    ]
    functions = re.findall(r"fn (nccl\w+)\(([^)]*)\) -> ([^;]+);", source)
    for name, arguments, result in functions:
        types = ", ".join(in_c(it.strip()) for it in arguments.split(",") if it.strip())
        claims.append(f"std::is_same_v<decltype({name}), {in_c(result)}({types})>")
    structs = []
    for name, body in re.findall(r"struct (nccl\w+) \{(.*?)\}", source, re.DOTALL):
        fields = re.findall(r"(\w+): (.*),", body)
        members = " ".join(f"std::remove_cv_t<{in_c(kind)}> {field};" for field, kind in fields)
        structs.append(f"struct our_{name} {{ {members} }};")
        for field, kind in fields:
            claims.append(f"offsetof({name}, {field}) == offsetof(our_{name}, {field})")
            claims.append(f"std::is_same_v<decltype({name}::{field}), {in_c(kind)}>")
    claims.append("sizeof(ncclUniqueId) == sizeof(our_ncclUniqueId)")
    # What `tfwire check` passes to the driver.
    claims += ["sizeof(CUmemAllocationProp) == 32", "offsetof(CUmemAllocationProp, location) == 8"]
    claims += ["sizeof(CUmemAccessDesc) == 12", "CU_MEM_ACCESS_FLAGS_PROT_READWRITE == 3"]
    lines = [f"#include <{header}>" for header in ("cstddef", "type_traits", "cuda.h", "nccl.h")]
    (tmp_path / "claims.cc").write_text(
        "\n".join([*lines, *structs, *(f"static_assert({it});" for it in claims)])
    )
    # nccl.h uses nothing of these, and they need a further package.
    for name in ("fp16", "bf16", "fp8"):
        (tmp_path / f"cuda_{name}.h").touch()
    includes = [f"-I{tmp_path}", *(f"-I{package(name)}/include" for name in PACKAGES)]
    subprocess.run(["c++", "-std=c++17", "-fsyntax-only", *includes, tmp_path / "claims.cc"], check=True)
    assert (len(functions), len(structs)) == (source.count("fn nccl"), 2) and len(claims) > 50


def run_tfwire(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, "-m", "tfwire", *arguments], env=os.environ | variables, stdout=subprocess.PIPE
    )
    return json.loads(done.stdout)


def test_the_nccl_from_pip_is_found_and_has_every_function():
    header = (package("nccl") / "include/nccl.h").read_text()
    version = ".".join(
        re.search(rf"#define NCCL_{it} (\d+)", header)[1] for it in ("MAJOR", "MINOR", "PATCH")
    )
    library = str(package("nccl") / "lib/libnccl.so.2")
    assert run_tfwire("info", "--json")["nccl"] == {
        "usable": True,
        "reason": None,
        "version": version,
        "library": library,
    }


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    """With a shim that is compiled against this wheel."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXXFLAGS", "-Werror")
        patch.setattr(_shim, "find", lambda _: None)
        _shim.build(_shim.TensorFlow.find(), SHIMS)
    found = gpus.variables(tmp_path_factory.mktemp("gpu"), "one GPU", names=gpus.TENSORFLOWS_NAMES)
    return found | {"TFWIRE_CACHE_DIR": str(SHIMS)}


@contextlib.contextmanager
def job(variables, size):
    with gpus.job(variables, size) as tasks:
        gpus.on_all(tasks, init)
        yield tasks


@pytest.fixture(scope="module")
def ranks(variables):
    with job(variables, 3) as tasks:
        yield tasks


def init():
    global tf, hvd
    import tensorflow as tf

    import tfwire.collectives as hvd

    hvd.init()


def on(device, values, dtype="float32"):
    with tf.device(device):
        return tf.identity(tf.constant(np.array(values, dtype)))


def gpu_bytes():
    stats = tfwire.stats()["collectives"]
    return np.array([stats["device_bytes_direct"], stats["device_bytes_staged"]])


def kernels():
    from tensorflow.python.framework import kernels

    found = kernels.get_registered_kernels_for_op("TfwireCollective").kernel
    return sorted(it.device_type for it in found), hvd.cuda_built(), hvd.nccl_built()


def test_the_shim_loads_beside_the_wheel_and_registers_its_kernels(ranks):
    assert ranks[0].call(kernels) == (["CPU", "GPU", "XLA_CPU_JIT", "XLA_GPU_JIT"], True, True)


def test_check_passes_with_the_shim_of_the_cache(variables):
    """After `make test` that was compiled against the CPU's wheel, as those are that tfwire ships."""
    others = {name: value for name, value in variables.items() if name != "TFWIRE_CACHE_DIR"}
    rows = run_tfwire("check", "-n", "3", "--transports", "shm", "--json", **others)
    found = [
        (it["check"], it["result"], it["detail"].partition(" ")[2])
        for it in rows
        if it["part"] == "TensorFlow"
    ]
    assert found == [(mode, "ok", "on the GPU by NCCL") for mode in ("eager", "graph", "XLA")]


def uneven_collectives(is_in_graph):
    rank, before = hvd.rank(), gpu_bytes()

    def collectives(rows, floats, numbers, flags):
        dealt, counts = hvd.alltoall(rows, splits=[rank, 0, 0])
        totals = hvd.grouped_allreduce([floats, numbers], op=hvd.Sum)
        return [hvd.allgather(rows), dealt, *totals, *hvd.grouped_allgather([flags, floats])], counts

    inputs = [
        (np.full((rank, 2), rank), "float32"),
        ([rank], "float16"),
        ([rank], "int32"),
        ([rank == 1], "bool"),
    ]
    inputs = [on("GPU:0", *it) for it in inputs]
    results, counts = (tf.function(collectives) if is_in_graph else collectives)(*inputs)
    devices = {it.backing_device[-5:] for it in results if it.dtype.is_floating}
    return [it.numpy().tolist() for it in results], counts.numpy().tolist(), devices, gpu_bytes() > before


@pytest.mark.parametrize("is_in_graph", [False, True])
def test_outputs_whose_size_depends_on_the_ranks_are_allocated_on_the_gpu(ranks, is_in_graph):
    rows = [[1, 1], [2, 2], [2, 2]]
    for rank, (results, counts, devices, ways) in enumerate(
        gpus.on_all(ranks, uneven_collectives, is_in_graph)
    ):
        assert results == [rows, rows if rank == 0 else [], [3], [3], [False, True, False], [0, 1, 2]]
        assert (counts, devices, list(ways)) == (
            [0, 1, 2] if rank == 0 else [0, 0, 0],
            {"GPU:0"},
            [True, False],
        )


def reduce_with_rank_1_on_the_cpu():
    before, x = gpu_bytes(), on("CPU:0" if hvd.rank() == 1 else "GPU:0", [hvd.rank()])
    total = hvd.allreduce(x, op=hvd.Sum)
    return total.numpy().tolist(), total.backing_device[-5:], list(gpu_bytes() - before)


def test_ranks_need_not_agree_on_the_device(ranks):
    staged = ([3], "GPU:0", [0, 4])
    assert gpus.on_all(ranks, reduce_with_rank_1_on_the_cpu) == [staged, ([3], "CPU:0", [0, 0]), staged]


def under_xla():
    from tfwire.collectives import _kernel

    @tf.function(jit_compile=True)
    def step(x):
        _kernel.compare("gradients", "w", "w", "they differ", ())
        hvd.barrier()
        return hvd.grouped_allreduce([x, x]), hvd.rank_op(), hvd.size_op()

    with pytest.raises(tf.errors.FailedPreconditionError, match=r"float32\[2\] on rank 2"):
        step(on("GPU:0", [1] * (1 + hvd.rank() // 2)))
    before = gpu_bytes()
    means, rank, size = step(on("GPU:0", [3 * hvd.rank()] * 4))
    return [it.numpy().tolist() for it in means], int(rank), int(size), list(gpu_bytes() - before)


def test_xla_runs_each_kind_of_node_on_the_gpu_and_reports_a_mismatch(ranks):
    assert gpus.on_all(ranks, under_xla) == [([[3] * 4] * 2, rank, 3, [32, 0]) for rank in range(3)]


def fit():
    import keras

    model, x = keras.Sequential([keras.Input([1000]), keras.layers.PReLU()]), np.ones((12, 1000), "float32")
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
    model.fit(x, x, batch_size=4, shuffle=False, verbose=0)
    before = gpu_bytes()
    model.fit(x, x, batch_size=4, shuffle=False, verbose=0)
    return model.jit_compile, list(gpu_bytes() - before)


def test_keras_compiles_its_step_by_default_and_the_gradients_go_by_nccl(variables):
    """The weights mean nothing, since no kernel computes them."""
    switches = {"STAND_IN": variables["STAND_IN"] + ",kernels do nothing", "TFWIRE_CHECK_SYNC": "0"}
    switches["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"
    with job(variables | switches, 3) as tasks:
        assert gpus.on_all(tasks, fit) == [(True, [3 * 4000, 0])] * 3


def reduce_until_rank_2_is_lost(jit_compile):
    reduce, x = tf.function(lambda x: hvd.allreduce(x, name="w"), jit_compile=jit_compile), on("GPU:0", [1])
    reduce(x)
    gpus.die_in_the_next_kernel(hvd.rank(), victim=2)
    with pytest.raises(tf.errors.UnavailableError) as caught:
        reduce(x)
    return caught.value.message, gpus.count("communicators")


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_rank_that_dies_in_nccl_is_named(variables, jit_compile):
    with job(variables, 3) as tasks:
        tasks[2].start(reduce_until_rank_2_is_lost, jit_compile)
        for message, communicators in gpus.on_all(tasks[:2], reduce_until_rank_2_is_lost, jit_compile):
            assert re.search('allreduce .average. "w" failed: .*rank 2', message) and communicators == 0


def reduce_and_explain():
    total = hvd.allreduce(on("GPU:0", [1]), op=hvd.Sum).numpy().tolist()
    stats = tfwire.stats()["collectives"]
    return total, stats["gpu_path"], stats["gpu_path_detail"]


def test_the_real_nccl_refuses_the_stand_in_and_the_group_stages(variables):
    real = {"TFWIRE_NCCL_LIBRARY": str(package("nccl") / "lib/libnccl.so.2"), "NCCL_SOCKET_IFNAME": "lo"}
    with job(variables | real, 2) as tasks:
        for total, path, why in gpus.on_all(tasks, reduce_and_explain):
            assert (total, path) == (
                [2],
                "staged",
            ) and "rank 1, NCCL failed in starting: unhandled cuda" in why


def serve(cluster, index):
    global tf, server
    import tensorflow as tf

    tfwire.register()
    server = tf.distribute.Server(cluster, "worker", index, protocol="grpc+shm")


def pull_between_gpus():
    values = np.arange(3_000_000, dtype="float32")
    options = tf.compat.v1.ConfigProto()
    options.graph_options.rewrite_options.disable_meta_optimizer = True
    options.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    with tf.Graph().as_default():
        with tf.device("/job:worker/task:1/device:GPU:0"):
            source = tf.constant(values)
        with tf.device("/job:worker/task:0/device:GPU:0"):
            pulled = tf.identity(source)
        with tf.compat.v1.Session(server.target, config=options) as session:
            assert np.array_equal(session.run(pulled), values)
    counts = tfwire.stats()["shm"]
    return counts["device_bytes_direct"], counts["device_bytes_staged"]


def test_tensorflows_own_memory_goes_from_gpu_to_gpu_by_a_descriptor(variables):
    cluster = _tasks.local_cluster(worker=2)
    with gpus.job(variables, 2) as tasks:
        for index, task in enumerate(tasks):
            task.start(serve, cluster, index)
        _tasks.results(tasks)
        assert tasks[0].call(pull_between_gpus) == (12_000_000, 0)
        assert tasks[1].call(gpus.count, "exports") == 1
