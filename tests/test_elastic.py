"""hvd.elastic in loops of the user's own: states, traced functions, callbacks and misuse."""

import importlib
import os
import signal
import time

import numpy as np
import pytest

import elastic
import forks
import ranks
import tfwire


def _hvd():
    import tfwire.collectives as hvd

    hvd.init()
    return hvd


def die_if(condition):
    if condition:
        os.kill(os.getpid(), signal.SIGKILL)


def survivors_of(function, victim, *arguments, size=3):
    with elastic.job(size, forks.launch) as job:
        job.start(function, *arguments)
        del job.tasks[victim]
        return job.results()


def half_done_step():
    import tensorflow as tf

    hvd = _hvd()
    task, traces = hvd.rank(), []
    early, late = tf.Variable(float(task)), tf.Variable(0.0)
    state = hvd.elastic.TensorFlowState([early, late], step=0, log=[])
    resets = []
    state.register_reset_callbacks([lambda: resets.append(hvd.size())])

    @tf.function
    def by_ops():
        traces.append("ops")
        return hvd.allreduce(tf.cast(hvd.rank_op(), tf.float32)), hvd.size_op()

    @hvd.elastic.run
    def train(state, steps):
        while state.step < steps:
            early.assign_add(1)
            state.log.append([float(it) for it in by_ops()])
            die_if(task == 1 and state.step == 2)
            late.assign_add(hvd.allreduce(1.0, op=hvd.Sum))
            state.step += 1
            state.commit()
        return "done"

    return train(state, steps=4), float(early), float(late), state.log, resets, traces


def test_a_half_done_step_is_undone_and_traced_ops_follow_without_a_new_trace():
    log = [[1, 3], [1, 3], [0.5, 2], [0.5, 2]]
    assert survivors_of(half_done_step, 1) == [("done", 4, 10, log, [2], ["ops"])] * 2


def constants_in_traces(is_compiled):
    import tensorflow as tf

    hvd = _hvd()
    task = hvd.rank()
    state = hvd.elastic.ObjectState(log=[])
    inner = tf.function(lambda: tf.constant([hvd.rank(), hvd.size()]))
    outer = tf.function(lambda: inner() + 0)
    gather = tf.function(lambda: hvd.allgather([hvd.rank_op()]), jit_compile=True)

    # The outer one then uses a trace without running its Python.
    function = gather if is_compiled else (inner(), outer)[1]

    @hvd.elastic.run
    def train(state):
        while len(state.log) < 2:
            die_if(task == 0 and state.log)
            hvd.barrier()
            state.log.append(function().numpy().tolist())
            state.commit()

    train(state)
    return state.log[-1]


def test_size_rank_and_compiled_shapes_follow_in_functions_that_were_traced():
    assert survivors_of(constants_in_traces, 0, False) == [[0, 2], [1, 2]]
    assert survivors_of(constants_in_traces, 0, True) == [[0, 1], [0, 1]]


def own_fault_after_a_loss():
    import tensorflow as tf

    hvd = _hvd()

    @hvd.elastic.run
    def train(state):
        die_if(hvd.rank() == 1)
        elastic.wait_until(hvd.lost_ranks)
        tf.debugging.assert_positive(tf.constant(-1), "the program's own")

    with pytest.raises(tf.errors.InvalidArgumentError, match="the program's own"):
        train(hvd.elastic.ObjectState())
    return hvd.size()


def test_an_error_of_the_programs_own_is_raised_although_a_rank_has_died():
    assert survivors_of(own_fault_after_a_loss, 1, size=2) == [2]


