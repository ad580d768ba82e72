"""Ranks with unequal numbers of batches."""

import keras
import numpy as np
import tensorflow as tf

import tfwire.collectives as hvd
from clusters import error_of
from fit.helpers import state_of
from models import assert_same, callbacks, compiled, flat, network, shard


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
