"""Sharded tables give what stock TensorFlow gives with whole ones, and fail clearly when they cannot.

The rank processes are shared by all cases, which is why dumps, checkpoints and Keras are here too.
"""

import functools
import gc
import itertools
import os
import shutil
import signal
import struct
import subprocess
import sys
import time
import traceback
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfwire
import tfwire.collectives as hvd
import tfwire.embedding as sok
from clusters import error_of
from ranks import job, processes
from tables import (
    COMBINERS,
    DIMENSION,
    FAMILIES,
    KINDS,
    ROWS,
    SIGNATURE,
    STEPS,
    WHOLE,
    assert_close,
    batch,
    new_optimizer,
    new_table,
    own_batch,
    own_ids,
    own_rows,
    own_samples,
    reference,
    trainer,
)
from tfwire.embedding import _dynamic, _static

tf1 = tf.compat.v1
ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def tasks():
    with processes(3) as started:
        yield started


@pytest.fixture
def ranks(tasks):
    """Forms a job of so many ranks, and gives a function that calls another at all of them."""

    def form(size):
        with job(tasks[:size]) as run_at_all:
            run_at_all(start_afresh)

        def run(*call):
            results, failures = zip(*run_at_all(attempt, *call), strict=True)
            assert not any(failures), "\n".join(filter(None, failures))
            return list(results)

        return run

    return form


def start_afresh():
    """Default names count up, and these processes have been in different jobs."""
    _static._numbers, _dynamic._numbers = itertools.count(), itertools.count()
    keras.backend.clear_session(free_memory=False)
    sok.init()


def attempt(function, *arguments):
    """A rank that fails leaves, so that the others end too and all are fit for the next case."""
    try:
        return function(*arguments), None
    except BaseException:
        hvd.shutdown()
        return None, traceback.format_exc()


# Training


def train(kinds, make_optimizer, expected):
    """The first steps are eager."""
    cases = list(itertools.product(COMBINERS, kinds))
    tables = [new_table(kind) for _, kind in cases]
    step = trainer(tables, [combiner for combiner, _ in cases], make_optimizer())
    traced = tf.function(step, input_signature=SIGNATURE, autograph=False)
    expected = [expected[combiner, index % 2 == 1] for index, (combiner, _) in enumerate(cases)]
    for number in range(STEPS):
        outputs = (step if number < 2 else traced)(*own_batch(number))
        assert_close(outputs, [it[0][number, own_samples(number)] for it in expected])
    for table, (_, whole) in zip(tables, expected, strict=True):
        assert_close(own_rows(table), whole[own_ids(table)])


def wrapped(family, name):
    return sok.OptimizerWrapper(new_optimizer(family, name))


def training_cases():
    for family, (makers, _) in FAMILIES.items():
        for name, size in itertools.product(makers, [1, 2, 3]):
            is_quick = (size == 2 or name == "Adam") if family == "Keras 3" else (size, name) == (2, "Adam")
            yield pytest.param(family, name, size, marks=[] if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("family", "name", "size"), list(training_cases()))
def test_training_matches_whole_tables(ranks, family, name, size):
    ranks(size)(train, KINDS, functools.partial(wrapped, family, name), reference(family, name))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_plain_sgd_matches_whole_tables(ranks, size):
    # In another order, so that the other kinds have weights.
    ranks(size)(train, KINDS[::-1], functools.partial(sok.SGD, 0.05), reference("Keras 3", "SGD"))


@pytest.mark.parametrize(("family", "is_lazy"), [("Keras 3", False), ("legacy", True)])
def test_static_tables_take_ordinary_optimizers(ranks, family, is_lazy):
    make = functools.partial(new_optimizer, family, "momentum")
    ranks(2)(train, KINDS[:2], make, reference(family, "momentum", is_lazy))