def horovods_example(folder):
    """As in Horovod's manual: a first step builds the model, and epochs are counted from 0 after a change."""
    import keras
    import tensorflow as tf

    import tfwire.compat.horovod.keras as hvd

    hvd.init()
    first_rank = hvd.rank()
    dataset = tf.data.Dataset.from_tensors((np.ones((2, 3), "float32"), np.ones((2, 1), "float32"))).repeat()
    model = keras.Sequential([keras.layers.Dense(2), hvd.SyncBatchNormalization(), keras.layers.Dense(1)])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, momentum=0.5)), "mse")
    model.fit(dataset, steps_per_epoch=1, epochs=1, verbose=0)
    state = hvd.elastic.KerasState(model, batch=0, epoch=0, log=[])

    class Log(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            state.log.append((state.epoch, batch, hvd.size(), float(model.optimizer.learning_rate)))
            die_if(first_rank == 2 and len(state.log) == 7 and not (folder / "killed").exists())
            if hvd.size() == 2 and len(state.log) == 8:
                (folder / "killed").touch()
                elastic.wait_until(lambda: first_rank or tfwire._job.generation().has_newcomers)

    callbacks = [
        hvd.elastic.CommitStateCallback(state),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
        hvd.callbacks.LearningRateWarmupCallback(0.01 * hvd.size() + (folder / "killed").exists(), 3),
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        Log(),
    ]

    @hvd.elastic.run
    def train(state):
        model.fit(dataset, steps_per_epoch=5, epochs=3 - state.epoch, callbacks=callbacks, verbose=0)

    train(state)
    hvd.assert_in_sync(model.weights)
    return state.log, tfwire.collectives._traces._version


def test_an_interrupted_epoch_and_its_warm_up_go_on_where_they_were(tmp_path):
    with elastic.job(3, forks.launch) as job:
        job.start(horovods_example, tmp_path)
        elastic.wait_until((tmp_path / "killed").exists)
        job.restart(2).start(horovods_example, tmp_path)
        (log, retraces), *others = job.results()
    assert [it[0] for it in others] == [log] * 2 and retraces == 0
    # The rank was killed after its seventh step, which the others had finished too. So that one counts.
    sizes = [3] * 7 + [2] + [3] * 7
    assert [it[:3] for it in log] == [(step // 5, step % 5, size) for step, size in enumerate(sizes)]
    rates = [0.03 * (1 + (size - 1) * (step + 1) / 15) / size for step, size in enumerate(sizes)]
    assert [it[3] for it in log] == pytest.approx(rates)


def in_a_session():
    import tensorflow as tf

    tf.compat.v1.disable_eager_execution()
    hvd = _hvd()
    task, total = hvd.rank(), tf.compat.v1.Variable(float(hvd.rank()))
    half, rest = total.assign_add(100.0), total.assign_add(hvd.allreduce(1.0, op=hvd.Sum))
    with tf.compat.v1.Session() as session:
        session.run(total.initializer)

        @hvd.elastic.run
        def train(state):
            for state.step in range(state.step + 1, 3):  # noqa: B020
                session.run(half)
                die_if(task == 2 and state.step == 2)
                session.run(rest)
                state.commit()

        train(hvd.elastic.TensorFlowState(step=0))
        return float(session.run(total))


def test_a_session_of_tensorflow_1():
    assert survivors_of(in_a_session, 2) == [205, 205]


def every_sample(victim):
    hvd = _hvd()
    task, sampler = hvd.rank(), hvd.elastic.ElasticSampler(range(50), 3, seed=1)
    state = hvd.elastic.ObjectState(sampler=sampler, seen=[[], []])

    @hvd.elastic.run
    def train(state):
        while sampler.epoch < 2:
            for batch in sampler:
                die_if(task == victim and sampler.remaining < 30)
                assert 0 < len(batch) <= 4
                state.seen[sampler.epoch] += hvd.allgather(batch).numpy().tolist()
                state.commit()

    train(state)
    return state.seen


def test_the_sampler_gives_every_sample_once_in_each_epoch():
    (first, second), other = survivors_of(every_sample, 0, 0)
    assert sorted(first) == sorted(second) == list(range(50)) and first != second and other == [first, second]


def misuse():
    import keras
    import tensorflow as tf

    hvd = _hvd()
    state, calls = hvd.elastic.ObjectState(), []
    sampler = hvd.elastic.ElasticSampler(8, 2)
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    data = (np.ones((8, 1)), np.ones((8, 1)))

    def disagree(state):
        calls.append(1)
        hvd.allreduce(np.ones(hvd.rank() + 1))

    cases = [
        (lambda: hvd.elastic.run(disagree)(state), "disagree"),
        (lambda: hvd.elastic.run(disagree)(model), "must be an elastic State"),
        (lambda: hvd.elastic.run(hvd.elastic.run(disagree))(state), "while another is running"),
        (lambda: hvd.elastic.run(lambda state: tf.function(state.commit)())(state), "within a tf.function"),
        (lambda: hvd.elastic.ObjectState(commit=1), "an attribute 'commit' of its own"),
        (lambda: hvd.elastic.KerasState(model, second=model), "second has variables"),
        (lambda: hvd.elastic.KerasState(keras.Sequential([keras.layers.Dense(1)])), "has no weights yet"),
        (lambda: hvd.elastic.UpdateBatchStateCallback(state), "made with batch=0"),
        (lambda: sampler.dataset(np.ones(7)), "an array has 7"),
        (lambda: list(sampler.dataset()), "works only in Model.fit"),
        (lambda: model.fit(sampler.dataset(data), steps_per_epoch=2, verbose=0), "no steps_per_epoch"),
        (lambda: model.fit(((data[0][it], data[1][it]) for it in sampler), verbose=0), "sampler's dataset()"),
    ]
    for call, message in cases:
        with pytest.raises(Exception) as raised:
            call()
        assert message in str(raised.value)
    return calls


def test_misuse_and_the_programs_own_errors_are_raised_and_not_retried():
    with ranks.processes(2) as tasks, ranks.job(tasks) as on_all:
        assert on_all(misuse) == [[1], [1]]


def too_early():
    hvd = _hvd()
    with pytest.raises(Exception, match="is let in only when it calls"):
        hvd.broadcast_object(1)

    @hvd.elastic.run
    def another(state):
        pass

    place = hvd.rank(), hvd.size()
    with pytest.raises(tfwire.Error, match="another, but the job is in commit_until"):
        another(hvd.elastic.ObjectState())
    return place


def commit_until(path):
    hvd = _hvd()

    @hvd.elastic.run
    def train(state):
        path.with_name("running").touch()
        while not hvd.allreduce(int(path.exists()), op=hvd.Max):
            time.sleep(0.01)
            state.commit()

    train(hvd.elastic.ObjectState())
    return hvd.size()


def test_a_newcomer_is_never_rank_0_and_does_nothing_alone_or_in_another_function(tmp_path):
    with elastic.job(3, forks.launch) as job:
        job.start(commit_until, tmp_path / "stop")
        elastic.wait_until((tmp_path / "running").exists)
        job.kill(0)
        elastic.wait_until(lambda: "goes on from step" in job.tasks[1].output())
        assert job.restart(0).call(too_early) == (2, 3)
        job.kill(0)
        (tmp_path / "stop").touch()
        assert job.results() == [2, 2]


def fit_on(package, samples, passes, steps_per_execution):
    """The finished epochs, the batches at each commit, and whether the weights are finite."""
    hvd, keras = _hvd(), importlib.import_module(package)
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(2), keras.layers.BatchNormalization()])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), backward_passes_per_step=passes)
    model.compile(optimizer, "mse", steps_per_execution=steps_per_execution)
    sampler, commits = hvd.elastic.ElasticSampler(samples, 1), []
    state = hvd.elastic.KerasState(model, sampler=sampler, batch=0)
    state.commit = lambda: commits.append(state.batch)
    callbacks = [hvd.elastic.CommitStateCallback(state), hvd.elastic.UpdateBatchStateCallback(state)]
    data = sampler.dataset((np.ones((samples, 1), "float32"), np.ones((samples, 2), "float32")))
    hvd.elastic.run(lambda _: model.fit(data, epochs=2, callbacks=callbacks, verbose=0))(state)
    return sampler.epoch, commits, all(np.isfinite(it).all() for it in model.get_weights())


def test_a_sampler_with_too_few_samples_with_rounds_of_passes_and_with_long_executions():
    with ranks.processes(2) as tasks, ranks.job(tasks) as on_all:
        assert on_all(fit_on, "keras", 1, 1, 1) == [(2, [0, 0], True)] * 2
        assert "so rank 1 repeats one" in tasks[1].output()
        assert on_all(fit_on, "keras", 12, 3, 1) == [(2, [3, 0, 3, 0], True)] * 2
        assert on_all(fit_on, "tf_keras", 14, 1, 3) == [(2, [3, 6, 0, 3, 6, 0], True)] * 2
