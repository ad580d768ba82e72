"""The ranks of a `fit` stay equal, whatever else it does, or are stopped with the cause."""

import shutil
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tfwire.collectives as hvd
from clusters import error_of
from models import assert_same, callbacks, compiled, flat, network, randomized, rows, shard
from ranks import job, processes

PACKAGES = {"Keras 3": lambda: keras, "tf-keras": lambda: tf_keras}


@pytest.fixture(scope="module")
def three():
    with processes(3) as tasks, job(tasks) as run:
        yield run


def state_of(model):
    return flat([*model.weights, *model.optimizer.variables])


def at_rank(rank, package=keras, **hooks):
    return [package.callbacks.LambdaCallback(**hooks)] if hvd.rank() == rank else []


def part_the_ranks():
    def fit(*more, ours=callbacks, **options):
        fit.model = compiled(hvd.DistributedOptimizer(keras.optimizers.SGD(0.05, 0.9)))
        fit.model.fit(shard(), epochs=3, verbose=0, callbacks=[*ours(), *more], **options)

    def nudge(factor):
        return at_rank(1, on_epoch_end=lambda *_: fit.model.weights[0].assign(fit.model.weights[0] * factor))

    def unchecked():
        return [hvd.callbacks.BroadcastGlobalVariablesCallback(0, check_sync=False)]

    halve = at_rank(2, on_epoch_end=lambda *_: fit.model.optimizer.learning_rate.assign(0.025))
    errors = [
        error_of(lambda: fit(ours=lambda: callbacks()[1:])),
        error_of(fit, *nudge(2)),
        error_of(fit, *halve),
        error_of(lambda: fit(initial_epoch=int(hvd.rank() == 0))),
    ]
    fit(*nudge(2), ours=unchecked)
    fit(*nudge(1 + 1e-6)[:1], *at_rank(0, on_epoch_end=lambda *_: setattr(fit.model, "stop_training", True)))
    stopped_after = len(fit.model.history.epoch)
    fit(*at_rank(1, on_epoch_begin=lambda *_: fit.model.weights[0].assign(fit.model.weights[0] * (1 + 1e-6))))
    return errors, stopped_after, state_of(fit.model)


def test_what_parts_the_ranks_is_mended_or_named(three):
    results = three(part_the_ranks)
    assert_same([result[1:] for result in results])
    causes = [
        ("in epoch 1: the weight", "add hvd.callbacks.BroadcastGlobalVariablesCallback"),
        ('kernel" differs between ranks 0, 2 and rank 1', "changes it at some ranks only"),
        ("the learning rate of optimizer differs between ranks 0, 1 and rank 2", "a callback sets it"),
        ("the epoch differs", "initial_epoch"),
    ]
    for errors, stopped_after, _ in results:
        assert stopped_after == 1
        for (kind, message), parts in zip(errors, causes, strict=True):
            assert kind == "FailedPreconditionError" and all(it in message for it in parts), message


def load_and_go_on(folder):
    path, model = folder / f"{hvd.rank()}.keras", compiled()
    model.fit(shard(), verbose=0, callbacks=callbacks())
    model.save(path)
    plain = keras.models.load_model(path)
    with pytest.warns(UserWarning, match="each rank trains alone.*DistributedOptimizer"):
        plain.fit(shard(), verbose=0, callbacks=callbacks())
    hvd.DistributedOptimizer(plain.optimizer)
    hvd.broadcast_variables(plain.variables, 0)
    plain.fit(shard(), verbose=0)
    loaded = hvd.load_model(path)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*trains alone")
        loaded.fit(shard(), verbose=0, callbacks=callbacks())
    return state_of(plain), state_of(loaded)


def test_a_loaded_model_warns_until_it_is_wrapped(three, tmp_path):
    assert_same(three(load_and_go_on, tmp_path))