def train_in_a_session(expected):
    with tf.Graph().as_default(), tf1.Session() as session:
        static, dynamic = sok.Variable(WHOLE), sok.DynamicVariable(DIMENSION)
        fill = sok.assign(dynamic, own_ids(dynamic), WHOLE[own_ids(dynamic)])
        feeds = ids, _, splits, targets = [tf1.placeholder(it.dtype, it.shape) for it in SIGNATURE]
        ragged = tf.RaggedTensor.from_row_splits(ids, splits, validate=False)
        # Two lookups that nothing orders.
        loss = (
            sum(tf.reduce_sum((sok.lookup_sparse(it, ragged) - targets) ** 2) for it in (static, dynamic)) / 8
        )
        count = tf1.train.create_global_step()
        step = wrapped("TF1", "Adam").minimize(loss, count)
        session.run([tf1.global_variables_initializer(), fill])
        for number in range(STEPS):
            session.run(step, dict(zip(feeds, own_batch(number), strict=True)))
        shard, (keys, rows), steps = session.run([static, sok.export(dynamic), count])
    assert steps == STEPS
    assert_close(shard, expected[own_ids(static)])
    assert_close(rows, expected[keys])


def test_tables_train_in_a_session(ranks):
    ranks(2)(train_in_a_session, reference("TF1", "Adam")["mean", False][1])


def share_an_optimizer(family):
    plain = new_optimizer(family, "momentum")
    wrapper, table, dense = sok.OptimizerWrapper(plain), sok.DynamicVariable(2, "ones"), tf.Variable([1.0])
    plain.learning_rate = 0.5
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.nn.embedding_lookup(table, [7, 7])) + tf.reduce_sum(
            table.sparse_read([7, -9])
        )
    wrapper.apply_gradients([(tape.gradient(loss, table), table)])
    plain.apply_gradients([(tf.ones([1]), dense)])
    assert own_rows(table).tolist() == [[0.5, 0.5], [-0.5, -0.5]]
    (name,) = wrapper.get_slot_names()
    assert own_rows(wrapper.get_slot(table, name)).tolist() == [[-0.5, -0.5], [-1.5, -1.5]]
    assert (int(wrapper.iterations), int(plain.iterations), float(tf.convert_to_tensor(wrapper.lr))) == (
        1,
        1,
        0.5,
    )


@pytest.mark.parametrize("family", ["Keras 3", "tf-keras", "legacy"])
def test_a_wrapper_shares_only_the_learning_rate(family):
    share_an_optimizer(family)


# Lookups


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
    hvd.barrier()
    before = tfwire.stats()["shm"]["bytes_received"]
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
        "global_clipnorm": lambda: hvd.DistributedOptimizer(adam(global_clipnorm=1)).apply_gradients(slices),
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


def test_a_graph_that_outlives_its_dynamic_table_gets_an_error():
    with tf.Graph().as_default(), tf1.Session() as session:
        rows = sok.DynamicVariable(2).sparse_read([1])
        for collection in (tf1.GraphKeys.GLOBAL_VARIABLES, tf1.GraphKeys.TRAINABLE_VARIABLES):
            session.graph.clear_collection(collection)
        gc.collect()
        with pytest.raises(tf.errors.NotFoundError, match="has been freed"):
            session.run(rows)


# Failures


def time_out_and_go_on():
    with tf.Graph().as_default(), tf1.Session() as session:
        rows = sok.all2all_dense_embedding(sok.Variable(WHOLE, name="late"), [3, 4])
        session.run(tf1.global_variables_initializer())
        if hvd.rank() == 0:
            with pytest.raises(tf.errors.DeadlineExceededError):
                session.run(rows, options=tf1.RunOptions(timeout_in_ms=200))
        hvd.allgather_object(None)
        assert np.array_equal(session.run(rows), WHOLE[[3, 4]])


def test_a_lookup_that_times_out_is_withdrawn(ranks):
    ranks(2)(time_out_and_go_on)


def look_up_for_ever():
    table = sok.Variable(WHOLE, name="words")
    return error_of(lambda: [sok.all2all_dense_embedding(table, [3, 4]) for _ in itertools.repeat(None)])


