"""`CheckpointManager` through failures, damage and going back."""

import contextlib
import io
import itertools
import os
import resource
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tfwire
import tfwire.collectives as hvd
import tfwire.embedding as sok
from clusters import error_of
from ranks import job, processes
from tables import own_ids, own_rows

RELEASED = Path(__file__).parent / "checkpoints/0.1.0"


class State:
    """Tables, slots and dense weights, which all follow from one number."""

    def __init__(self, folder, max_to_keep=2, max_capacity=None):
        static = sok.Variable(shape=[6, 2], initializer="zeros", name="static")
        dynamic = sok.DynamicVariable(2, "zeros", name="dynamic", max_capacity=max_capacity)
        self.tables, self.dense = [static, dynamic], tf.Variable(0.0)
        self.optimizer = sok.OptimizerWrapper(tf.keras.optimizers.SGD(1.0, momentum=0.5))
        self.optimizer.build(self.tables)
        self.slots = [self.optimizer.get_slot(it, "momentum") for it in self.tables]
        self.checkpoint = tf.train.Checkpoint(
            static=static, dynamic=dynamic, dense=self.dense, optimizer=self.optimizer
        )
        self.manager = sok.CheckpointManager(self.checkpoint, folder, max_to_keep)
        self.ids = own_ids(static, 6)

    def rows(self, value):
        return np.stack([self.ids + value, -self.ids], 1).astype("float32")

    def set(self, value):
        for (static, dynamic), factor in [(self.tables, 1), (self.slots, 2)]:
            static.assign(factor * self.rows(value))
            sok.assign(dynamic, self.ids, factor * self.rows(value))
        self.dense.assign(value)
        self.optimizer.iterations.assign(value)

    def value(self):
        value = int(self.dense)
        assert int(self.optimizer.iterations) == value
        assert all(np.array_equal(own_rows(it), self.rows(value)) for it in self.tables)
        assert all(np.array_equal(own_rows(it), 2 * self.rows(value)) for it in self.slots)
        return value

    def save(self, step, value=None):
        self.set(step if value is None else value)
        self.manager.save(step)

    def restore(self):
        """The step or the error, the value, and what was said."""
        self.set(7777)
        with contextlib.redirect_stderr(io.StringIO()) as said:
            try:
                step = self.manager.restore()
            except tfwire.Error as error:
                step = str(error)
        return step, self.value(), said.getvalue()


def barrier():
    hvd.allgather_object(None)


def own_folder(folder):
    return Path(folder) / f"rank-{hvd.rank()}-of-{hvd.size()}"


def steps_in(folder):
    return sorted(int(it.stem.split("-")[1]) for it in own_folder(folder).glob("*.index"))


def save_steps(folder, steps, max_to_keep=2):
    state = State(folder, max_to_keep)
    for step in steps:
        state.save(step)


def restore(folder):
    return State(folder).restore()