def resume(which, folder, first, second):
    package = PACKAGES[which]()

    def crash(epoch, logs):
        if epoch == 2:
            raise InterruptedError

    def fit(backups, *more, is_last=False):
        model = compiled(hvd.DistributedOptimizer(package.optimizers.Adam(0.05)), package=package)
        backup = [package.callbacks.BackupAndRestore(f"{folder}/{it}") for it in backups]
        order = [*callbacks(), *backup] if is_last else [*backup, *callbacks()]
        history = model.fit(shard(), epochs=4, verbose=0, callbacks=[*order, *more])
        return history.epoch, flat(model.weights)

    _, expected = fit([])
    for is_last in (False, True):
        with pytest.raises(InterruptedError):
            fit(first[hvd.rank()], package.callbacks.LambdaCallback(on_epoch_begin=crash))
        hvd.barrier()
        epochs, found = fit(second[hvd.rank()], is_last=is_last)
        assert epochs == [2, 3]
        np.testing.assert_array_equal(found, expected)
        hvd.barrier()
        for left in list(folder.iterdir()) if hvd.rank() == 0 else ():
            assert left.name not in "".join(second) or not any(left.iterdir())
            shutil.rmtree(left)
        hvd.barrier()


@pytest.mark.parametrize(
    ("which", "first", "second"),
    [
        ("Keras 3", "aaa", "aaa"),
        ("Keras 3", "abc", "xbc"),
        ("Keras 3", ["a", "", ""], ["a", "", ""]),
        ("tf-keras", "aab", "xya"),
    ],
    ids=["shared", "root replaced", "root alone", "tf-keras"],
)
def test_backup_and_restore_goes_on_as_if_nothing_had_happened(three, tmp_path, which, first, second):
    three(resume, which, tmp_path, first, second)


class Largest(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="largest")
        self.value = self.add_weight(initializer="zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(float(hvd.rank()))

    def result(self):
        return self.value


def measure(which):
    package, (x, y) = PACKAGES[which](), rows(100)
    y, own = np.float32(y + np.arange(100)[:, None] / 20 > 2), [slice(0, 90), slice(90, 99), slice(99, 100)]
    model = randomized(package.Sequential([package.Input([4]), package.layers.Dense(1, "sigmoid")]), 0)
    metrics = [package.metrics.AUC(name="auc"), "accuracy", *[Largest()] * (package is keras)]
    model.compile(hvd.DistributedOptimizer(package.optimizers.SGD(0.0)), "mse", metrics=metrics)
    expected = model.evaluate(x, y, verbose=0, return_dict=True) | {"largest": 0.11}
    data, seen = (x[own[hvd.rank()]], y[own[hvd.rank()]]), {}
    earlier = package.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: (seen.update(logs), logs.update(rank=hvd.rank()))
    )
    history = model.fit(*data, validation_data=data, verbose=0, callbacks=[earlier, *callbacks()]).history
    evaluated = model.evaluate(*data, verbose=0, return_dict=True, callbacks=callbacks())
    for key, value in evaluated.items():
        assert [value, seen[key], seen[f"val_{key}"]] == pytest.approx([expected[key]] * 3, rel=1e-5), key
    assert len(evaluated) >= 3 and history["rank"] == pytest.approx([0.11])


@pytest.mark.parametrize("which", PACKAGES)
def test_metrics_are_those_of_all_samples_for_callbacks_in_any_order(three, which):
    three(measure, which)


def keep_variables_local():
    layers = [keras.layers.Dense(4) for _ in range(2)]
    model = network(*layers, seed=hvd.rank())
    start = flat(layers[0].weights + layers[1].weights)
    optimizer = hvd.PartialDistributedOptimizer(keras.optimizers.Adam(1e-9), local_layers=layers[0])
    for weight in layers[1].weights:
        optimizer.register_local_var(weight)
    model.compile(optimizer, "mse")
    model.fit(shard(2 + hvd.rank()), epochs=2, verbose=0, callbacks=callbacks())
    np.testing.assert_allclose(flat(layers[0].weights + layers[1].weights), start, atol=1e-6)
    return flat(model.layers[-1].weights), int(optimizer.iterations)


def test_local_variables_stay_local_also_after_an_uneven_epoch(three):
    assert_same(three(keep_variables_local))


