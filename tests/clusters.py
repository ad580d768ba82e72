"""Real TensorFlow tasks in processes of their own, and what they say of the bytes that they moved."""

import contextlib
import ctypes
import errno
import functools
import os
import platform
import struct

import tensorflow as tf

import forks
import tfwire
from tfwire import _tasks

PS, WORKER = "/job:ps/replica:0/task:0", "/job:worker/replica:0/task:0"
# With the transport that must carry the bytes, on one machine.
PROTOCOLS = {"grpc+wire": "shm"} | {f"grpc+{name}": name for name in ("shm", "tcp", "zmq", "ucx", "mpi")}


@contextlib.contextmanager
def cluster(protocol, variables=None, anew=False, **jobs):
    """Starts the tasks of `jobs` in order. `protocol` and `variables` may be lists, one for each."""
    spec = _tasks.local_cluster(**jobs)
    roles = [(job, index) for job, count in jobs.items() for index in range(count)]
    protocols, variables = (
        it if isinstance(it, list) else [it] * len(roles) for it in (protocol, variables or {})
    )
    environments = [
        _tasks.tf_config(spec, *role, protocol) | extra
        for role, protocol, extra in zip(roles, protocols, variables, strict=True)
    ]
    with forks.launch(environments, "grpc+mpi" in protocols, anew) as tasks:
        yield tasks


def on_all(tasks, function, *arguments):
    for task in tasks:
        task.start(function, *arguments)
    return _tasks.results(tasks)


# The rest runs in the tasks.


def resolver():
    """The task's cluster. A task on "grpc" is stock: it never loads tfwire's shim."""
    found = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if found.rpc_layer != "grpc":
        tfwire.register()
    return found


@functools.cache
def server():
    task = resolver()
    config = tf.compat.v1.ConfigProto(
        experimental={"collective_group_leader": os.environ.get("GROUP_LEADER", "")}
    )
    return tf.distribute.Server(task.cluster_spec(), task.task_type, task.task_id, task.rpc_layer, config)


def serve():
    server()


@contextlib.contextmanager
def session(target=None):
    """A session on a new graph, which runs as it is written: nothing is folded or moved."""
    config = tf.compat.v1.ConfigProto(isolate_session_state=True)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    with tf.Graph().as_default(), tf.compat.v1.Session(target or server().target, config=config) as opened:
        yield opened


def across(make, source=PS, target=WORKER):
    """What `make` makes on one device, as it arrives on another."""
    with tf.device(source):
        made = tf.identity(make())
    with tf.device(target):
        return tf.identity(made)


def received():
    """The transports that have delivered tensors to this task, with their bytes."""
    return {name: it["bytes_received"] for name, it in tfwire.stats().items() if it["tensors_received"]}


def profiled(folder, step):
    """The events that TensorFlow's profiler records during a call."""
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    with tf.profiler.experimental.Profile(str(folder)):
        step()
    space = xplane_pb2.XSpace.FromString(next(folder.rglob("*.xplane.pb")).read_bytes())

    def value(plane, stat):
        kind = stat.WhichOneof("value")
        return plane.stat_metadata[stat.ref_value].name if kind == "ref_value" else getattr(stat, kind)

    return [
        {"event": plane.event_metadata[event.metadata_id].name}
        | {plane.stat_metadata[it.metadata_id].name: value(plane, it) for it in event.stats}
        for plane in space.planes
        for line in plane.lines
        for event in line.events
    ]


def error_of(function, *arguments):
    """The name and text of the error that a call raises."""
    try:
        function(*arguments)
    except Exception as error:
        return type(error).__name__, str(error)
    raise AssertionError("the call succeeded")


def deny_cross_process_reads():
    """Has process_vm_readv fail in every thread, as it does under Docker's and Ubuntu's defaults."""
    process_vm_readv, seccomp = {"x86_64": (310, 317), "aarch64": (270, 277)}[platform.machine()]
    load_number, jump_if_equal, answer, fail_with, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    instructions = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, process_vm_readv),
        (answer, 0, 0, fail_with | errno.EPERM),
        (answer, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *it) for it in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    libc, no_new_privileges, set_filter, all_threads = ctypes.CDLL(None), 38, 1, 1
    assert libc.prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert libc.syscall(seccomp, set_filter, all_threads, program) == 0
