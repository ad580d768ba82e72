"""tfwire.Group goes on when ranks are lost, leave or are started again."""

import functools
import time

import numpy as np
import pytest

import elastic
import tfwire
from freezing import freeze, thaw


@functools.cache
def group():
    return tfwire.Group()


def place():
    return group().rank, group().size


def total(step):
    """Of ones, over whoever is left, with the step that they have agreed on if they had to."""
    agreed = None
    while True:
        try:
            return int(group().all_reduce(np.ones(100_000))[-1]), agreed
        except tfwire.Error:
            agreed = group().reform(step + group().rank)


def failure_of(function, *arguments):
    with pytest.raises(tfwire.Error) as raised:
        function(*arguments)
    return str(raised.value)


def let_in(size):
    while group().size < size:
        if group().has_newcomers():
            group().reform(7)
        time.sleep(0.01)
    return place()


def come_back():
    return group().is_newcomer, group().step


def carriers():
    return sorted(name for name, it in tfwire.stats().items() if it.get("bytes_received"))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_survivors_agree_on_their_ranks_and_the_last_step(transport):
    with elastic.job(5, protocol=f"grpc+{transport}") as job:
        assert job.call(total, 0) == [(5, None)] * 5
        job.kill(0)
        assert job.call(total, 10) == [(4, 11)] * 4
        job.kill(2)
        job.kill(4)
        assert job.call(total, 20) == [(2, 20)] * 2
        assert job.call(place) == [(0, 2), (1, 2)]
        assert job.call(carriers) == [[transport]] * 2


def other_handle_follows():
    other = tfwire.Group()
    stale = other._group
    group().reform()
    message = failure_of(stale.all_reduce_into, np.ones(1), np.ones(1), "sum")
    return float(other.all_reduce(np.ones(1))[0]), "is re-forming the group" in message


def test_every_group_object_follows_and_the_old_generation_carries_nothing():
    with elastic.job(2) as job:
        assert job.call(other_handle_follows) == [(2, True)] * 2


@pytest.mark.parametrize("index", [0, 2])
def test_a_frozen_rank_cannot_come_back_or_go_on_alone(index):
    with elastic.job(3, TFWIRE_PEER_TIMEOUT="1s") as job:
        job.call(total, 0)
        frozen = job.tasks.pop(index)
        freeze(frozen.pid)
        assert [size for size, _ in job.call(total, 0)] == [2, 2]
        thaw(frozen.pid)
        assert "the job has gone on without this process" in frozen.call(failure_of, total, 0)
        assert "failed" in frozen.call(failure_of, barrier)


def barrier():
    group().barrier()


@pytest.mark.parametrize("index", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_restarted_task_finds_the_job_through_any_member_with_the_secret(index):
    with elastic.job(4) as job:
        job.call(total, 0)
        job.kill(0)
        job.call(total, 0)
        job.kill(2)
        job.call(total, 0)
        members = list(job.tasks.values())
        job.start(let_in, 3)
        stranger = job.restart(index, TFWIRE_SECRET="another", TFWIRE_INIT_TIMEOUT="2.5s")
        assert "TFWIRE_INIT_TIMEOUT" in stranger.call(failure_of, group)
        assert "TFWIRE_SECRET" in stranger.output()
        assert job.restart(index).call(come_back) == (True, 7)
        assert [it.result() for it in members] == [(0, 3), (1, 3)]
        assert job.call(total, 0) == [(3, None)] * 3


def test_half_without_the_first_rank_goes_on_only_once_that_task_is_back():
    with elastic.job(2) as job:
        job.call(total, 0)
        job.kill(0)
        survivor = job.tasks[1]
        survivor.start(total, 5)
        elastic.wait_until(lambda: "without a majority" in survivor.output())
        assert job.restart(0).call(come_back) == (True, 6)
        assert job.tasks[0].call(total, 0) == (2, None) and survivor.result() == (2, 6)


def retire_or_reform():
    return group().retire() if group().rank == 0 else failure_of(group().reform)


def test_below_the_minimum_a_rank_leaves_and_the_others_say_so_and_then_fail():
    with elastic.job(3, TFWIRE_MIN_RANKS="3", TFWIRE_ELASTIC_TIMEOUT="2.5s") as job:
        left, *failures = job.call(retire_or_reform)
        assert left is None and "gave up after 2.5s (TFWIRE_ELASTIC_TIMEOUT)" in failures[0]
        assert "waiting for the next group: the job is down to 2 of at least 3 ranks" in job.tasks[2].output()


def first_retires():
    return group().retire(3) if group().rank == 0 else group().reform(3)


def test_the_decision_of_a_leader_that_leaves_still_reaches_the_others():
    with elastic.job(6, TFWIRE_ELASTIC_TIMEOUT="20s") as job:
        for first in range(5):
            assert job.call(first_retires) == [None] + [3] * (5 - first)
            del job.tasks[first]


def test_a_job_without_a_secret_says_that_it_admits_nobody():
    with elastic.job(2, TFWIRE_SECRET="") as job:
        job.call(let_in_nobody)
        assert job.tasks[1].output().count("Set TFWIRE_SECRET") == 1


def let_in_nobody():
    assert not group().has_newcomers() and not group().has_newcomers()
