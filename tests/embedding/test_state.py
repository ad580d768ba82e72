"""`save`, `restore` and `export_model`."""

import contextlib
import io
import resource
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfwire.collectives as hvd
import tfwire.embedding as sok
from clusters import error_of
from recommenders import FEATURES, adam, fit, predictions, recommender
from tables import KINDS, WHOLE, assert_close, new_table, own_ids, own_rows
from tfwire.embedding._state import _files

UNSEEN = FEATURES | {"user": FEATURES["user"] + 10}


def new_model(seed):
    """An epoch ends within a round of accumulation."""
    return recommender(adam(), seed=seed, table_options={"filter_ratio": 0.5}, backward_passes_per_step=2)


def train_save_and_go_on(folder):
    model = new_model(0)
    fit(model)
    sok.save(folder, model, 1)
    fit(model)
    return predictions(model)


def restore_go_on_and_export(folder):
    model = new_model(1)
    assert sok.restore(folder, model) == 1
    fit(model)
    sok.export_model(model, folder / "served", root_rank=1)
    return predictions(model), model(UNSEEN, training=False).numpy()


def test_a_model_resumes_on_other_ranks_and_is_served(ranks, tmp_path):
    straight = ranks(2)(train_save_and_go_on, tmp_path)[0]
    resumed, unseen = ranks(3)(restore_go_on_and_export, tmp_path)[0]
    assert_close(resumed, straight)
    assert b"Tfwire" not in (tmp_path / "served/saved_model.pb").read_bytes()
    served = tf.saved_model.load(tmp_path / "served")
    assert_close(served.serve(FEATURES), resumed)
    assert_close(*served.signatures["serving_default"](**UNSEEN).values(), unseen)


def export_ragged_and_sparse(folder):
    inputs = [keras.Input([None], dtype="string", ragged=True), keras.Input([4], dtype="int64", sparse=True)]
    inputs.append(keras.Input([4], sparse=True))
    words = keras.layers.StringLookup(vocabulary=["a", "b"])

    class Words(keras.Layer):
        def __init__(self):
            super().__init__()
            self.words, self.table = words, sok.Embedding(3, 2, "sqrtn", dtype="float16", name="words")

        def call(self, text):
            return tf.cast(self.table(text.with_values(self.words(text.values))), tf.float32)

        def compute_output_spec(self, text):
            return keras.KerasTensor([None, 2])

    model = keras.Model(inputs, Words()(inputs[0]) + sok.Embedding(9, 2, "mean", name="t")(*inputs[1:]))
    ids = tf.SparseTensor([[0, 1], [0, 3]], tf.constant([8, 2], tf.int64), [2, 4])
    given = [tf.ragged.constant([["b", "?"], ["a"]]), ids, ids.with_values([0.5, 2.0])]
    sok.export_model(model, folder)
    served = tf.saved_model.load(folder)
    assert_close(served.serve(given), model(given))


def test_an_export_takes_vocabularies_and_ragged_and_sparse_inputs(ranks, tmp_path):
    ranks(2)(export_ragged_and_sparse, tmp_path)


def new_state(factor):
    tables = [new_table(kind, WHOLE * factor, kind.replace(" ", "_")) for kind in KINDS]
    return {"tables": tables, "dense": tf.Variable(float(factor), name="dense")}


def restored(folder, step=None):
    state = new_state(-1)
    with contextlib.redirect_stderr(io.StringIO()) as said:
        step = sok.restore(folder, state, step)
    factor = float(state["dense"])
    assert all(np.array_equal(own_rows(it), factor * WHOLE[own_ids(it)]) for it in state["tables"])
    return step, factor, said.getvalue()


def save_steps(folder, steps):
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(io.StringIO()) as said:
        patch.setattr(_files, "CHUNK_BYTES", 1000)
        patch.setattr(_files, "PROGRESS_SECONDS", 0)
        for step in steps:
            sok.save(folder, new_state(step), step)
    assert (f"saving step {steps[-1]}: 100%" in said.getvalue()) == (hvd.rank() == 0)


def fail_to_save_and_to_fit(folder):
    resource.setrlimit(resource.RLIMIT_FSIZE, (500 if hvd.rank() == 1 else -1, -1))
    try:
        assert "rank 1 cannot write" in error_of(sok.save, folder, new_state(9), 3)[1]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    state = new_state(5)
    state["tables"][2] = sok.DynamicVariable(WHOLE.shape[1], name="dynamic", max_capacity=4)
    assert "max_capacity" in error_of(sok.restore, folder, state)[1]
    state["tables"][2] = sok.DynamicVariable(2, name="dynamic")
    assert "has the shape" in error_of(sok.restore, folder, state)[1]
    assert float(state["dense"]) == 5


def test_saves_outlast_failures_damage_and_going_back(ranks, tmp_path):
    run = ranks(2)
    assert run(restored, tmp_path) == [(None, -1, "")] * 2
    run(save_steps, tmp_path, [1, 2, 3])
    run(fail_to_save_and_to_fit, tmp_path)
    assert {it.name.split(".")[1] for it in tmp_path.iterdir()} == {"step-2", "step-3"}
    run(save_steps, tmp_path, [0])
    run = ranks(3)
    assert (run(restored, tmp_path)[2], run(restored, tmp_path, 2)[2]) == ((0, 0, ""), (2, 2, ""))
    path = tmp_path / "save-4.step-0.rank-1-of-2.data"
    path.write_bytes(path.read_bytes()[:-1])
    for step, factor, said in run(restored, tmp_path):
        assert (step, factor) == (3, 3) and path.name in said
    for path in tmp_path.glob("*rank-0-of-2.json"):
        path.unlink()
    assert "no whole save" in run(error_of, restored, tmp_path)[0][1]


def use_a_url(url):
    """Each process has its own `ram://`, as a host has its disk."""
    save_steps(url, [1, 2, 3])
    assert restored(url) == (3, 3, "") and len(tf.io.gfile.listdir(url)) == 4

    def bounded():
        return sok.DynamicVariable(1, max_capacity=4, name="bounded")

    saved, table = bounded(), bounded()
    sok.all2all_dense_embedding(saved, [7, 4, 1, 6, 3, 0])
    sok.save(f"{url}-bounded", saved, 0)
    sok.restore(f"{url}-bounded", table)
    assert np.array_equal(sok.export(table)[0], sok.export(saved)[0]), "the order of eviction"


def test_a_url_that_the_ranks_do_not_share(ranks, tmp_path):
    ranks(2)(use_a_url, f"ram://{tmp_path.name}")


@pytest.mark.slow
def test_the_example_is_killed_resumes_on_other_ranks_and_is_served(tmp_path, request):
    example = request.config.rootpath / "examples/recommender.py"

    def train(size, folder, *options):
        command = [sys.executable, "-m", "tfwire", "run", "-n", str(size), example, folder, *options]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True)

    def served(folder):
        code = "import runpy, sys; sys.modules['tfwire'] = None; sys.argv.pop(0); runpy.run_path(sys.argv[0])"
        command = [sys.executable, "-c", code, example.with_name("serve_recommender.py"), folder]
        return np.array(subprocess.check_output(command).split(), float)

    straight = train(1, tmp_path / "a")
    assert straight.returncode == 0 and float(straight.stdout.split()[-1]) > 0.7
    assert train(2, tmp_path / "b", "--die-in-epoch=2").returncode != 0
    assert "from epoch 2 on 3 ranks" in train(3, tmp_path / "b").stdout
    np.testing.assert_allclose(served(tmp_path / "b"), served(tmp_path / "a"), atol=1e-3)