def flip_bit(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def go_on_from_the_release(folder):
    state = State(folder)
    assert state.restore() == (20, 20, "")
    backup = shutil.copy(own_folder(folder) / "step-10.index", own_folder(folder) / "step-10.index.bak")
    state.save(15)
    assert (state.restore(), steps_in(folder)) == ((15, 15, ""), [10, 15, 20])
    state.save(30)
    assert (state.restore(), steps_in(folder)) == ((30, 30, ""), [15, 30])
    assert backup.exists()


def test_checkpoints_of_the_first_release_are_restored_and_then_pruned(ranks, tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    ranks(2)(go_on_from_the_release, tmp_path)


@pytest.mark.parametrize("name", ["step-20.index", "step-20.data-00000-of-00001"])
def test_damage_is_found_in_checkpoints_of_the_first_release(ranks, tmp_path, name):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    run, path = ranks(2), tmp_path / "rank-1-of-2" / name
    whole = path.read_bytes()
    for damaged in [whole[:-9], flip_bit(whole, len(whole) // 3)]:
        path.write_bytes(damaged)
        for step, value, said in run(restore, tmp_path):
            assert (step, value) == (10, 10) and "step 20 is damaged" in said


def go_back_and_forth(folder):
    folder = folder / str(hvd.rank())  # As on a disk of each host's own.
    for value, (step, kept) in enumerate(
        [
            (100, [100]),
            (200, [100, 200]),
            (300, [200, 300]),
            (300, [200, 300]),
            (300, [200, 300]),
            (0, [0, 200, 300]),
            (10, [0, 10, 200, 300]),
            (20, [10, 20, 200, 300]),
            (200, [20, 200, 300]),
            (400, [200, 400]),
        ]
    ):
        State(folder).save(step, value)
        assert (restore(folder), steps_in(folder)) == ((step, value, ""), kept)
    assert len(list(own_folder(folder).iterdir())) == 8


def test_the_step_saved_last_is_restored_and_later_ones_stay(ranks, tmp_path):
    ranks(3)(go_back_and_forth, tmp_path)


def fail_at_one_rank(folder):
    state, limits = State(folder, 1), resource.getrlimit(resource.RLIMIT_FSIZE)
    state.save(5)
    before = sorted(own_folder(folder).iterdir())
    for step in (4, 5, 6):
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]) if hvd.rank() == 2 else limits)
        try:
            kind, message = error_of(state.save, step, 99)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert kind == "Error" and "rank 2 cannot write" in message
        assert (state.restore(), sorted(own_folder(folder).iterdir())) == ((5, 5, ""), before)


def test_a_save_that_fails_at_one_rank_changes_nothing(ranks, tmp_path):
    ranks(3)(fail_at_one_rank, tmp_path)


def restore_after_each_crash(folder, step):
    """Copies this rank's folder as a crash would leave it, and restores each pair that can occur."""
    state, own, copies = State(folder / "job", 1), own_folder(folder / "job"), []
    state.save(5)

    def copy_before(function):
        def call(*arguments):
            copies.append(shutil.copytree(own, folder / f"copy-{hvd.rank()}-{len(copies)}"))
            return function(*arguments)

        return call

    with (
        mock.patch.object(state.checkpoint, "write", copy_before(state.checkpoint.write)),
        mock.patch.object(tf.io.gfile, "GFile", copy_before(tf.io.gfile.GFile)),
        mock.patch.object(tf.io.gfile, "remove", copy_before(tf.io.gfile.remove)),
    ):
        state.save(step, 99)
    copy_before(list)()
    by_files = {frozenset(it.name for it in copy.iterdir()): copy for copy in copies}
    has_written = [any(name.endswith("save-2.manifest") for name in names) for names in by_files]
    first_written, copies = has_written.index(True), list(by_files.values())
    # No rank deletes before all have written.
    pairs = [*itertools.product(range(first_written + 1), repeat=2)]
    pairs += [(it, first_written) for it in range(first_written + 1, len(copies))]
    for pair in pairs:
        shutil.rmtree(own)
        shutil.copytree(copies[pair[hvd.rank()]], own)
        assert state.restore()[:2] == ((step, 99) if min(pair) >= first_written else (5, 5))
        if pair[1] == first_written:
            state.save(6)
            assert state.restore() == (6, 6, "") and len(list(own.iterdir())) == 4
    return len(pairs)


@pytest.mark.parametrize("step", [5, *(pytest.param(it, marks=pytest.mark.slow) for it in (4, 6))])
def test_a_crash_at_any_point_leaves_the_old_save_or_the_new_one(ranks, tmp_path, step):
    assert min(ranks(2)(restore_after_each_crash, tmp_path, step)) >= 16


def save_and_die(folder):
    state = State(folder, 1)
    state.save(5)
    if hvd.rank() == 0:
        write = state.checkpoint.write
        state.checkpoint.write = lambda prefix: (write(prefix), os.kill(os.getpid(), signal.SIGKILL))
    return error_of(state.save, 5, 99)


def test_a_rank_that_is_killed_in_a_save_is_named_and_the_last_save_stays(tasks, ranks, tmp_path):
    with processes(1) as (doomed,), job([doomed, tasks[0]]) as run:
        run(sok.init)
        for task in (doomed, tasks[0]):
            task.start(save_and_die, tmp_path)
        assert "rank 0" in tasks[0].result()[1]
    for step, value, said in ranks(2)(restore, tmp_path):
        assert (step, value) == (5, 5) and "unfinished" in said


def restore_with_each_damage(folder):
    save_steps(folder / "other", [1, 2])
    state = State(folder / "job")
    state.save(1, 11)
    state.save(2, 22)
    last = folder / f"job/rank-{hvd.size() - 1}-of-{hvd.size()}"
    for name in ["step-2.index", "step-2.data-00000-of-00001", "step-2.save-2.manifest"]:
        path, whole = last / name, (last / name).read_bytes()
        strangers = [last / name.replace("-2", "-1"), folder / "other" / last.name / name]
        strangers += [folder / f"job/rank-0-of-{hvd.size()}" / name] if hvd.size() > 1 else []
        cut, flipped = whole[: len(whole) // 2], flip_bit(whole, len(whole) // 2)
        for damaged in [None, b"", cut, flipped, *(it.read_bytes() for it in strangers)]:
            barrier()
            if hvd.rank() == 0:
                path.unlink() if damaged is None else path.write_bytes(damaged)
            barrier()
            step, value, said = state.restore()
            assert (step, value) == (1, 11) and "step 2 is damaged" in said and name in said
        if hvd.rank() == 0:
            is_text = name.endswith("manifest")
            path.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n\r\n") if is_text else whole)
        barrier()
        assert state.restore() == (2, 22, "")


@pytest.mark.parametrize("size", [3, pytest.param(1, marks=pytest.mark.slow)])
def test_damage_in_any_file_is_named_and_the_step_before_is_restored(ranks, tmp_path, size):
    ranks(size)(restore_with_each_damage, tmp_path)


def save_after_damage(folder):
    state = State(folder)
    state.save(1)
    state.save(2)
    (own_folder(folder) / "step-2.index").write_bytes(b"?")
    assert state.restore()[:2] == (1, 1)
    state.save(3)
    assert steps_in(folder) == [1, 3]


def test_a_damaged_step_does_not_count_as_one_to_keep(ranks, tmp_path):
    ranks(2)(save_after_damage, tmp_path)


def restore_from_the_next_host(folder):
    save_steps(folder / str(hvd.rank()), [1])
    return restore(folder / str((hvd.rank() + 1) % hvd.size()))


def test_restore_gives_none_only_if_no_rank_has_anything(ranks, tmp_path):
    run = ranks(3)
    assert run(restore, tmp_path / "job") == [(None, 7777, "")] * 3
    for name in ("job", "other"):
        run(save_steps, tmp_path / name, [1, 2], 1)
    shutil.rmtree(tmp_path / "job/rank-1-of-3")
    for error, value, _ in run(restore, tmp_path / "job"):
        assert "rank-1-of-3/step-2.index is missing" in error and value == 7777
    shutil.move(tmp_path / "other/rank-1-of-3", tmp_path / "job")
    for error, value, _ in run(restore, tmp_path / "job"):
        assert "ranks 0 and 1 have their files from different saves" in error and value == 7777
    for error, value, _ in run(restore_from_the_next_host, tmp_path):
        assert "checkpoints of rank 1 at rank 0" in error and value == 7777


def restore_into_a_small_table(folder):
    save_steps(folder, [1])
    return error_of(State(folder, max_capacity=2).manager.restore)[1]


def test_a_table_that_cannot_hold_the_checkpoint_is_an_error(ranks, tmp_path):
    for message in ranks(2)(restore_into_a_small_table, tmp_path):
        assert "cannot hold 3 keys at one rank: its capacity is 2" in message and "only in part" in message


def keep_all(folder):
    save_steps(folder, range(4), max_to_keep=None)
    return steps_in(folder)


def test_without_a_limit_every_step_is_kept(ranks, tmp_path):
    assert ranks(2)(keep_all, tmp_path) == [[0, 1, 2, 3]] * 2
