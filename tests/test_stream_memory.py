"""Elements in memory that a publisher shares with its reader."""

import functools
import os
import re
import signal
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import forks
import tfwire
from peers import ANYWHERE, TIMEOUT, assert_same, carried_by, free_address
from tfwire import Publisher, Subscriber
from tfwire.data import StreamDataset

SIZE = 1 << 18


@pytest.fixture
def publisher(reader):
    with Publisher(reader.urls, timeout=TIMEOUT) as opened:
        opened.send([0])
        reader.recv()
        yield opened


def file_of(array):
    """The inode that is mapped at an array's address. It is 0 for private memory."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end, inode = re.match(r"(\w+)-(\w+) \S+ \S+ \S+ (\d+)", line).groups()
        if int(start, 16) <= array.ctypes.data < int(end, 16):
            return int(inode)
    raise AssertionError("it is not mapped")


def fill(publisher, number):
    with publisher.reserve((SIZE, "int32")) as array:
        array[:] = number
    return array


def produce(url, count, dies=False, **options):
    with Publisher(url, timeout=TIMEOUT, **options) as publisher:
        for number in range(count):
            fill(publisher, number)
            publisher.flush()
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_reserved_array_is_the_readers_memory_and_is_read_only_afterwards(publisher, reader):
    with carried_by("shm"):
        filled = fill(publisher, 7)
        (received,) = reader.recv()
    assert file_of(received) == file_of(filled) != 0 and (received == 7).all()
    assert reader.stats["shared"] == publisher.stats["shared"] == 1
    with pytest.raises(ValueError, match="read-only"):
        filled[0] = 8


def test_reserve_keeps_the_structure_and_takes_whatever_has_a_shape(publisher, reader):
    layout = {
        "pair": [tf.TensorSpec([2, 3], tf.bfloat16), np.zeros((0, 4), "int8")],
        "scalar": ((), float),
        "large": ([300, 300], tf.uint8),
    }
    with publisher.reserve(layout) as element:
        for array in tf.nest.flatten(element):
            array[...] = 3
    pair = [np.full((2, 3), 3, ml_dtypes.bfloat16), np.zeros((0, 4), "int8")]
    assert_same(
        reader.recv(), {"pair": pair, "scalar": np.array(3.0), "large": np.full((300, 300), 3, "uint8")}
    )


def test_a_view_that_outlives_the_with_cannot_change_what_was_sent(publisher, reader):
    with publisher.reserve(((4, SIZE), "uint8")) as array:
        for row in array:
            row[:] = 1
    row[:] = 2
    assert (reader.recv()[0] == 1).all()


def test_an_open_reservation_holds_up_neither_another_nor_close(reader):
    publisher = Publisher(reader.urls, timeout=TIMEOUT, buffer_bytes=1000)
    with pytest.raises(tfwire.Error, match="the publisher is closed"), publisher.reserve((SIZE, "int32")):
        fill(publisher, 5)
        publisher.close()
    assert [np.unique(array).tolist() for (array,) in reader] == [[5]]


def test_no_memory_is_shared_for_an_element_that_the_reader_will_refuse():
    with (
        Subscriber(ANYWHERE, timeout=TIMEOUT, max_message_bytes=SIZE) as reader,
        Publisher(reader.urls, timeout=TIMEOUT) as publisher,
    ):
        publisher.send([0])
        reader.recv()
        assert file_of(fill(publisher, 1)) == 0
        with pytest.raises(ValueError, match="limit"):
            reader.recv()


def test_a_failed_with_sends_nothing_and_gives_its_room_back(reader):
    with Publisher(reader.urls, timeout=TIMEOUT, buffer_bytes=1000) as publisher:
        with pytest.raises(KeyError), publisher.reserve((SIZE, "int32")) as abandoned:
            raise KeyError
        fill(publisher, 5)
        abandoned[:] = 6
    assert [np.unique(array).tolist() for (array,) in reader] == [[5]]


@pytest.mark.parametrize(
    ("layout", "error", "message"),
    [
        (tf.TensorSpec([None, 3]), TypeError, r"\(None, 3\), but every size must be a number"),
        ({"a": ((2,), str)}, TypeError, r"\['a'\]: strings cannot be filled in place"),
        ([3, 4], TypeError, r"3 is not a \(shape, dtype\)"),
        (((2,), "floaty"), TypeError, "floaty"),
        (((2,), ">f4"), ValueError, "byte order"),
        (((2**40, 2**40), "int8"), ValueError, "overflows"),
        (((2**40,), "float32"), ValueError, "TFWIRE_MAX_TENSOR"),
        ([], ValueError, "1 to 4096 arrays"),
    ],
)
def test_a_bad_layout_is_refused(layout, error, message, publisher):
    with pytest.raises(error, match=message), publisher.reserve(layout):
        pass


@pytest.mark.parametrize(
    "format", ["tenbin", "tenbin-single", "nvzmq", "zmq-ops", "msgpack-numpy", "json", "wire"]
)
def test_reserve_works_over_zeromq(format):
    with Subscriber("zpull://127.0.0.1:0", timeout=TIMEOUT) as reader, carried_by("zmtp"):
        publisher = Publisher(reader.urls[0].replace("pull", "push"), format=format)
        with publisher, publisher.reserve([(5, "int32"), ((2, 2), "float32")]) as (first, second):
            first[:], second[:] = 1, 2
        assert_same(reader.recv(), [np.ones(5, "int32"), np.full((2, 2), 2, "float32")])


def test_a_reader_that_keeps_everything_gets_copies_and_its_tensors_outlive_the_publisher():
    url = f"wire://{free_address()}"
    dataset = StreamDataset(url, tf.TensorSpec([SIZE], tf.int32), timeout=TIMEOUT, on_lost="skip")
    with forks.launch([{}]) as (task,), carried_by("shm"):
        task.start(functools.partial(produce, dies=True, buffer_bytes=8 << 20), url, 200)
        cached = dataset.cache()
        for _ in range(2):
            assert [np.unique(it).tolist() for it in cached] == [[number] for number in range(200)]
    assert 0 < dataset.stats["shared"] < 200 and dataset.stats["lost_producers"] == 1


def test_tensors_that_are_held_stay_unchanged_while_others_are_used_again():
    url = f"wire://{free_address()}"
    dataset = StreamDataset(url, tf.TensorSpec([SIZE], tf.int32), timeout=TIMEOUT)
    with forks.launch([{}]) as (task,):
        task.start(produce, url, 300)
        held = [tensor for number, tensor in enumerate(dataset.prefetch(2)) if number % 30 == 0]
    assert [np.unique(it).tolist() for it in held] == [[number] for number in range(0, 300, 30)]
    assert dataset.stats["shared"] > 250


@pytest.mark.parametrize("equal_shares", [False, True])
def test_two_readers_never_map_the_same_memory(equal_shares):
    with Subscriber(ANYWHERE, timeout=TIMEOUT) as one, Subscriber(ANYWHERE, timeout=TIMEOUT) as other:
        produce(one.urls + other.urls, 20, equal_shares=equal_shares)
        arrays = [[array for (array,) in reader] for reader in (one, other)]
    first, second = ({file_of(array) for array in share} - {0} for share in arrays)
    assert sorted(int(array[-1]) for share in arrays for array in share) == list(range(20))
    assert not first & second and bool(first and second) == equal_shares


def test_a_forked_readers_arrays_stay_unchanged_when_its_parent_reads_on(publisher, reader):
    fill(publisher, 1)
    (array,) = reader.recv()
    wait, go = os.pipe()
    if (child := os.fork()) == 0:
        os.read(wait, 1)
        os._exit(0 if (array == 1).all() else 1)
    del array
    for number in range(2, 20):
        fill(publisher, number)
        assert (reader.recv()[0] == number).all()
    os.write(go, b"x")
    assert os.waitpid(child, 0)[1] == 0


def test_over_tcp_reserve_works_by_copying(reader):
    with forks.launch([{"TFWIRE_TRANSPORTS": "tcp"}]) as (task,), carried_by("tcp"):
        task.start(produce, reader.urls, 3)
        assert [np.unique(array).tolist() for (array,) in reader] == [[0], [1], [2]]
    assert reader.stats["shared"] == 0
