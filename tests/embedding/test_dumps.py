"""Dumps that must not be loaded or replaced. The crate's own tests have each kind of damage."""

import contextlib
import io
import os
import resource
import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf

import tfwire.collectives as hvd
import tfwire.embedding as sok
from clusters import error_of
from ranks import job, processes
from tables import KINDS, WHOLE, new_table, own_ids, own_rows, wrapped


def new_tables(factor):
    return [new_table(kind, WHOLE * factor, kind.replace(" ", "_")) for kind in KINDS]


def assert_rows(tables, factor):
    assert all(np.array_equal(own_rows(it), factor * WHOLE[own_ids(it)]) for it in tables)


def load_copies(folder):
    optimizer, is_last = wrapped("Keras 3", "Adam"), hvd.rank() == hvd.size() - 1
    tables = new_tables(1)
    sok.dump(folder / "old", tables, optimizer)
    optimizer.iterations.assign(7)
    sok.dump(folder / "later", tables, optimizer)
    sok.dump(folder / "new", new_tables(2), wrapped("Keras 3", "Adam"))
    tables, optimizer = new_tables(3), wrapped("Keras 3", "Adam")
    for other in ("later", "new"):
        kind, message = error_of(sok.load, folder / (other if is_last else "old"), tables, optimizer)
        assert kind == "FailedPreconditionError" and f"{folder / other} at rank 2" in message

    own = shutil.copytree(folder / "later", folder / str(hvd.rank()))
    for path in sorted(own.glob("*-*")):
        whole = path.read_bytes()
        if is_last:
            path.write_bytes(whole[:-5] + bytes([whole[-5] ^ 1]) + whole[-4:])
        kind, message = error_of(sok.load, own, tables, optimizer)
        assert kind == "DataLossError" and f"2/{path.name}" in message
        path.write_bytes(whole)
    assert_rows(tables, 3)
    assert int(optimizer.iterations) == 0
    sok.load(own, tables, optimizer)
    assert_rows(tables, 1)
    assert int(optimizer.iterations) == 7

    for path in own.glob("*-manifest"):
        path.unlink()
    with contextlib.redirect_stderr(io.StringIO()) as said:
        sok.load(own, tables, optimizer)
    assert "no manifest with a step count" in said.getvalue()


def test_all_ranks_load_one_dump_and_each_checks_its_copy(ranks, tmp_path):
    ranks(3)(load_copies, tmp_path)


def use_similar_names(folder):
    names = ["a/b", "A/b", "a/b_0", "a"]
    for factor, name in enumerate(names):
        sok.dump(folder, new_table("distributed", WHOLE * factor, name))
    for function in (sok.dump, sok.load):
        kind, message = error_of(function, folder, new_table("distributed", name="a.b"))
        assert kind == "InvalidArgumentError" and '"a/b:0"' in message and '"a.b:0"' in message
    for factor, name in enumerate(names):
        sok.load(folder, table := new_table("distributed", -WHOLE, name))
        assert_rows([table], factor)


def test_tables_with_similar_names_keep_to_their_own_files(ranks, tmp_path):
    ranks(2)(use_similar_names, tmp_path)


@contextlib.contextmanager
def spare_memory(size):
    """At rank 0."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (used + size, limits[1]) if hvd.rank() == 0 else limits)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def run_out_of_memory(folder):
    def new_pair(value):
        small = sok.Variable(shape=[4, 2], initializer=value, name="small")
        return [small, sok.DynamicVariable(1024, value, name="large")]

    saved, empty = new_pair("1"), new_pair("2")
    saved[1].sparse_read(own_ids(saved[1], 20_000))
    sok.dump(folder, saved)
    with spare_memory(20 << 20):
        kind, message = error_of(sok.load, folder, empty)
    assert kind == "ResourceExhaustedError" and "no memory" in message
    assert np.all(empty[0].numpy() == 2) and int(empty[1].size[0]) == 0

    # Its first use in place must copy it, since `shared` has the same memory.
    static = sok.Variable(shape=[40_000, 1024], initializer="1", name="static")
    shared = tf.identity(static)
    with spare_memory(20 << 20):
        assert "memory" in error_of(sok.dump, folder, static)[1]
    del shared
    sok.load(folder, empty)
    assert np.all(empty[0].numpy() == 1) and int(empty[1].size[0]) == 10_000


def test_running_out_of_memory_is_an_error_at_every_rank_and_changes_nothing(tasks, tmp_path):
    # A new process, which has no freed memory to fall back on.
    with processes(1) as (limited,), job([limited, tasks[0]]) as run:
        run(sok.init)
        run(run_out_of_memory, tmp_path)
