"""Loaded models, backups and the best weights."""

import shutil
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfwire.collectives as hvd
from clusters import error_of
from fit.helpers import PACKAGES, state_of
from models import assert_same, callbacks, compiled, flat, rows, shard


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
