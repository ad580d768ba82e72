"""`fit`, `evaluate` and `predict` of a model with tables, on ranks whose batches differ."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfwire
import tfwire.collectives as hvd
import tfwire.embedding as sok
from clusters import error_of
from recommenders import FEATURES, LABELS, adam, fit, own_batches, predictions, recommender
from tables import assert_close
from tfwire.embedding import _shard_saves

RECIPES = {
    # The first steps overflow.
    "scaled and clipped": lambda: recommender(
        keras.optimizers.LossScaleOptimizer(adam(global_clipnorm=0.1), initial_scale=2.0**127),
        keras.layers.BatchNormalization(synchronized=True),
        loss=lambda y, predicted: 8 * (y - predicted) ** 2,
    ),
    "accumulated": lambda: recommender(
        sok.OptimizerWrapper(keras.optimizers.RMSprop(0.01, clipnorm=0.1, gradient_accumulation_steps=2)),
        loss=keras.losses.MeanSquaredError(reduction="sum"),
    ),
}


def follow(recipe):
    model, before = RECIPES[recipe](), tfwire.stats()["shm"]["bytes_received"]
    history = fit(model, 3, callbacks=[hvd.callbacks.MetricAverageCallback()])
    assert hvd.size() == 1 or tfwire.stats()["shm"]["bytes_received"] > before
    return predictions(model), history["mae"], int(model.optimizer.iterations)


@pytest.mark.parametrize(
    "recipe", ["scaled and clipped", pytest.param("accumulated", marks=pytest.mark.slow)]
)
def test_the_recipe_gives_one_model_on_any_number_of_ranks(ranks, recipe):
    (alone,) = ranks(1)(follow, recipe)
    assert 0 < alone[2] < 15
    for found in ranks(3)(follow, recipe):
        for value, expected in zip(found, alone, strict=True):
            assert_close(value, expected)


def run_with_one_rank_idle():
    model = recommender(adam(), keras.layers.BatchNormalization(), table_options={"max_capacity": 32})
    count, table = (0, 7, 20)[hvd.rank()], model.layers[3].tables["user"].table
    x, y = {name: it[:count] for name, it in FEATURES.items()}, LABELS[:count]
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(5)
    history = model.fit(data, validation_data=data, verbose=0, shuffle=False).history
    assert int(model.optimizer.iterations) == 4 and np.isfinite(list(history.values())).all()
    assert all(np.isfinite(it).all() for it in model.get_weights())
    hvd.assert_in_sync(model.trainable_weights)

    keys = sok.export(table)[0].numpy()
    unseen = x | {"user": np.arange(count) + 1000}
    found = model.predict(unseen, batch_size=3, verbose=0)
    assert found.shape == (count, 1)
    assert_close(found, model(unseen | {"user": unseen["user"] + 1000}, training=False))
    assert np.array_equal(sok.export(table)[0], keys), "nothing is inserted, and nothing has aged"


def test_a_rank_without_batches_serves_its_rows_and_inference_only_reads(ranks):
    ranks(3)(run_with_one_rank_idle)


def forget_the_wrapper():
    stock = keras.optimizers
    for optimizer in (
        stock.Adam(),
        stock.Adagrad(),
        stock.SGD(momentum=0.9),
        stock.SGD(gradient_accumulation_steps=2),
        stock.LossScaleOptimizer(stock.RMSprop()),
    ):
        kind, message = error_of(fit, recommender(optimizer))
        assert kind == "ValueError" and "'users:0': put it in an OptimizerWrapper" in message
    plain, wrapped = recommender(stock.SGD(0.1)), recommender(sok.OptimizerWrapper(stock.SGD(0.1)))
    for model in (plain, wrapped):
        fit(model)
    assert_close(predictions(plain), predictions(wrapped))


def test_an_ordinary_optimizer_with_state_refuses_a_dynamic_table(ranks):
    ranks(2)(forget_the_wrapper)


class Plain(keras.Model):
    """Its `call` is not told whether it trains."""

    def __init__(self):
        super().__init__()
        self.table = sok.DynamicVariable(1, "ones", name="plain")

    def call(self, ids):
        return sok.lookup_sparse(self.table, ids)


def predict_plainly():
    model = Plain()
    assert not model.predict(np.arange(4 + 4 * hvd.rank())[:, None], batch_size=2, verbose=0).any()
    assert int(model.table.size[0]) == 0
    assert model(np.array([[0], [1]])).numpy().all() and int(model.table.size[0]) == 1


def test_predict_only_reads_in_a_model_without_a_training_argument(ranks):
    ranks(2)(predict_plainly)


def use_stock_callbacks(folder):
    own, seen, model = folder / str(hvd.rank()), [], recommender(adam())
    stock = keras.callbacks

    def stop_at_one_rank(batch, logs):
        model.stop_training |= hvd.rank() == 1 and (len(seen), batch) == (2, 1)

    callbacks = [
        stock.LambdaCallback(on_epoch_end=lambda *_: seen.append(predictions(model))),
        stock.LambdaCallback(on_train_batch_end=stop_at_one_rank),
        stock.EarlyStopping("loss", mode="max", patience=9, restore_best_weights=True),
        stock.ReduceLROnPlateau("loss", mode="max", patience=1),
        stock.ModelCheckpoint(own / "model.keras"),
        stock.BackupAndRestore(own / "backup"),
        stock.TerminateOnNaN(),
    ]
    history = fit(model, 9, callbacks=callbacks)
    assert int(model.optimizer.iterations) == 12 and history["learning_rate"][-1] < 0.05
    assert np.array_equal(predictions(model), seen[np.argmax(history["loss"])]) and np.any(
        seen[0] != seen[-1]
    )
    # As TensorBoard takes them for its histograms.
    assert all(len(tf.convert_to_tensor(it)) for it in model.weights)

    only_here = [stock.ModelCheckpoint(own / "model.keras")] if hvd.rank() == 0 else []
    assert "missing at rank 1" in error_of(lambda: fit(model, callbacks=only_here))[1]
    return history


def test_stock_callbacks_act_alike_at_all_ranks(ranks, tmp_path):
    first, second = ranks(2)(use_stock_callbacks, tmp_path)
    assert first == second


def monitor_alone():
    return fit(recommender(adam()), 2, callbacks=[keras.callbacks.EarlyStopping("loss", patience=9)])


def test_a_callback_with_a_monitor_sees_the_metrics_of_one_process(ranks):
    (alone,) = ranks(1)(monitor_alone)
    for found in ranks(3)(monitor_alone):
        for name, expected in alone.items():
            assert_close(found[name], expected)


def reload(folder):
    model = recommender(keras.optimizers.LossScaleOptimizer(adam(gradient_accumulation_steps=2)))
    fit(model)
    model.save(folder / f"{hvd.rank()}.keras")
    loaded = hvd.load_model(folder / f"{hvd.rank()}.keras", weight_by_samples=True)
    # With new keys, whose first rows depend on the table's seed.
    batches = own_batches().map(lambda x, y: (x | {"user": x["user"] + 5}, y))
    for it in (model, loaded):
        it.fit(batches, verbose=0, shuffle=False)
    assert int(loaded.optimizer.iterations) == 5 and np.array_equal(predictions(loaded), predictions(model))

    sok.dump(folder / "dump", sok.filter_variables(model.weights)[0], model.optimizer)
    assert (folder / "dump/users_0-Adam-m").exists()

    checkpoint = tf.train.Checkpoint(model=model.trainable_weights)
    for save in (model.save, checkpoint.write):
        assert "to one file" in error_of(save, str(folder / "shared.keras"))[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_shard_saves, "WAIT_SECONDS", 0.2)
        for save in (model.save_weights, checkpoint.save) if hvd.rank() == 0 else ():
            assert "not all ranks are saving" in error_of(save, str(folder / "alone.weights.h5"))[1]
    hvd.barrier()


def test_a_loaded_model_goes_on_exactly_and_a_lone_shard_is_refused(ranks, tmp_path):
    ranks(2)(reload, tmp_path)
    assert sorted(it.name for it in tmp_path.iterdir()) == ["0.keras", "1.keras", "dump"]


def go_on_from_an_earlier_file():
    """It was saved after three steps on these samples, and a fourth then gave this loss."""
    model = hvd.load_model(Path(__file__).parent / "models/before-0.2.0.keras")
    assert int(model.optimizer.iterations) == 3
    model.train_on_batch(np.arange(4), np.ones(4))
    assert_close(model.test_on_batch(np.arange(4), np.ones(4)), 0.229559)


def test_a_model_of_the_earlier_format_goes_on_with_its_slots(ranks):
    ranks(1)(go_on_from_an_earlier_file)