class Pair(keras.Model):
    def __init__(self):
        super().__init__()
        self.parts = [network(seed=hvd.rank() + it) for it in (0, 10)]
        self.optimizers = {it: hvd.DistributedOptimizer(keras.optimizers.Adam(0.1)) for it in "ab"}
        self.built = True

    def train_step(self, data):
        for part, optimizer in zip(self.parts, self.optimizers.values(), strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(part(data[0]) - data[1]))
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        return {"loss": loss}


def train_with_unequal_shards():
    pair = Pair()
    pair.compile()
    if hvd.rank() == 0:
        pair.optimizers["b"].build(pair.parts[1].trainable_weights)
        pair.optimizers["b"].variables[-1].assign([1.0])
    passes = compiled(hvd.DistributedOptimizer(keras.optimizers.Adam(0.1), backward_passes_per_step=2))
    some = hvd.add_process_set([0, 2])
    subset = compiled(hvd.DistributedOptimizer(keras.optimizers.Adam(0.1), process_set=some))
    for model in (pair, passes, subset):
        model.fit(shard([2, 3, 3][hvd.rank()]), epochs=3, verbose=0, callbacks=callbacks())
    optimizers = [it for optimizer in pair.optimizers.values() for it in optimizer.variables]
    return (flat(pair.weights + optimizers), state_of(passes)), state_of(subset)


def test_unequal_shards_go_with_several_optimizers_passes_and_process_sets(three):
    results = three(train_with_unequal_shards)
    assert_same([it[0] for it in results])
    assert_same([results[0][1], results[2][1]])
    assert not np.array_equal(results[0][1], results[1][1])


def train_in_half_precision(which):
    package = PACKAGES[which]()
    package.mixed_precision.set_global_policy("mixed_float16")
    try:
        model = compiled(None, package.layers.Dense(4), package=package)
    finally:
        package.mixed_precision.set_global_policy("float32")
    x, y = rows(64, hvd.rank())
    # It overflows at one rank, and all must skip that step.
    x[0] *= 1e6 if hvd.rank() == 1 else 1
    model.fit(x, y, batch_size=4, shuffle=False, verbose=0, callbacks=callbacks())
    assert "LossScale" in type(model.optimizer).__name__ and np.isfinite(flat(model.weights)).all()
    assert not np.array_equal(
        flat(model.weights), flat(network(package.layers.Dense(4), package=package).weights)
    )
    return flat(model.weights)


@pytest.mark.parametrize("which", PACKAGES)
def test_mixed_float16_as_scripts_write_it(three, which):
    assert_same(three(train_in_half_precision, which))


def normalize(which, make):
    package, (x, y) = PACKAGES[which](), rows(12)
    x += np.float32(1000 + np.arange(12)[:, None])

    def train(layer, optimizer, part):
        model = network(layer, package=package)
        model.compile(optimizer, "mse")
        model.fit(x[part], y[part], epochs=2, verbose=0, shuffle=False)
        return flat(model.weights)

    plain = package.layers.BatchNormalization
    layer = hvd.SyncBatchNormalization(momentum=0.5) if make else plain(momentum=0.5, synchronized=True)
    own = slice(4 * hvd.rank(), 4 * hvd.rank() + 4)
    found = train(layer, hvd.DistributedOptimizer(package.optimizers.SGD(0.05)), own)
    expected = train(plain(momentum=0.5), package.optimizers.SGD(0.05), slice(None))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    if hvd.rank() == 0:
        # A model that is not distributed waits for nobody.
        train(plain(synchronized=True), package.optimizers.SGD(0.05), own)


@pytest.mark.parametrize(("which", "make"), [("Keras 3", False), ("Keras 3", True), ("tf-keras", False)])
def test_synchronized_batch_normalization_sees_the_whole_batch(three, which, make):
    three(normalize, which, make)


def change_the_rate(which, corrects):
    package = PACKAGES[which]()
    model = package.Sequential(
        [package.Input([1]), package.layers.Dense(1, kernel_initializer="zeros", use_bias=False)]
    )
    model.compile(hvd.DistributedOptimizer(package.optimizers.SGD(1.0, 0.5)), lambda _, y: y)
    schedule = hvd.callbacks.LearningRateScheduleCallback(1.0, 4.0, 1, momentum_correction=corrects)
    model.fit(np.ones([1, 1]), np.ones([1, 1]), epochs=2, verbose=0, callbacks=[schedule])
    return flat(model.weights).item()


