"""The check that the ranks' models have not diverged."""

import keras
import numpy as np

import tfwire.collectives as hvd
from clusters import error_of
from fit.helpers import at_rank, state_of
from models import assert_same, callbacks, compiled, rows, shard


def make_the_ranks_diverge():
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


def test_a_divergence_is_repaired_or_reported(three):
    results = three(make_the_ranks_diverge)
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
    assert "the vocabulary or bins of ids differ between ranks 0, 1 and rank 2" in message, message
    return model(rows(2)[0]).numpy()


def test_what_layers_have_adapted_to_is_broadcast_or_checked(three):
    assert_same(three(adapt_to_own_data))
