"""Lookups, and the arguments of tables."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tfwire
import tfwire.collectives as hvd
import tfwire.embedding as sok
from clusters import error_of
from tables import (
    KINDS,
    ROWS,
    WHOLE,
    assert_close,
    new_table,
    own_ids,
    own_rows,
)

tf1 = tf.compat.v1


def worked_example():
    table = sok.Variable(np.arange(51).reshape(17, 3))
    ids = tf.ragged.constant([[1, 1], [3, 4, 5]], tf.int32)
    with tf.GradientTape() as tape:
        found = sok.lookup_sparse(table, ids.to_sparse(), combiners="sum")
    assert found.numpy().tolist() == [[6, 8, 10], [36, 39, 42]]
    for arguments in [(None, ["sum"]), (["Sum"],), ([3], ["SUM"]), ([ids * 0 + 1], ["sum"])]:
        assert np.array_equal(sok.lookup_sparse([table], [ids], *arguments)[0], found)
    assert_close(sok.lookup_sparse(table, ids), [[3, 4, 5], [12, 13, 14]])
    assert sok.filter_variables([dense := tf.Variable(1), table]) == ([table], [dense])
    assert (table.global_shape, table.num_gpus, table.target_gpu, table.key_map(7)) == ((17, 3), 2, -1, 3)
    gradient = tape.gradient(found, table)
    return table.shape[0], dict(zip(gradient.indices.numpy(), gradient.values.numpy()[:, 0], strict=True))


def test_the_worked_example_in_every_form_of_the_call(ranks):
    assert ranks(2)(worked_example) == [(9, {2: 2}), (8, {0: 4, 1: 2, 2: 2})]


def look_up_densely(kind):
    table, ids = new_table(kind), np.random.default_rng(hvd.rank()).integers(0, ROWS, (2 * hvd.rank(), 7))
    with tf.GradientTape() as tape:  # Outside the function, and so with a function for the way back.
        found = tf.function(sok.all2all_dense_embedding)(table, ids)
    assert np.array_equal(found, WHOLE[ids])
    sok.SGD(1).apply_gradients([(tape.gradient(found, table), table)])
    uses = np.bincount(hvd.allgather(ids.ravel()), minlength=ROWS)[:, None]
    assert_close(own_rows(table), (WHOLE - uses)[own_ids(table)])


@pytest.mark.parametrize("kind", KINDS)
def test_dense_ids_give_their_rows(ranks, kind):
    ranks(3)(look_up_densely, kind)


def bytes_sent_for(ids):
    table = sok.Variable(shape=[30_000, 64], initializer="ones")
    before = tfwire.stats()["shm"]["bytes_received"]
    hvd.barrier()
    assert np.all(sok.lookup_sparse(table, ids if hvd.rank() == 1 else ids[:0]) == 1)
    return tfwire.stats()["shm"]["bytes_received"] - before


def test_ids_go_only_to_their_owners_and_few_vectors_come_back(ranks):
    run, of_rank_2 = ranks(3), np.arange(2, 30_000, 3)
    bystander, asker, owner = run(bytes_sent_for, of_rank_2.reshape(10, 1000))
    assert bystander < 3000 and owner > 20_000
    assert asker < 10 * 256 + 3000, "the owner pools"
    _, asker, owner = run(bytes_sent_for, of_rank_2[:, None] % 30)
    assert asker < 10 * 256 + 3000 and owner < 3000, "a repeated id travels once"


def misuse(case):
    table = sok.Variable(WHOLE, name="words")
    ids, weights, is_odd = tf.ragged.constant([[1], [2, 3]], tf.int64), None, hvd.rank() == 1
    look_up = tf.function(sok.lookup_sparse) if case == "too high" else sok.lookup_sparse
    if is_odd and case in ("too high", "negative"):
        ids = ids.with_values([1, 2, ROWS if case == "too high" else -4])
    if is_odd and case == "weights":
        weights = tf.ragged.constant([[1.0], [2.0]])
    if is_odd and case == "order":
        ids = tf.SparseTensor([[1, 0], [0, 0]], [1, 2], [2, 1])
    if is_odd and case == "shape":
        table = sok.Variable(WHOLE[:50], name="words")
    if is_odd and case == "another job":
        table = sok.Variable(WHOLE, name="words", num_gpus=2)
    error = error_of(look_up, table, ids, weights)
    assert np.array_equal(sok.all2all_dense_embedding(new_table("dynamic", name="next"), [3]), WHOLE[[3]])
    return error


@pytest.mark.parametrize(
    ("case", "kind", "words"),
    [
        ("too high", "InvalidArgumentError", 'table "words:0": id 101 is not in [0, 101) (at rank 1)'),
        ("negative", "InvalidArgumentError", 'table "words:0": id -4 is not in [0, 101) (at rank 1)'),
        ("weights", "InvalidArgumentError", "2 weights for 3 ids"),
        ("order", "InvalidArgumentError", "out of order"),
        ("shape", "FailedPreconditionError", 'rank 1 has "words:0" (50 x 5, distributed)'),
        ("another job", "FailedPreconditionError", "made in another job"),
    ],
)
def test_one_ranks_mistake_is_an_error_at_all_and_the_group_goes_on(ranks, case, kind, words):
    for found, message in ranks(3)(misuse, case):
        assert found == kind and words in message


def refuse_bad_arguments():
    table, ids, adam = sok.DynamicVariable(2), tf.ragged.constant([[1]]), keras.optimizers.Adam
    slices = [(tf.IndexedSlices(tf.ones([1, 2]), tf.constant([1])), table)]
    for words, call in {
        "localized:K": lambda: sok.Variable(WHOLE, mode="local"),
        "on rank 4": lambda: sok.Variable(WHOLE, mode="localized:4"),
        "rows and their length": lambda: sok.Variable([1.0, 2.0]),
        "shape and an initializer": lambda: sok.Variable(shape=[3, 3]),
        "float32": lambda: sok.Variable(WHOLE, dtype=tf.float64),
        'initializer "glorot"': lambda: sok.DynamicVariable(2, "glorot"),
        "at least 1": lambda: sok.DynamicVariable(0),
        "no argument 'capacity'": lambda: sok.DynamicVariable(2, capacity=3),
        "no dense value": table.numpy,
        "IndexedSlices": lambda: table.scatter_add(tf.ones([1, 2])),
        "do not make 2 rows": lambda: sok.assign(table, [1, 2], [[1.0, 2.0]]),
        "not in [-2147483648": lambda: sok.lookup_sparse(
            sok.DynamicVariable(2, key_type="int32"), ids.with_values([1 << 40])
        ),
        "not 'max'": lambda: sok.lookup_sparse(table, ids, combiners="max"),
        "2 sp_weights": lambda: sok.lookup_sparse([table], [ids], [ids, ids]),
        "ids are integers": lambda: sok.lookup_sparse(table, tf.ones([1, 1])),
        "expected a Variable": lambda: sok.lookup_sparse(tf.Variable(WHOLE), ids),
        "jit_compile=False": tf.function(lambda: sok.lookup_sparse(table, ids), jit_compile=True),
        "use_ema": lambda: sok.OptimizerWrapper(adam(use_ema=True)),
        "one constant": lambda: sok.OptimizerWrapper(keras.optimizers.Adafactor()).apply_gradients(slices),
        "global_clipnorm": lambda: hvd.DistributedOptimizer(
            tf_keras.optimizers.Adam(global_clipnorm=1)
        ).apply_gradients(slices),
        "set already": lambda: sok.set_comm_tool("horovod"),
        "not 'nccl'": lambda: sok.init("nccl"),
    }.items():
        assert words in (message := error_of(call)[1]), message


def test_bad_arguments_are_refused_by_name(ranks):
    ranks(1)(refuse_bad_arguments)


def communicate():
    comm, rank = sok.communication, hvd.rank()
    assert (comm.rank(), comm.global_gpu_id(), comm.local_rank(), comm.id_in_rank()) == (rank, rank, rank, 0)
    assert (comm.num_ranks(), comm.num_gpus(), comm.num_gpu_per_rank()) == (2, 2, 1)
    assert [float(comm.allreduce(rank + 1.0, op)) for op in ("sum", "average", "max", "min")] == [
        3,
        1.5,
        2,
        1,
    ]
    assert comm.allgather([rank]).numpy().tolist() == [0, 1] and int(comm.broadcast(rank, 1)) == 1
    return [it.numpy().tolist() for it in comm.alltoall(tf.range(3) + 10 * rank, [1, 2])]


def test_the_communication_module(ranks):
    assert ranks(2)(communicate) == [[[0, 10], [1, 1]], [[1, 2, 11, 12], [2, 2]]]


def first_rows():
    tables = [sok.Variable(shape=[ROWS, 8], initializer="random", seed=3), sok.DynamicVariable(8, seed=3)]
    tables += [sok.Variable(shape=[ROWS, 8], initializer=keras.initializers.Constant(2))]
    return [sok.all2all_dense_embedding(it, np.arange(ROWS)).numpy() for it in tables]


def test_a_seed_gives_the_same_table_on_any_number_of_ranks(ranks):
    (static, dynamic, constant), of_three = ranks(1)(first_rows)[0], ranks(3)(first_rows)[2]
    assert np.array_equal(static, dynamic) and np.array_equal([static, dynamic, constant], of_three)
    assert np.all(constant == 2) and np.abs(static).max() <= 0.05 and 0.026 < static.std() < 0.032


def test_a_dynamic_table_needs_no_group_and_evicts_with_its_slots():
    table = sok.DynamicVariable(2, "13", key_type=tf.int32, max_capacity=3)
    assert table.shape.as_list() == [None, 2] and sok.export(tf.Variable(1)) is None
    sok.assign(table, [1, 2], [[1, 1], [2, 2]])
    table.scatter_add(tf.IndexedSlices(tf.ones([3, 2]), tf.constant([2, 2, 5])))
    assert own_rows(table).tolist() == [[1, 1], [4, 4]] and table.size.numpy().tolist() == [2, 2]
    optimizer = sok.OptimizerWrapper(keras.optimizers.Adagrad(initial_accumulator_value=0.5))
    optimizer.apply_gradients([(tf.IndexedSlices(tf.ones([2, 2]), tf.constant([2, 1])), table)])
    assert table.sparse_read([3, 4, 1, 2]).numpy()[[0, 3]].tolist() == [[13, 13], [13, 13]]
    keys, sums = (it.numpy() for it in sok.export(optimizer.get_slot(table, "accumulator")))
    assert keys.dtype == "int32" and dict(zip(keys, sums[:, 0], strict=True)) == {1: 1.5, 2: 0.5, 4: 0.5}


def test_a_dynamic_table_has_the_attributes_and_scatters_of_sok():
    table = sok.DynamicVariable(2, var_type="hybrid", max_capacity=8)
    assert (table.handle_dtype, table.backend_type, table.config_dict) == (
        tf.float32,
        "hybrid",
        {"max_capacity": 8},
    )
    sok.assign(table, [1, 2], [[1, 1], [2, 2]])
    table.scatter_update(tf.IndexedSlices(tf.fill([2, 2], 7.0), tf.constant([2, 5])))
    table.scatter_sub(tf.IndexedSlices(tf.ones([1, 2]), tf.constant([1])))
    assert own_rows(table).tolist() == [[0, 0], [7, 7]]


def test_a_graph_that_outlives_its_dynamic_table_gets_an_error():
    with tf.Graph().as_default(), tf1.Session() as session:
        rows = sok.DynamicVariable(2).sparse_read([1])
        for collection in (tf1.GraphKeys.GLOBAL_VARIABLES, tf1.GraphKeys.TRAINABLE_VARIABLES):
            session.graph.clear_collection(collection)
        gc.collect()
        with pytest.raises(tf.errors.NotFoundError, match="has been freed"):
            session.run(rows)
