"""Training with tfwire.collectives ends with the weights of one process that has the whole batch."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tfwire.collectives as hvd
from clusters import error_of
from tfwire.compat import mpi_collectives as mpi

tf1 = tf.compat.v1
SIZE, ROWS, BATCHES = 3, 4, 6
IDS = np.random.default_rng(0).integers(0, 20, (BATCHES, SIZE, ROWS, 2))
TARGETS = np.random.default_rng(1).normal(size=(BATCHES, SIZE, ROWS, 1)).astype("float32")


def batches(is_shard, count=BATCHES):
    if is_shard:
        return IDS[:count, hvd.rank()], TARGETS[:count, hvd.rank()]
    return IDS[:count].reshape(count, -1, 2), TARGETS[:count].reshape(count, -1, 1)


def dataset(*arguments):
    return tf.data.Dataset.from_tensor_slices(batches(*arguments))


def new_model(keras, seed, is_sparse=True):
    """Its embedding has sparse gradients."""
    first = [keras.layers.Embedding(20, 3), keras.layers.Flatten()] if is_sparse else []
    model = keras.Sequential([keras.Input([2]), *first, keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
    random = np.random.default_rng(seed)
    model.set_weights([random.normal(size=it.shape, scale=0.3) for it in model.get_weights()])
    return model


def flat(weights):
    return np.concatenate([np.ravel(it) for it in weights])


def assert_alike(results):
    """Each result is the weights of a rank, and those of the one process."""
    assert all(np.array_equal(found, results[0][0]) for found, _ in results)
    np.testing.assert_allclose(*results[0], rtol=1e-4, atol=1e-5)


KERAS = {"Keras 3": lambda: tf.keras, "tf-keras": lambda: tf_keras}
# The first is distributed with the options, and the second, if there is one, is its equal in one process.
OPTIMIZERS = {
    "Keras 3, clipped": (lambda it: it.Adam(0.01, global_clipnorm=0.05), {}, None),
    "Keras 3, accumulating": (
        lambda it: it.SGD(0.1, 0.9, gradient_accumulation_steps=2, global_clipnorm=0.1),
        {},
        None,
    ),
    "Keras 3, loss scaling": (lambda it: it.LossScaleOptimizer(it.SGD(0.1)), {"sparse_as_dense": True}, None),
    "Keras 3, three passes": (
        lambda it: it.SGD(0.1),
        {"backward_passes_per_step": 3, "average_aggregated_gradients": True},
        lambda it: it.SGD(0.1, gradient_accumulation_steps=3),
    ),
    "tf-keras, clipped": (lambda it: it.Adam(0.01, global_clipnorm=0.05), {}, None),
    "tf-keras, legacy": (
        lambda it: it.legacy.SGD(0.1, 0.9),
        {"op": hvd.Sum},
        lambda it: it.legacy.SGD(0.3, 0.9),
    ),
}


def fit_both_ways(case):
    keras, (make, options, make_equal) = KERAS[case.split(",")[0]](), OPTIMIZERS[case]
    ours, whole = new_model(keras, hvd.rank()), new_model(keras, 0)
    ours.compile(hvd.DistributedOptimizer(make(keras.optimizers), **options), "mse")
    whole.compile((make_equal or make)(keras.optimizers), "mse")
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), hvd.callbacks.MetricAverageCallback()]
    loss = ours.fit(dataset(True), epochs=2, callbacks=callbacks, verbose=0).history["loss"]
    expected = whole.fit(dataset(False), epochs=2, verbose=0).history["loss"]
    np.testing.assert_allclose(loss, expected, rtol=1e-4)
    return flat(ours.get_weights()), flat(whole.get_weights())


@pytest.mark.parametrize("case", OPTIMIZERS)
def test_fit(three, case):
    assert_alike(three(fit_both_ways, case))


def fit_unequal_batches(which):
    keras = KERAS[which]()
    # Built only by its first batch, and so differently at each rank.
    model = keras.Sequential([keras.layers.Dense(4), keras.layers.Dense(1)])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.03)), "mse")
    callbacks = [
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.LearningRateWarmupCallback(0.03, warmup_epochs=2),
    ]
    data = dataset(True, [2, 6, 3][hvd.rank()]).map(lambda x, y: (tf.cast(x, tf.float32), y))
    held_out = data if hvd.rank() == 0 else None
    history = model.fit(data, validation_data=held_out, epochs=3, callbacks=callbacks, verbose=0).history
    state = flat([*model.get_weights(), *model.optimizer.variables])
    return state.tobytes(), history, int(model.optimizer.iterations), float(model.optimizer.learning_rate)


@pytest.mark.parametrize("which", KERAS)
def test_ranks_with_unequal_numbers_of_batches_finish_alike(three, which):
    first, *others = three(fit_unequal_batches, which)
    assert others == [first] * 2 and len(first[1]["val_loss"]) == 3
    assert first[2:] == (18, pytest.approx(0.03))


def fit_in_other_ways(which):
    keras, callbacks = KERAS[which](), [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
    data = dataset(True).map(lambda x, y: (tf.cast(x, tf.float32) / 20, y))
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse", steps_per_execution=3)
    model.fit(data, callbacks=callbacks, verbose=0)
    return flat(model.get_weights()).tobytes()


@pytest.mark.parametrize("which", KERAS)
def test_several_steps_at_once_start_alike(three, which):
    assert len(set(three(fit_in_other_ways, which))) == 1


def resume_from_the_roots_checkpoint(path):
    model = new_model(tf.keras, hvd.rank())
    model.compile(hvd.DistributedOptimizer(tf.keras.optimizers.Adam()), "mse")
    model.fit(dataset(True), verbose=0)
    if hvd.rank() == 0:
        model.save(path)
        model = tf.keras.models.load_model(path)
        assert type(model.optimizer) is tf.keras.optimizers.Adam
        hvd.DistributedOptimizer(model.optimizer)
    else:
        model.compile(hvd.DistributedOptimizer(tf.keras.optimizers.Adam()), "mse")
    model.fit(dataset(True), callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)], verbose=0)
    return flat(model.get_weights()).tobytes()


def test_a_saved_model_resumes(three, tmp_path):
    assert len(set(three(resume_from_the_roots_checkpoint, tmp_path / "model.keras"))) == 1


def loop_with_a_tape(is_graph):
    def train(is_shard):
        model, optimizer = new_model(tf.keras, hvd.rank() if is_shard else 0), tf.keras.optimizers.SGD(0.1)
        if is_shard:
            hvd.broadcast_variables(model.variables, root_rank=0)
        unused, own = tf.Variable(1.0), tf.Variable(1.0)

        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x) - y) ** 2) + own * hvd.rank()
            if is_shard:
                tape = hvd.DistributedGradientTape(tape, gradient_predivide_factor=4)
                tape.register_local_source(own)
            gradients = tape.gradient(
                loss, {"model": model.trainable_variables, "unused": unused, "own": own}
            )
            # A local gradient is not summed, but is scaled as the averaged ones are.
            tf.debugging.assert_near(gradients["own"], hvd.rank() / (hvd.size() if is_shard else 1))
            assert gradients["unused"] is None
            optimizer.apply(gradients["model"], model.trainable_variables)

        step = tf.function(step) if is_graph else step
        for x, y in dataset(is_shard):
            step(x, y)
        return flat(model.get_weights())

    return train(True), train(False)


@pytest.mark.parametrize("is_graph", [False, True])
def test_a_loop_with_a_gradient_tape(three, is_graph):
    assert_alike(three(loop_with_a_tape, is_graph))


def train_a_graph(how):
    def train(is_shard):
        with tf.Graph().as_default():
            x, y = tf1.placeholder(tf.int64, [None, 2]), tf1.placeholder(tf.float32, [None, 1])
            start = np.random.default_rng(hvd.rank() * is_shard).normal(size=(20, 1))
            table, bias = tf1.get_variable("table", initializer=np.float32(start)), tf.Variable(0.0)
            loss = tf.reduce_mean((tf.reduce_sum(tf.gather(table, x), 1) + bias - y) ** 2)
            optimizer, data = tf1.train.MomentumOptimizer(0.1, 0.9), batches(is_shard)
            if is_shard:
                optimizer = {
                    "hvd": hvd.DistributedOptimizer,
                    "two passes": lambda it: hvd.DistributedOptimizer(
                        it, backward_passes_per_step=2, average_aggregated_gradients=True
                    ),
                    "mpi": mpi.DistributedOptimizer,
                }[how](optimizer)
            elif how == "two passes":
                data = [it.reshape(BATCHES // 2, -1, it.shape[-1]) for it in data]
                # The sums are dense, and so every row has momentum.
                loss += 0 * tf.reduce_sum(table)
            step, hooks = optimizer.minimize(loss), [hvd.BroadcastGlobalVariablesHook(0)] * is_shard
            with tf1.train.MonitoredTrainingSession(hooks=hooks) as session:
                for batch in zip(*data, strict=True):
                    session.run(step, dict(zip((x, y), batch, strict=True)))
                return flat(session.run([table, bias]))

    return train(True), train(False)


@pytest.mark.parametrize("how", ["hvd", "two passes", "mpi"])
def test_a_tensorflow_1_graph(three, how):
    assert_alike(three(train_a_graph, how))


def use_mpi_collectives():
    rank = hvd.rank()
    hvd.shutdown()
    with tf.Graph().as_default():
        place, plain = [mpi.rank(), mpi.size(), mpi.local_rank()], tf1.Session()
        errors = [error_of(plain.run, it)[0] for it in (place, mpi.allreduce(1.0))]
        with mpi.Session() as session:
            assert session.run(place) == [rank, 3, rank]
            assert session.run([mpi.allreduce(-rank * rank), mpi.allreduce([2.5], average=False)]) == [
                -2,
                [7.5],
            ]
            assert session.run(mpi.allgather(tf.fill([rank], rank), name="rows")).tolist() == [1, 2, 2]
            for wrong in [tf.ones([rank]), tf.ones([1], "int32" if rank else "float32")]:
                errors.append(error_of(session.run, mpi.allreduce(wrong))[0])
            errors.append(error_of(session.run, mpi.allgather(tf.ones([1, rank])))[0])
            errors.append(error_of(session.run, mpi.allgather(1))[0])

            # The iterations overlap, in another order at each rank.
            def body(index, totals):
                delay = tf.reduce_sum(tf.ones([(index + rank) % 3 * 300_000], tf.int32)) * 0
                return index + 1, totals.write(index, mpi.allreduce(index + delay, average=False))

            totals = tf1.while_loop(lambda index, _: index < 30, body, (0, tf.TensorArray(tf.int32, 30)))[1]
            assert session.run(totals.stack()).tolist() == list(range(0, 90, 3))
    return errors


def without_control_flow_v2(function):
    tf1.disable_control_flow_v2()
    try:
        return function()
    finally:
        tf1.enable_control_flow_v2()


def test_mpi_collectives_keeps_its_signatures_and_errors(three):
    errors = ["FailedPreconditionError"] * 5 + ["InvalidArgumentError"]
    assert three(without_control_flow_v2, use_mpi_collectives) == [errors] * 3
