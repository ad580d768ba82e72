"""TensorFlow's own collective ops run on tfwire's algorithms where all members can, with the same bits."""

import functools
import hashlib

import numpy as np
import pytest
import tensorflow as tf

from clusters import cluster, error_of, on_all, received, resolver
from tfwire import _tasks

tf1 = tf.compat.v1
REDUCTIONS = [("Add", "Id"), ("Add", "Div"), ("Mul", "Id"), ("Min", "Id"), ("Max", "Id"), ("Max", "Div")]


def noise(rank, length, dtype):
    return tf.cast(np.random.default_rng([rank, length]).normal(size=length, scale=3), dtype)


def run_every_op(cpus=1):
    """The digest of many collectives' results, whether tfwire's algorithms ran, and on what transports."""
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * cpus
    )
    task = resolver()
    tf.distribute.MultiWorkerMirroredStrategy(task)
    size, keys, digest = 3 * cpus, iter(range(1000, 1 << 30)), hashlib.sha256()

    # Without these, tf.function runs a task's ops one after the other.
    tokens = []
    for cpu in range(cpus):
        with tf.device(f"/job:worker/task:{task.task_id}/cpu:{cpu}"):
            tokens.append(tf.Variable(0.0))

    def on_devices(op, make, **options):
        @tf.function(autograph=False)
        def run(key):
            results = []
            for cpu in range(cpus):
                with tf.device(f"/job:worker/task:{task.task_id}/cpu:{cpu}"):
                    inputs = make(task.task_id * cpus + cpu)
                    if "bcast" not in op.__name__:
                        inputs["ordering_token"] = [tokens[cpu].handle]
                    results.append(op(**inputs, group_size=size, group_key=77, instance_key=key, **options))
            return results

        for result in run(tf.constant(next(keys))):
            digest.update(repr(result.shape).encode() + result.numpy().tobytes())

    def reduce(make, merge="Add", final="Id"):
        on_devices(tf.raw_ops.CollectiveReduceV2, make, merge_op=merge, final_op=final)

    for length in [1, 48, 1001, 300_007]:
        for dtype in ["float32", "float16", "bfloat16", "float64", "int32", "int64"]:

            def make(rank, length=length, dtype=dtype):
                return {"input": noise(rank, length, dtype)}

            for merge, final in REDUCTIONS if dtype == "float32" else REDUCTIONS[1:2]:
                reduce(make, merge, final)
        on_devices(tf.raw_ops.CollectiveGatherV2, make)
        if cpus == 1 and task.task_id == 1:
            on_devices(tf.raw_ops.CollectiveBcastSendV2, make)
        elif cpus == 1:
            on_devices(tf.raw_ops.CollectiveBcastRecvV2, lambda _: {}, T=tf.int64, shape=[length])

    # For a small tensor, tfwire's algorithm fetches each other member's whole. TensorFlow's takes less.
    before = sum(received().values())
    reduce(lambda _: {"input": tf.ones(1000)})
    is_ours = sum(received().values()) - before >= 2 * 4000
    return digest.hexdigest(), is_ours, sorted(received())


@functools.cache
def outcomes(*protocols, cpus=1, **variables):
    """`variables` are for the last worker."""
    with cluster(list(protocols), [{}, {}, variables], worker=3) as workers:
        return list(zip(*on_all(workers, run_every_op, cpus), strict=True))


def test_three_workers_get_tensorflows_bits_from_tfwires_algorithms():
    digests, are_ours, carriers = outcomes(*["grpc+wire"] * 3)
    assert (digests, are_ours, carriers) == (outcomes(*["grpc"] * 3)[0], (True,) * 3, (["shm"],) * 3)


@pytest.mark.parametrize(
    ("protocols", "variables"),
    [
        (["grpc+wire", "grpc+wire", "grpc"], {}),
        # It can reach the others, but they find its port closed, as behind a firewall.
        (["grpc+wire"] * 3, {"TFWIRE_PUBLIC_ADDRESS": _tasks.local_cluster(closed=1)["closed"][0]}),
    ],
)
def test_one_member_out_of_reach_leaves_all_with_tensorflows_algorithms(protocols, variables):
    digests, are_ours, carriers = outcomes(*protocols, **variables)
    assert (digests, are_ours) == (outcomes(*["grpc"] * 3)[0], (False,) * 3)
    assert "grpc" in carriers[0] and "shm" in carriers[1]


def test_several_devices_in_a_task_use_tensorflows_algorithms_over_tfwire():
    digests, are_ours, carriers = outcomes(*["grpc+wire"] * 3, cpus=2)
    assert (len(set(digests)), are_ours, carriers) == (1, (False,) * 3, (["shm"],) * 3)


def reduce_wrongly(how):
    strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver())
    index = resolver().task_id

    def reduce(length, seconds=0):
        options = tf.distribute.experimental.CommunicationOptions(timeout_seconds=seconds)
        return strategy.run(
            lambda: tf.distribute.get_replica_context().all_reduce("sum", tf.ones(length), options)
        )

    reduce(1)
    if how == "shape":
        return error_of(reduce, 2 + index)
    return error_of(reduce, 1, 0.5) if index == 1 else None


def test_a_mismatch_is_shown_to_both_workers():
    with cluster("grpc+wire", worker=2) as workers:
        for _, message in on_all(workers, reduce_wrongly, "shape"):
            assert "float32[2] on /job:worker/replica:0/task:0; allreduce (sum) of float32[3] on" in message


def test_tensorflows_timeout_holds():
    with cluster("grpc+wire", worker=2) as workers:
        assert on_all(workers, reduce_wrongly, "alone")[1][0] == "DeadlineExceededError"


def reduce_in_a_session():
    """Grappler merges these into one collective, whose output must stay in the memory that it gave it."""
    config = tf1.ConfigProto(device_filters=[f"/job:worker/task:{resolver().task_id}"])
    config.experimental.collective_group_leader = "/job:worker/replica:0/task:0"
    rewrites = config.graph_options.rewrite_options
    rewrites.arithmetic_optimization = rewrites.OFF
    rewrites.scoped_allocator_optimization = rewrites.ON
    rewrites.scoped_allocator_opts.enable_op.append("CollectiveReduce")
    task = resolver()
    target = tf.distribute.Server(task.cluster_spec(), "worker", task.task_id, task.rpc_layer, config).target
    with tf.Graph().as_default(), tf.device(f"/job:worker/task:{task.task_id}/cpu:0"):
        scalar = tf1.placeholder(tf.float32, [])
        # Grappler does not trust the shape of what is fed.
        x = tf.fill([100], scalar)
        group = {"group_size": 2, "group_key": 1, "merge_op": "Add", "final_op": "Id", "subdiv_offsets": [0]}
        sums = [
            tf.raw_ops.CollectiveReduce(input=x * (key + 2), instance_key=key, **group) + 1
            for key in range(3)
        ]
        options, metadata = tf1.RunOptions(output_partition_graphs=True), tf1.RunMetadata()
        options.experimental.collective_graph_key = 1
        with tf1.Session(target, config=config) as session:
            found = [session.run(sums, {scalar: step}, options, metadata) for step in range(3)]
    ops = {node.op for graph in metadata.partition_graphs for node in graph.node}
    return np.array(found)[:, :, -1].tolist(), "_ScopedAllocatorSplit" in ops, list(received())


def test_the_first_version_of_the_ops_in_a_session():
    with cluster("grpc+wire", worker=2) as workers:
        assert (
            on_all(workers, reduce_in_a_session) == [([[1, 1, 1], [5, 7, 9], [9, 13, 17]], True, ["shm"])] * 2
        )
