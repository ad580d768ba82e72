"""Folders' names and URLs, in each function that takes one."""

import os
from pathlib import Path

import numpy as np
import tensorflow as tf

import tfwire.embedding as sok
from clusters import error_of
from tables import WHOLE, new_table, own_ids, own_rows

NAMES = [
    "a b",
    "run[1]*?",
    "back\\slash",
    "100%d %s %41",
    "12:30",
    "run:/x",
    "größe",
    os.fsdecode(b"\xff\xfe"),
]


def within(folder, function):
    """So that a URL which is taken for a relative path shows."""
    before = Path.cwd()
    os.chdir(folder)
    try:
        function(folder)
    finally:
        os.chdir(before)


def assert_checkpoints_work(folder):
    table = new_table("distributed", name="t")
    manager = sok.CheckpointManager(tf.train.Checkpoint(t=table), folder, 1)
    assert manager.restore() is None
    for step in (1, 2, 2):
        manager.save(step)
    table.assign(tf.zeros_like(table))
    assert manager.restore() == 2
    assert np.array_equal(own_rows(table), WHOLE[own_ids(table)])


def use_each_folder(root):
    urls = [f"file://{root}/url a", Path(f"file://{root}/url b"), f"file://localhost{root}/url c"]
    for folder in [*NAMES, root / "path [a]", *urls]:
        assert_checkpoints_work(folder)
        sok.dump(folder, new_table("dynamic", name="t"))
        sok.load(folder, table := new_table("distributed", WHOLE * 0, "t"))
        assert np.array_equal(own_rows(table), WHOLE[own_ids(table)])


def test_any_name_and_a_file_url_work(ranks, tmp_path):
    ranks(2)(within, tmp_path, use_each_folder)
    names = [*NAMES, "path [a]", "url a", "url b", "url c"]
    assert {it.name for it in tmp_path.iterdir()} == {it.split("/")[0] for it in names}
    for name in names:
        assert (tmp_path / name / "t_0-weight").exists()
        assert len(list((tmp_path / name / "rank-1-of-2").iterdir())) == 4


def use_other_urls(root):
    table = new_table("distributed", name="t")

    def manager(url):
        return sok.CheckpointManager(tf.train.Checkpoint(t=table), url)

    unclear = [Path("ram://saved"), "file://saved/x", (root / "a b").as_uri()]
    for url in ["ram://saved", "unknown://saved", *unclear]:
        for function in (sok.dump, sok.load):
            kind, message = error_of(function, url, table)
            assert kind == "InvalidArgumentError" and str(url) in message
    for url in [*unclear, "ram://saved[1]"]:
        kind, message = error_of(manager, url)
        assert kind == "ValueError" and str(url) in message
    assert "unknown" in error_of(manager("unknown://saved").restore)[1]
    assert "unknown" in error_of(manager("unknown://saved").save, 1)[1]
    assert_checkpoints_work(f"ram://{root.name}")


def test_another_url_is_written_where_it_points_or_refused(ranks, tmp_path):
    ranks(2)(within, tmp_path, use_other_urls)
    assert not list(tmp_path.iterdir())