def dump_for_ever(folder):
    """Each dump has one value throughout."""
    tables = [sok.Variable(shape=[100_000, 16], initializer="0", name=name) for name in "ab"]

    def dump_all():
        for value in itertools.count(1):
            for table in tables:
                table.assign(tf.fill(table.shape, float(value)))
            sok.dump(folder, tables)

    return error_of(dump_all)


def values_in(folder):
    tables = [sok.Variable(shape=[100_000, 16], initializer="0", name=name) for name in "ab"]
    sok.load(folder, tables)
    return np.unique(tables).tolist()


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_a_rank_that_is_killed_in_a_dump_is_named_and_the_last_dump_stays(tasks, ranks, tmp_path):
    with processes(1) as (doomed,), job([doomed, tasks[0]]) as run:
        run(sok.init)
        for task in (doomed, tasks[0]):
            task.start(dump_for_ever, tmp_path)
        wait_for(tmp_path / "b_0-manifest")
        wait_for(tmp_path / ".tfwire-draft/b_0-weight")
        os.kill(doomed.pid, signal.SIGKILL)
        kind, message = tasks[0].result()
    assert kind == "UnavailableError" and "rank 0" in message
    (value,), *others = ranks(3)(values_in, tmp_path)
    assert value >= 1 and others == [[value]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_rank_that_is_killed_or_frozen_in_lookups_is_named(fate):
    with processes(3, TFWIRE_PEER_TIMEOUT="5s") as tasks, job(tasks) as run:
        run(sok.init)
        for task in tasks:
            task.start(look_up_for_ever)
        time.sleep(2)
        os.kill(tasks[2].pid, fate)
        for kind, message in (task.result() for task in tasks[:2]):
            assert kind == "UnavailableError" and "rank 2" in message


# Dumps and checkpoints


def resumable(family, is_wrapped=True, whole=WHOLE):
    tables = [new_table(kind, whole, kind.replace(" ", "_")) for kind in KINDS[: 4 if is_wrapped else 2]]
    optimizer = (wrapped if is_wrapped else new_optimizer)(family, "Adam")
    step = trainer(tables, ["sum"] * len(tables), optimizer)
    return tables, optimizer, tf.function(step, input_signature=SIGNATURE, autograph=False)


def assert_finishes(tables, step, expected):
    for number in range(STEPS // 2, STEPS):
        step(*own_batch(number))
    for index, table in enumerate(tables):
        assert_close(own_rows(table), expected["sum", index % 2 == 1][1][own_ids(table)])


def train_half_and_dump(folder, *how):
    tables, optimizer, step = resumable(*how)
    for number in range(STEPS // 2):
        step(*own_batch(number))
    sok.dump(folder, tables, optimizer)


def load_and_finish(folder, expected, *how):
    tables, optimizer, step = resumable(*how, np.zeros_like(WHOLE))
    sok.load(folder, tables, optimizer)
    assert_finishes(tables, step, expected)


@pytest.mark.parametrize(
    ("before", "after", "first", "second", "is_wrapped"),
    [
        (2, 3, "Keras 3", "legacy", True),
        (3, 1, "Keras 3", "tf-keras", False),
        pytest.param(1, 2, "TF1", "TF1", True, marks=pytest.mark.slow),
        pytest.param(3, 2, "tf-keras", "Keras 3", True, marks=pytest.mark.slow),
    ],
)
def test_training_resumes_from_a_dump_on_other_ranks(
    ranks, tmp_path, before, after, first, second, is_wrapped
):
    ranks(before)(train_half_and_dump, tmp_path, first, is_wrapped)
    ranks(after)(load_and_finish, tmp_path, reference(first, "Adam", is_wrapped), second, is_wrapped)


def header(kind, number, slot=""):
    return b" " * 256 + struct.pack(">I32sI", kind, slot.rjust(32).encode(), number)


def dump_or_load(function, folder, kind="distributed", whole=WHOLE, optimizer=None):
    table = new_table(kind, whole, "my/table")
    try:
        function(folder, table, optimizer and wrapped("Keras 3", optimizer))
    except tf.errors.OpError as error:
        assert np.array_equal(own_rows(table), whole[own_ids(table)])
        return type(error).__name__, error.message
    return sok.all2all_dense_embedding(table, np.arange(ROWS)).numpy()


def test_the_files_are_those_of_the_original(ranks, tmp_path):
    ranks(2)(dump_or_load, sok.dump, tmp_path, "distributed", WHOLE, "Adamax")
    keys = np.r_[0:ROWS:2, 1:ROWS:2]
    assert (tmp_path / "my_table_0-key").read_bytes() == header(0, 1) + keys.astype("<i8").tobytes()
    assert (tmp_path / "my_table_0-weight").read_bytes() == header(1, 5) + WHOLE[keys].tobytes()
    assert (tmp_path / "my_table_0-Adam-v").read_bytes() == header(2, 5, "v") + bytes(WHOLE.nbytes)

    shutil.rmtree(tmp_path)
    tmp_path.mkdir()
    keys = np.random.default_rng(0).permutation(ROWS)
    (tmp_path / "my_table_0-key").write_bytes(header(0, 3) + keys.astype("<u8").tobytes())
    (tmp_path / "my_table_0-weight").write_bytes(header(1, 6) + WHOLE[keys].astype("<f8").tobytes())
    run = ranks(3)
    for kind in KINDS:
        assert np.array_equal(run(dump_or_load, sok.load, tmp_path, kind, WHOLE * 0)[0], WHOLE)


def test_a_bad_dump_is_refused_by_name_at_every_rank_and_changes_nothing(ranks, tmp_path):
    run, path = ranks(2), tmp_path / "my_table_0-weight"
    run(dump_or_load, sok.dump, tmp_path)
    whole = path.read_bytes()
    for damaged in [whole[:-20], b"\x89PNG" + whole[4:256] + bytes(40) + whole[296:], whole[:-1] + b"?"]:
        path.write_bytes(damaged)
        for kind, message in run(dump_or_load, sok.load, tmp_path, "distributed", WHOLE * 0):
            assert kind == "DataLossError" and str(path) in message
    path.write_bytes(whole)
    for kind, message in run(dump_or_load, sok.load, tmp_path, "dynamic", WHOLE * 0, "Adam"):
        assert kind == "NotFoundError" and "my_table_0-Adam-m" in message
    for kind, message in run(dump_or_load, sok.dump, path / "folder"):
        assert kind == "FailedPreconditionError" and str(path) in message


def train_half_and_save(folder, family):
    tables, optimizer, step = resumable(family)
    dense = tf.Variable(0)
    manager = sok.CheckpointManager(
        tf.train.Checkpoint(tables=tables, optimizer=optimizer, dense=dense), folder
    )
    assert manager.restore() is None
    for number in range(1, STEPS // 2 + 2):
        step(*own_batch(number - 1))
        if dense.assign(number) >= STEPS // 2 - 1:
            manager.save(number)


def restore_and_finish(folder, family, expected):
    tables, optimizer, step = resumable(family, True, np.zeros_like(WHOLE))
    if hvd.rank() == 0:  # At the other rank, the slots are restored when the first step makes them.
        step.get_concrete_function()
    tables[2].sparse_read([ROWS + hvd.rank()])  # A key that the checkpoint lacks must go.
    dense = tf.Variable(0)
    manager = sok.CheckpointManager(
        tf.train.Checkpoint(tables=tables, optimizer=optimizer, dense=dense), folder
    )
    assert manager.restore() == STEPS // 2 == int(dense)
    assert_finishes(tables, step, expected)


def restore_elsewhere(folder):
    checkpoint = tf.train.Checkpoint(tables=[new_table("distributed")])
    foreign = error_of(checkpoint.read, f"{folder}/rank-0-of-2/step-{STEPS // 2}")[1]
    return foreign, error_of(sok.CheckpointManager(checkpoint, folder).restore)[1]


@pytest.mark.parametrize(
    "family", ["Keras 3", *(pytest.param(it, marks=pytest.mark.slow) for it in list(FAMILIES)[1:])]
)
def test_a_checkpoint_resumes_at_the_last_step_that_all_ranks_have(ranks, tmp_path, family):
    ranks(2)(train_half_and_save, tmp_path, family)
    assert sorted(it.name for it in tmp_path.glob("rank-0-of-2/*.index")) == [
        "step-50.index",
        "step-51.index",
    ]
    (tmp_path / "rank-1-of-2/step-51.index").unlink()
    ranks(2)(restore_and_finish, tmp_path, family, reference(family, "Adam"))
    foreign, resized = ranks(1)(restore_elsewhere, tmp_path)[0]
    assert "checkpoint has that of rank 0 of 2" in foreign and "checkpoints of 2 ranks" in resized


def export_all(folder):
    module = tf.Module()
    module.tables = [new_table(kind) for kind in KINDS]
    assert "export_for_serving" in error_of(tf.saved_model.save, module, f"{folder}/{hvd.rank()}")[1]
    module.tables = [sok.export_for_serving(it, root_rank=1) for it in module.tables]
    if hvd.rank() == 1:
        tf.saved_model.save(module, folder)
    return module.tables[0] is None


def test_tables_export_as_ordinary_ones(ranks, tmp_path):
    assert ranks(3)(export_all, str(tmp_path)) == [True, False, True]
    assert b"Tfwire" not in (tmp_path / "saved_model.pb").read_bytes()
    tables, ids = (loaded := tf.saved_model.load(tmp_path)).tables, np.array([[5, 0], [100, 5]])
    assert all(np.array_equal(it(ids), WHOLE[ids]) and np.array_equal(it.embeddings, WHOLE) for it in tables)
    assert not np.any(loaded.tables[2](np.array([-1, ROWS])))


# Keras

FIT_IDS = np.random.default_rng(0).integers(0, ROWS, (6, 3, 4, 3))
FIT_TARGETS = np.random.default_rng(1).normal(size=(6, 3, 4, 1)).astype("float32")


def new_model(first, second, seed):
    ids = keras.Input([3], dtype="int64")
    joined = keras.layers.Concatenate()([keras.layers.Flatten()(first(ids)), second(ids)])
    dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.RandomNormal(seed=seed))
    return keras.Model(ids, dense(joined))


def fit_both_ways(is_dynamic, folder):
    """Adam on whole tables is dense, so with a wrapper it is Adagrad, which is lazy by nature."""
    make = (lambda: keras.optimizers.Adagrad(0.1)) if is_dynamic else (lambda: keras.optimizers.Adam(0.01))
    loss = keras.losses.MeanSquaredError(reduction="sum")

    def sharded(seed):
        second = sok.Embedding(
            None if is_dynamic else ROWS, 4, "sum", mode="localized:1", seed=seed + 1, name="b"
        )
        model = new_model(sok.Embedding(ROWS, 2, seed=seed, name="a"), second, hvd.rank())
        optimizer = sok.OptimizerWrapper(make()) if is_dynamic else make()
        model.compile(hvd.DistributedOptimizer(optimizer, op=hvd.Sum), loss)
        return model

    def whole_of(model, name):
        return sok.all2all_dense_embedding(model.get_layer(name).embeddings, np.arange(ROWS)).numpy()

    def fit(model):
        own = tf.data.Dataset.from_tensor_slices((FIT_IDS[:, hvd.rank()], FIT_TARGETS[:, hvd.rank()]))
        model.fit(
            own, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)], verbose=0, shuffle=False
        )

    ours = sharded(0)
    # Not Keras's Embedding, whose optimizers square the gradients of a repeated id before they add them.
    layers = [keras.layers.Dense(size, use_bias=False) for size in (2, 4)]
    whole = new_model(
        lambda ids: layers[0](keras.ops.one_hot(ids, ROWS)),
        lambda ids: keras.ops.sum(layers[1](keras.ops.one_hot(ids, ROWS)), 1),
        0,
    )
    for name, layer in zip("ab", layers, strict=True):
        layer.set_weights([whole_of(ours, name)])
    whole.compile(make(), loss)
    together = tf.data.Dataset.from_tensor_slices((FIT_IDS.reshape(6, -1, 3), FIT_TARGETS.reshape(6, -1, 1)))
    whole.fit(together, epochs=2, verbose=0, shuffle=False)

    # The second epoch is another model's, whose callback broadcasts a built optimizer.
    fit(ours)
    ours.save_weights(folder / f"{hvd.rank()}.weights.h5")
    resumed = sharded(7)
    if is_dynamic:
        resumed.get_layer("b").table.sparse_read([ROWS])
    resumed.optimizer.build(resumed.trainable_variables)
    resumed.load_weights(folder / f"{hvd.rank()}.weights.h5")
    fit(resumed)
    for name, layer in zip("ab", layers, strict=True):
        used = np.unique(FIT_IDS)
        assert_close(whole_of(resumed, name)[used], layer.kernel.numpy()[used])
    assert_close(resumed.layers[-1].kernel.numpy(), whole.layers[-1].kernel.numpy())


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_fit_matches_one_process_with_whole_tables(ranks, tmp_path, is_dynamic):
    ranks(3)(fit_both_ways, is_dynamic, tmp_path)


def use_the_layer_on_ragged_ids():
    ids, weights, splits, _ = batch(1)
    ragged = tf.RaggedTensor.from_row_splits(ids, splits)
    plain = sok.Embedding(ROWS, DIMENSION, embeddings_initializer=keras.initializers.RandomNormal(seed=1))
    whole = plain(np.arange(ROWS, dtype="float32")).numpy()
    assert np.array_equal(plain(ragged).flat_values, whole[ids])
    pooling = sok.Embedding.from_config(plain.get_config() | {"combiner": "sum"})
    expected = tf.reduce_sum(ragged.with_values(whole[ids] * weights[:, None]), 1)
    assert_close(pooling(ragged.to_sparse(), ragged.with_values(weights).to_sparse()), expected)


def test_the_layer_takes_ragged_and_sparse_ids(ranks):
    ranks(2)(use_the_layer_on_ragged_ids)


def fit_unequally():
    model = keras.Sequential([sok.Embedding(ROWS, 1, "sum", name="a")])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
    data = tf.data.Dataset.from_tensor_slices((FIT_IDS[:, 0], FIT_TARGETS[:, 0])).take(2 + hvd.rank())
    try:
        model.fit(data, callbacks=[hvd.callbacks.MetricAverageCallback()], verbose=0)
    except tf.errors.OpError as error:
        hvd.shutdown()
        return error.message


def test_a_rank_that_runs_out_of_batches_is_named(ranks):
    assert "rank 0 joined" in ranks(2)(fit_unequally)[1]


@pytest.mark.slow
def test_the_example_resumes_on_another_number_of_ranks(tmp_path):
    def last_loss(folder, *jobs):
        for size, epochs in jobs:
            command = [
                sys.executable,
                "-m",
                "tfwire",
                "run",
                "-n",
                str(size),
                ROOT / "examples/recommender.py",
            ]
            output = subprocess.check_output([*command, folder, f"--epochs={epochs}"], text=True)
        return [float(line.split()[-1]) for line in output.splitlines() if "loss" in line]

    straight, resumed = last_loss(tmp_path / "a", (1, 4)), last_loss(tmp_path / "b", (2, 2), (3, 4))
    assert straight[-1] < 0.8 * straight[0]
    np.testing.assert_allclose(resumed, straight[2:], atol=2e-3)