@pytest.mark.parametrize("which", PACKAGES)
def test_momentum_is_corrected_for_a_new_rate(three, which):
    assert three(change_the_rate, which, True) == [-1 - (4 + 0.5 * 4)] * 3
    assert three(change_the_rate, which, False) == [-1 - (4 + 0.5 * 1)] * 3


def fit_in_a_session():
    with tf.Graph().as_default():
        start = tf_keras.initializers.Constant(hvd.rank())
        model = tf_keras.Sequential([tf_keras.layers.Dense(1, kernel_initializer=start, input_shape=[4])])
        model.compile(hvd.DistributedOptimizer(tf_keras.optimizers.legacy.SGD(0.01, 0.9)), "mse")
        warm_up = hvd.callbacks.LearningRateWarmupCallback(0.01, 2, steps_per_epoch=2)
        history = model.fit(*rows(8, hvd.rank()), 4, epochs=2, verbose=0, callbacks=[*callbacks(), warm_up])
        return flat(model.get_weights()), history.history["loss"]


def test_tf_keras_in_graph_mode():
    with processes(2) as tasks, job(tasks) as run:
        assert_same(run(fit_in_a_session))


def keep_the_best(folder):
    best = hvd.callbacks.BestModelCheckpoint("loss", save_weights_only=True)
    model = compiled()
    message = error_of(lambda: model.fit(shard(), verbose=0, callbacks=[best]))[1]
    best.filepath = f"{folder}/{hvd.rank()}.weights.h5"
    model.fit(shard(), verbose=0, callbacks=[best, *callbacks()])
    return "no filepath" in message and best.save_best_only and tf.io.gfile.exists(best.filepath)


def test_best_model_checkpoint_needs_a_path(three, tmp_path):
    assert three(keep_the_best, tmp_path) == [True] * 3


def stop_early_at_one_rank():
    model, (x, y) = compiled(), rows(8)
    best = [keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True)] * (hvd.rank() == 1)
    seen = []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(flat(model.weights)))
    model.fit(x, y, validation_data=(x, -y), epochs=9, verbose=0, callbacks=[*callbacks(), *best, watch])
    return len(seen), np.array_equal(flat(model.weights), seen[0])


def test_the_best_weights_that_one_rank_restores_go_to_all(three):
    assert three(stop_early_at_one_rank) == [(2, True)] * 3


def adapt_to_own_data():
    normalization, lookup = keras.layers.Normalization(), keras.layers.IntegerLookup(name="ids")
    normalization.adapt(rows(8)[0] + hvd.rank())
    model = compiled(None, normalization)
    model.fit(shard(), verbose=0, callbacks=callbacks())
    lookup.adapt(np.array([1, 2, 1 + (hvd.rank() == 2)]))
    other = keras.Sequential([keras.Input([], dtype="int64"), lookup, keras.layers.Embedding(3, 1)])
    other.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
    message = error_of(lambda: other.fit(np.ones(2, "int64"), np.ones(2), verbose=0, callbacks=callbacks()))[
        1
    ]
    assert "what ids has learnt differs between ranks 0, 1 and rank 2" in message, message
    return model(rows(2)[0]).numpy()


def test_what_layers_have_adapted_to_is_broadcast_or_checked(three):
    assert_same(three(adapt_to_own_data))


def run_out_within_an_execution():
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.05), backward_passes_per_step=3)
    model = compiled(optimizer, steps_per_execution=2)
    model.fit(shard(4 - hvd.rank() % 2), epochs=2, verbose=0, callbacks=callbacks())
    unbuilt = keras.Sequential([keras.layers.Dense(1)])
    unbuilt.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
    data = shard().take(int(hvd.rank() != 1))
    assert (
        "build the model before fit"
        in error_of(lambda: unbuilt.fit(data, verbose=0, callbacks=callbacks()))[1]
    )
    return state_of(model)


def test_a_rank_may_run_out_within_an_execution_but_not_before_its_model_is_built(three):
    assert_same(three(run_out_within_an_execution))
