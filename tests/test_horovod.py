"""Horovod's names in tfwire.collectives, and its behaviour in tfwire.compat.horovod."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfwire
import tfwire.collectives as hvd
from clusters import error_of
from models import compiled, shard
from tfwire import _private
from tfwire.compat import horovod


def use_the_other_names():
    rank, some = hvd.rank(), hvd.ProcessSet([0, 2])
    assert some.process_set_id is None and hvd.add_process_set(some).process_set_id == 1
    queries = tf.function(
        lambda: (
            [hvd.rank_op(), hvd.local_rank_op(), hvd.size_op(), hvd.size_op(1), hvd.local_size_op()]
            + [hvd.process_set_included_op(it) for it in (0, 1, 2)]
        )
    )
    assert [int(it) for it in queries()] == [rank, rank, 3, 2, 3, 1, rank != 1, -2]
    assert "duplicate" in error_of(horovod.add_process_set, [2, 0])[1]
    assert [hvd.remove_process_set(it) for it in (some, some, hvd.global_process_set)] == [True, False, False]
    assert hvd.is_homogeneous() and not hvd.nccl_built() and not hvd.mpi_threads_supported()

    variable = tf.Variable(rank)
    assert [int(it) for it in tf.function(hvd.broadcast_)([variable], 2)] == [2] and variable == 2
    assert hvd.broadcast_object_fn(1)({"from": rank}) == {"from": 1}
    shares = hvd.grouped_reducescatter([tf.range(3), tf.ones([3, 2])], op=hvd.Sum)
    assert [it.numpy().tolist() for it in shares] == [[3 * rank], [[3, 3]]]
    assert "no Adasum" in error_of(lambda: hvd.allreduce(1.0, op=hvd.Adasum))[1]
    assert "no Adasum" in error_of(lambda: hvd.DistributedOptimizer(keras.optimizers.SGD(), op=hvd.Adasum))[1]
    hvd.init([0, 1, 2])
    assert "use a ProcessSet" in error_of(hvd.init, [0, 1])[1]

    own, shared = keras.layers.Dense(1), tf.Variable(1.0)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(own(tf.ones([1, 1]))) * 3 * rank + shared * rank
    tape = hvd.PartialDistributedGradientTape(tape, local_layers=own)
    local, others = tape.get_local_and_global_gradients(loss, [own.bias, shared])
    return float(local[0][1][0]), float(others[0][1])


def test_horovods_other_names(three):
    assert three(use_the_other_names) == [(0, 1), (1, 1), (2, 1)]


def compare_sparse_with_dense():
    dtypes = ["int8", "uint8", "int32", "int64", "uint64", "float16", "bfloat16", "float64", "complex64"]
    for dtype in dtypes:
        values = tf.cast([[4], [hvd.rank() + 1], [7]], dtype)
        slices = tf.IndexedSlices(values, tf.constant([0, hvd.rank(), 0]), tf.constant([4, 1]))

        def dense(it):
            return np.array(
                [it.values.numpy()[it.indices == row].sum(0) for row in range(4)], it.values.numpy().dtype
            )

        for options in [{}, {"op": hvd.Sum}, {"prescale_factor": 0.5, "postscale_factor": 1.5}]:
            found, expected = dense(hvd.allreduce(slices, **options)), hvd.allreduce(dense(slices), **options)
            tolerance = 0 if "int" in dtype else 0.02
            np.testing.assert_allclose(found.astype(complex), expected.numpy().astype(complex), tolerance)
    x = np.float16([3, 77, 30000])
    found = hvd.allreduce(x, op=hvd.Max, prescale_factor=2.0**-26)
    np.testing.assert_array_equal(found, np.float16(np.float32(x) * 2.0**-26))
    return len(dtypes)


def test_sparse_and_dense_agree_and_factors_keep_their_precision(three):
    assert three(compare_sparse_with_dense) == [9] * 3


def gradients(module):
    ops = [module.allgather, lambda x: module.broadcast(x, 0), lambda x: module.reducescatter(x, op=hvd.Sum)]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.ones([3])
        return [float(session.run(tf.gradients(op(x), x))[0][0]) for op in ops]


def behave_as_horovod():
    counts = []
    for module in (hvd, horovod):
        model = compiled(module.DistributedOptimizer(keras.optimizers.SGD(1e-3), backward_passes_per_step=2))
        schedule = module.callbacks.LearningRateScheduleCallback(2**-10, 0.5, 1)
        history = model.fit(shard(4), epochs=4, verbose=0, callbacks=[schedule]).history
        counts.append(
            (int(model.optimizer.iterations), float(model.optimizer.learning_rate), "lr" in history)
        )
    slices = tf.IndexedSlices(tf.ones([1]), tf.zeros([1], "int32"))
    assert error_of(lambda: horovod.allreduce(slices, prescale_factor=2))[0] == "NotImplementedError"
    assert "groups" in error_of(lambda: horovod.DistributedGradientTape(None, groups=0))[1]
    assert (
        int(
            horovod.grouped_allreduce(
                [1], False, "", "", hvd.Compression.none, None, 1, 1, hvd.global_process_set
            )[0]
        )
        == 3
    )
    return gradients(hvd), gradients(horovod), counts


def test_the_compatible_module_differs_where_horovod_does(three):
    counts = [(8, 2**-11, False), (16, 2**-12, True)]
    assert three(behave_as_horovod) == [([3, 3 * root, 1], [1, root, 3], counts) for root in (1, 0, 0)]
    assert set(dir(horovod)) >= set(hvd.__all__)


SCRIPT = """
import horovod.keras, horovod.tensorflow as hvd, horovod.tensorflow.keras as hvd_keras
from horovod.tensorflow.keras.callbacks import MetricAverageCallback
hvd.init()
print("found", hvd.__name__, horovod.keras is hvd_keras, int(hvd_keras.allreduce(1, "name", False)))
"""


def test_tfwire_run_stands_in_for_horovod_unless_that_is_installed(tmp_path):
    def run(script, ranks):
        (tmp_path / "train.py").write_text(script)
        command = [sys.executable, "-m", "tfwire", "run", "-n", ranks, "train.py"]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    (tmp_path / "horovod").mkdir()
    assert run(SCRIPT, "2").count("found tfwire.compat.horovod True 2") == 2
    for name in ("__init__", "tensorflow"):
        (tmp_path / f"horovod/{name}.py").write_text(f"print('the real {name}')")
    assert "the real tensorflow" in run("import horovod.tensorflow", "1")


def test_private_names_of_tensorflow_and_keras_are_in_one_package():
    files = [it for it in Path(tfwire.__file__).parent.rglob("*.py") if it.parent.name != "_private"]
    defined, used = {"_make", "_exit"}, set()
    for file in files:
        assert not re.search(
            r"tensorflow\.python|__internal__|keras\.src|walk_stack|_getframe", file.read_text()
        )
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.FunctionDef):
                defined.add(node.name)
            elif isinstance(node, ast.Name | ast.Attribute):
                name = getattr(node, "attr", None) or node.id
                if isinstance(node.ctx, ast.Store):
                    defined.add(name)
                elif isinstance(node, ast.Attribute) and re.match("_(?!_|tfwire)", name):
                    used.add(name)
    assert used - defined == set()


def test_another_version_warns_and_a_missing_name_fails():
    package = type(sys)("keras")
    package.__version__ = "3.99.0"
    with pytest.warns(UserWarning, match="private names of keras.*not with 3.99.0"):
        _private.check_version(package)
    with pytest.raises(tfwire.Error, match="needs _gone of"):
        _private.overrides("_gone")(type("Subclass", (keras.Model,), {}))
