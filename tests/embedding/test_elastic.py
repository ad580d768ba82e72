"""Tables in an elastic job, whose ranks are real processes that come, leave and are killed."""

import os
import select
import signal
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import elastic
import forks
import tfwire
import tfwire.collectives as hvd
import tfwire.embedding as sok
from tfwire.embedding._state import _files
from tfwire.embedding._state._contents import Contents, TableState

slow = pytest.mark.slow
ROWS, BATCH = 23, 12
KINDS = ["loop", *(pytest.param(it, marks=slow) for it in ("lazy", "plain", "rounds"))]


def batch_of(step):
    """This rank's part of a batch that is the same on any number of ranks."""
    random = np.random.default_rng(step)
    ids, labels = random.integers(ROWS, size=(BATCH, 2)), random.normal(size=(BATCH, 1)).astype("float32")
    return ids[hvd.rank() :: hvd.size()], labels[hvd.rank() :: hvd.size()]


class KerasProgram:
    """Tables of each kind. "plain" has static ones under Adam itself, and "rounds" accumulates gradients."""

    def __init__(self, kind, **options):
        keras.utils.set_random_seed(1)
        ids, rows = keras.Input([2], dtype="int64"), ROWS if kind == "plain" else None
        layers = [
            sok.Embedding(ROWS, 4, "sum", name="static"),
            sok.Embedding(ROWS, 3, "mean", mode="localized:1", name="localized"),
            sok.Embedding(rows, 2, "sum", name="third"),
            sok.Embedding(rows, 2, "sum", mode="localized:0", name="fourth"),
        ]
        self.model = keras.Model(
            ids, keras.layers.Dense(1)(keras.layers.concatenate([it(ids) for it in layers]))
        )
        adam = keras.optimizers.Adam(0.01, gradient_accumulation_steps=7 if kind == "rounds" else None)
        optimizer = adam if kind == "plain" else sok.OptimizerWrapper(adam)
        self.model.compile(hvd.DistributedOptimizer(optimizer, weight_by_samples=True), "mse")
        self.state, self.contents = hvd.elastic.KerasState(self.model, sizes=[], **options), self.model

    def step(self, number):
        self.model.fit(*batch_of(number), batch_size=BATCH, verbose=0)


class LoopProgram:
    """A traced step of its own, with a plain optimizer for a static table and a wrapper for a dynamic one."""

    def __init__(self, **options):
        self.static = sok.Variable(shape=[ROWS, 3], initializer="random", seed=1, name="static")
        self.dynamic = sok.DynamicVariable(3, seed=2, name="dynamic")
        bias = tf.Variable(0.5, name="bias")
        plain, wrapper = keras.optimizers.Adagrad(0.1), sok.OptimizerWrapper(keras.optimizers.RMSprop(0.01))
        plain.build([self.static, bias])
        wrapper.build([self.dynamic])
        tables = [self.static, self.dynamic]

        @tf.function
        def step(ids, labels):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.square(sum(sok.lookup_sparse(tables, [ids, ids])) + bias - labels))
            of_static, of_dynamic, of_bias = tape.gradient(loss, [*tables, bias])
            plain.apply([of_static, hvd.allreduce(of_bias, op=hvd.Sum)], [self.static, bias])
            wrapper.apply([of_dynamic], [self.dynamic])

        self.step = lambda number: step(*batch_of(number))
        variables = [*tables, bias, *plain.variables, *wrapper.variables]
        self.state = hvd.elastic.TensorFlowState(variables, optimizer=[plain, wrapper], sizes=[], **options)
        self.contents = [*tables, bias, plain, wrapper]


def build(kind, **options):
    sok.init()
    _files.CHUNK_BYTES = 200  # So that a move takes several rounds.
    return LoopProgram(**options) if kind == "loop" else KerasProgram(kind, **options)


def whole_state(program):
    """Every rank's rows, slots and sums by their ids, and the dense variables."""
    contents = Contents(program.contents)
    found = {f"dense {at}": np.asarray(it) for at, (_, it) in enumerate(contents.dense())}
    for at, (_, table) in enumerate(contents.tables()):
        ids = np.asarray(table.own_ids(), np.int64)
        own = {name: (ids, table.read(name, ids)) for name in table.planes}
        for name, part in (own | {name: table.read_sum(name) for name in table.sums}).items():
            keys, rows = map(np.concatenate, zip(*hvd.allgather_object(part), strict=True))
            found[f"{at} {name} ids"], found[f"{at} {name}"] = np.sort(keys), rows[np.argsort(keys)]
    return found


