"""The gradients of the ops."""

import numpy as np
import pytest
import tensorflow as tf

import tfwire.collectives as hvd
from ops.values import of_all


def compare_gradients(is_graph):
    """Each op's gradient, beside that of the sum of all ranks' losses, computed in one process."""
    rank, size = hvd.rank(), hvd.size()
    reducers = {hvd.Sum: tf.reduce_sum, hvd.Average: tf.reduce_mean, hvd.Min: tf.reduce_min}
    reducers |= {hvd.Max: tf.reduce_max, hvd.Product: tf.reduce_prod}
    cases = [
        (
            lambda x: hvd.allgather(x[: rank + 1]),
            lambda xs, _: tf.concat([xs[r][: r + 1] for r in range(size)], 0),
        ),
        (lambda x: hvd.broadcast(x, 1), lambda xs, _: xs[1]),
        (
            lambda x: hvd.alltoall(x, [1, 2, 3])[0],
            lambda xs, r: tf.concat([tf.split(x, [1, 2, 3])[r] for x in xs], 0),
        ),
    ]
    for op, reduce in reducers.items():
        cases.append((lambda x, op=op: hvd.allreduce(x, op=op, name="x"), lambda xs, _, f=reduce: f(xs, 0)))
        cases.append(
            (lambda x, op=op: hvd.reducescatter(x, op=op), lambda xs, r, f=reduce: f(xs, 0)[2 * r :][:2])
        )

    def loss(y, rank):
        return tf.reduce_sum(y * tf.reshape(tf.range(tf.size(y), dtype=y.dtype) + rank + 1, tf.shape(y)))

    def gradient(loss_of, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = loss_of(x)
        return tape.gradient(total, x)

    xs = [tf.constant(it) for it in of_all((6, 5))]
    for ours, whole in cases:
        found = (tf.function(gradient) if is_graph else gradient)(
            lambda x, f=ours: loss(f(x), rank), xs[rank]
        )
        expected = gradient(lambda xs, f=whole: sum(loss(f(xs, r), r) for r in range(size)), xs)[rank]
        np.testing.assert_allclose(found, tf.zeros_like(found) if expected is None else expected, rtol=1e-6)
    return len(cases)


@pytest.mark.parametrize("is_graph", [False, True])
def test_gradients_are_those_of_the_sum_of_all_losses(three, is_graph):
    assert three(compare_gradients, is_graph) == [13] * 3
