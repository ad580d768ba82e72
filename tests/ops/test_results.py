"""The results of each op, and its options."""

import functools
import pickle
import threading

import numpy as np
import pytest
import tensorflow as tf

import tfwire
import tfwire.collectives as hvd
from clusters import error_of, received
from ops.values import assert_equal, of_all, values_of
from ranks import job

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
NUMPY = {hvd.Sum: np.add, hvd.Min: np.minimum, hvd.Max: np.maximum, hvd.Product: np.multiply}


def match_numpy():
    rank, size, before = hvd.rank(), hvd.size(), received()
    for dtype in INTEGERS + FLOATS:
        for shape in [(), (0, 3), (17, 5), (70_001,)]:
            all_values = of_all(shape, dtype)
            for op, ufunc in NUMPY.items():
                assert_equal(hvd.allreduce(all_values[rank], op=op), functools.reduce(ufunc, all_values))
            total = functools.reduce(np.add, all_values)
            assert_equal(hvd.allreduce(all_values[rank]), (total.astype(float) / size).astype(total.dtype))
    for dtype, rows in [("bool", 3), ("complex64", 10), ("float32", 100_003)]:
        all_values = of_all((rows, 2), dtype)
        assert_equal(hvd.broadcast(all_values[rank], size - 1), all_values[-1])
        unequal = [it[: rows * (index % 3) // 2] for index, it in enumerate(all_values)]
        assert_equal(hvd.allgather(unequal[rank]), np.concatenate(unequal))
        shares = [np.array_split(it, size) for it in all_values]
        dealt, counts = hvd.alltoall(all_values[rank], [len(it) for it in shares[rank]])
        assert_equal(dealt, np.concatenate([it[rank] for it in shares]))
        assert counts.numpy().tolist() == [len(it[rank]) for it in shares]
        if dtype != "bool":
            assert_equal(hvd.reducescatter(all_values[rank], op=hvd.Sum), sum(it[rank] for it in shares))
    assert_equal(hvd.alltoall(tf.fill([size], rank)), np.arange(size, dtype="int32"))
    tiny = np.float32([1e-42])
    assert_equal(hvd.allreduce(tiny, op=hvd.Sum), tiny * size)
    hvd.barrier()
    carriers = [name for name, count in received().items() if count != before.get(name)]
    return rank, size, hvd.local_rank(), hvd.local_size(), hvd.cross_size(), carriers


@pytest.mark.parametrize("size", range(1, 9))
def test_results_match_numpy(tasks, size):
    with job(tasks[:size]) as run:
        carriers = ["shm"] if size > 1 else []
        assert run(match_numpy) == [(rank, size, rank, size, 1, carriers) for rank in range(size)]


def bytes_of_a_large_sum(transport):
    before = received().get(transport, 0)
    assert_equal(hvd.allreduce(values_of(hvd.rank(), 1 << 20), op=hvd.Sum), sum(of_all(1 << 20)))
    return received()[transport] - before


@pytest.mark.parametrize("transport", ["tcp", "zmq", "ucx"])
def test_the_rpc_layer_names_the_transport(tasks, transport):
    with job(tasks[-2:], f"grpc+{transport}") as run:
        assert min(run(bytes_of_a_large_sum, transport)) >= 4 << 20


def use_the_options():
    rank, x = hvd.rank(), np.float32(1 + 2**-12)
    assert_equal(hvd.allreduce(x, compression=hvd.Compression.fp16), np.float32(1))
    assert_equal(hvd.allreduce(x, average=False), 3 * x)
    assert_equal(hvd.allreduce(2.0, op=hvd.Sum, prescale_factor=0.5, postscale_factor=10), np.float32(30))
    slices = tf.IndexedSlices(tf.fill([rank, 2], 3.0), tf.range(rank), tf.constant([4, 2]))
    for reduce in (hvd.allreduce, tf.function(hvd.allreduce)):
        assert_equal(tf.convert_to_tensor(reduce(slices)), np.float32([[2, 2], [1, 1], [0, 0], [0, 0]]))
    mixed = hvd.grouped_allreduce([tf.Variable(rank), slices, [1.5]], op=hvd.Sum)
    assert (int(mixed[0]), mixed[1].indices.numpy().tolist(), float(mixed[2][0])) == (3, [0, 0, 1], 4.5)
    assert hvd.grouped_allreduce([]) == []

    variables = [tf.Variable(rank), tf.keras.Variable([float(rank)]), tf.Variable(rank == 1)]
    tf.function(lambda: hvd.broadcast_variables(variables, 1))()
    assert [np.asarray(it).tolist() for it in variables] == [1, [1.0], True]
    assert hvd.broadcast_object({"from": rank}, root_rank=2) == {"from": 2}
    assert hvd.allgather_object("x" * rank) == ["", "x", "xx"]
    with pytest.raises(pickle.PicklingError, match="rank 1 cannot pickle"):
        hvd.allgather_object(threading.Lock() if rank == 1 else None)

    assert "has not been added" in error_of(hvd.barrier, hvd.ProcessSet([0, 2]))[1]
    odd = hvd.add_process_set([2, 0])
    assert (odd.size(), odd.rank(), odd.included()) == (2, [0, -1, 1][rank], rank != 1)
    if odd.included():
        assert hvd.allgather([rank], process_set=odd).numpy().tolist() == [0, 2]
        assert int(hvd.broadcast(rank, 2, process_set=odd)) == 2
        assert float(hvd.allreduce(float(rank), process_set=odd)) == 1
    else:
        assert "rank 1 is not in the subset [0, 2]" in error_of(lambda: hvd.barrier(odd))[1]

    averages = [float(hvd.allreduce(3.0)) for _ in range(rank)]
    return averages, int(hvd.join())


def test_horovods_options_objects_subsets_and_join(three):
    assert three(use_the_options) == [([], 2), ([2.0], 2), ([2.0, 1.0], 2)]


def reduce_into_a_constant():
    one = tf.constant(1.0)
    message = error_of(tfwire.Group().all_reduce, one, one)[1]
    return message, float(tfwire.Group().all_reduce(one)), float(tf.constant(1.0))


def test_a_group_reads_a_tensor_and_never_writes_one(three):
    assert three(reduce_into_a_constant) == [("out is read-only", 3, 1)] * 3