def train(kind, folder, options, kill_at=None, steps=None):
    """Until `folder` has a file "stop". After each step it writes the number of ranks to its own file."""
    program, taken = build(kind, **options), []

    @hvd.elastic.run
    def loop(state):
        while len(state.sizes) != steps and not any(hvd.allgather_object(Path(folder, "stop").exists())):
            if len(state.sizes) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            taken.append(len(state.sizes))
            program.step(len(state.sizes))
            state.sizes.append(hvd.size())
            state.commit()
            Path(folder, str(os.getpid())).write_text(str(hvd.size()))
            time.sleep(0.02)
        return whole_state(program)

    try:
        return {"values": loop(program.state), "sizes": program.state.sizes, "taken": taken}
    except (SystemExit, tfwire.Error) as end:
        return str(end)


def unchanged(kind, steps):
    program = build(kind)
    for step in range(steps):
        program.step(step)
    return whole_state(program)


def assert_is_as_without_a_change(kind, result):
    with elastic.job(2, forks.launch) as job:
        expected, _ = job.call(unchanged, kind, len(result["sizes"]))
    assert result["values"].keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(result["values"][name], values, rtol=1e-3, atol=2e-5, err_msg=name)


def wait_for_size(folder, task, size):
    path = Path(folder, str(task.pid))

    def has_it():
        assert not select.select([task], [], [], 0)[0], task.result()
        return path.exists() and path.read_text() == str(size)

    elastic.wait_until(has_it)


@pytest.mark.parametrize("kind", KINDS)
def test_rows_and_slots_move_when_ranks_leave_and_come(kind, tmp_path):
    with elastic.job(3, forks.launch) as job:
        job.start(train, kind, tmp_path, {})
        staying = job.tasks[2]
        for index, size in [(0, 3), (1, 2)]:
            wait_for_size(tmp_path, staying, size)
            job.signal(index, signal.SIGTERM)
            assert job.tasks.pop(index).result() == "143"
        wait_for_size(tmp_path, staying, 1)
        job.restart(0).start(train, kind, tmp_path, {})
        wait_for_size(tmp_path, job.tasks[0], 2)
        (tmp_path / "stop").touch()
        result, _ = job.results()
    assert result["taken"] == list(range(len(result["sizes"]))) and set(result["sizes"]) == {1, 2, 3}
    assert sorted(it.name for it in tmp_path.iterdir() if not it.name.isdecimal()) == ["stop"]
    assert_is_as_without_a_change(kind, result)


@pytest.mark.parametrize("kind", KINDS)
def test_all_state_returns_to_the_last_save_after_a_kill(kind, tmp_path):
    options = {"checkpoint_dir": tmp_path / "saves", "commits_per_checkpoint": 4}
    with elastic.job(3, forks.launch) as job:
        job.tasks.pop(0).start(train, kind, tmp_path, options, 6)
        result, _ = job.call(train, kind, tmp_path, options, None, 9)
    assert result["taken"] == [*range(7), *range(4, 9)] or result["taken"] == [*range(6), *range(4, 9)]
    assert result["sizes"] == [3] * 4 + [2] * 5
    assert_is_as_without_a_change(kind, result)


@slow
def test_a_new_job_resumes_from_the_save_of_one_whose_ranks_have_all_left(tmp_path):
    options = {"checkpoint_dir": tmp_path / "saves"}
    with elastic.job(1, forks.launch, TFWIRE_MIN_RANKS="1") as job:
        job.start(train, "loop", tmp_path, options)
        wait_for_size(tmp_path, job.tasks[0], 1)
        job.signal(0, signal.SIGTERM)
        assert job.results() == ["143"]
    with elastic.job(2, forks.launch) as job:
        job.start(train, "loop", tmp_path, options)
        wait_for_size(tmp_path, job.tasks[0], 2)
        (tmp_path / "stop").touch()
        result, _ = job.results()
    assert result["taken"][0] == result["sizes"].count(1) > 0
    assert_is_as_without_a_change("loop", result)


def die_in_a_move(*arguments):
    write = TableState.write

    def die_at_second_table(state, *rows):
        if state.table.name.startswith("dynamic"):
            os.kill(os.getpid(), signal.SIGKILL)
        write(state, *rows)

    TableState.write = die_at_second_table
    train(*arguments)


@slow
def test_a_loss_in_the_middle_of_a_move_returns_to_the_save(tmp_path):
    program = ("loop", tmp_path, {"checkpoint_dir": tmp_path / "saves"})
    with elastic.job(3, forks.launch) as job:
        job.tasks.pop(2).start(die_in_a_move, *program)
        job.start(train, *program)
        wait_for_size(tmp_path, job.tasks[0], 3)
        job.signal(1, signal.SIGTERM)
        assert job.tasks.pop(1).result() == "143"
        wait_for_size(tmp_path, job.tasks[0], 1)
        (tmp_path / "stop").touch()
        (result,) = job.results()
    assert result["taken"].count(0) == 2 and set(result["sizes"]) == {1}
    assert_is_as_without_a_change("loop", result)


def test_a_kill_without_a_save_is_an_error_at_every_rank(tmp_path):
    with elastic.job(3, forks.launch) as job:
        job.tasks.pop(1).start(train, "loop", tmp_path, {}, 2)
        for error in job.call(train, "loop", tmp_path, {}):
            assert "embedding tables cannot return to the last commit" in error and "checkpoint_dir" in error


def use_stale_tables(folder, leaves):
    sok.init()
    # Rank 0 has the one row of the first before and after, so only its generation tells.
    others = [sok.Variable(shape=[1, 2], initializer="ones"), sok.DynamicVariable(2)]
    bounded = sok.DynamicVariable(2, "ones", trainable=False, max_capacity=4, name="bounded")
    look_up = tf.function(lambda: sok.all2all_dense_embedding(bounded, tf.range(8)))
    concrete = look_up.get_concrete_function()
    concrete()

    @hvd.elastic.run
    def loop(state):
        if leaves:
            os.kill(os.getpid(), signal.SIGTERM)
        while hvd.size() > 1:
            state.commit()

    try:
        loop(hvd.elastic.TensorFlowState([bounded]))
    except SystemExit:
        return None
    uses = [concrete]
    for table in others:
        uses.append(lambda table=table: sok.all2all_dense_embedding(table, [0]))
        uses.append(
            lambda table=table: sok.SGD(1).apply_gradients([(tf.IndexedSlices(tf.ones([1, 2]), [0]), table)])
        )
        uses.append(lambda table=table: sok.save(folder, [table], 0))
        uses.append(lambda table=table: sok.dump(folder, [table]))
        uses.append(lambda table=table: sok.export_for_serving(table))
    for use in uses:
        with pytest.raises((tf.errors.FailedPreconditionError, tfwire.Error), match="is not laid out for"):
            use()
    return int(bounded.size[0]), look_up().numpy().tolist()


def test_a_table_that_has_not_followed_a_change_raises(tmp_path):
    with elastic.job(2, forks.launch) as job:
        job.tasks[0].start(use_stale_tables, tmp_path, False)
        job.tasks[1].start(use_stale_tables, tmp_path, True)
        assert job.results() == [(4, [[1, 1]] * 8), None]


def refuse_options():
    table, dense = sok.DynamicVariable(2), tf.Variable(1.0)
    for variables, options, message in [
        ([table], {}, "needs their optimizer"),
        ([table], {"optimizer": keras.optimizers.SGD()}, "has not been built"),
        ([table], {"optimizer": sok.SGD(1), "commits_per_checkpoint": 0}, "must be at least 1"),
        ([dense], {"checkpoint_dir": "saves"}, "this one has none"),
        ([dense], {"optimizer": sok.SGD(1)}, "list its variables instead"),
    ]:
        with pytest.raises(ValueError, match=message):
            hvd.elastic.TensorFlowState(variables, **options)


def test_options_that_cannot_work_are_refused(ranks):
    ranks(1)(refuse_options)
