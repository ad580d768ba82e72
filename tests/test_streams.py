"""Publisher and Subscriber on wire://, without TensorFlow."""

import ctypes
import multiprocessing
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse

import forks
import peers
import tfwire
from freezing import freeze
from peers import ANYWHERE, TIMEOUT, assert_same, carried_by, elsewhere
from tfwire import Publisher, Subscriber
from tfwire._library import LIBRARY

BLOCK = np.arange(4 * 50 * 60, dtype="float32").reshape(4, 50, 60)


@pytest.fixture
def echo(reader):
    with Publisher(reader.urls, timeout=TIMEOUT) as sender:
        yield lambda element: sender.send(element) or reader.recv()


def publish(url, elements):
    peers.send_all(Publisher(url), elements)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_elements_come_in_order_over_the_best_transport_and_then_the_end(transport, reader):
    elements = [[np.full(size, size % 251, "uint8")] for size in (0, 1, 40_000, 9_600_000, 3)]
    with forks.launch([{"TFWIRE_TRANSPORTS": transport}]) as (task,), carried_by(transport):
        task.call(publish, reader.urls, elements)
        assert_same(list(reader), elements)
    with pytest.raises(EOFError):
        reader.recv()


def test_any_strides_and_either_byte_order_are_sent(echo):
    unaligned = np.frombuffer(bytes(range(17)), "int32", offset=1)
    views = [BLOCK.T, BLOCK[::-1, 1::7, ::-2], BLOCK[1:3, 2:], BLOCK[:0].T, BLOCK[0, 0, 0], unaligned]
    views += [np.broadcast_to(BLOCK[0, 0], (3, 60)), BLOCK.astype(">c16")[..., 3], BLOCK > 7]
    assert_same(echo(views), views)
    assert_same(echo(BLOCK), [BLOCK])


def test_structures_strings_and_bfloat16_arrive_as_they_were_sent(echo):
    halves = BLOCK.astype(ml_dtypes.bfloat16)
    assert_same(
        echo({"a/b": (halves, {"0": 3}), "é": [0.5, 1]}), {"a/b": [halves, {"0": 3}], "é": np.array([0.5, 1])}
    )
    strings = echo(["é", b"\0\0", [b"a\0", b""], np.array([["x"], ["yz"]]), np.array([], "S1")])
    assert [it.tolist() for it in strings] == ["é".encode(), b"\0\0", [b"a\0", b""], [[b"x"], [b"yz"]], []]


def test_a_scipy_matrix_is_sent_as_a_sparse_tensor_in_canonical_order(echo):
    matrix = scipy.sparse.dok_matrix(np.array([[0, 1.5, 0], [2.5, 0, 0]])).tocsc()
    assert_same(echo(matrix), [np.array([[0, 1], [1, 0]]), np.array([1.5, 2.5]), np.array([2, 3])])


class OnlyDlpack:
    def __init__(self, array, device=1):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, lambda: (device, 0)


def test_dlpack_goes_in_and_comes_out(echo):
    views = [BLOCK, BLOCK[1:, ::-3].T, BLOCK > 7, BLOCK[:0], np.array(3, "uint16")]
    assert_same([np.from_dlpack(it) for it in echo([OnlyDlpack(view) for view in views])], views)
    with pytest.raises(TypeError, match=r"component \[0\]: it is on a device"):
        echo([OnlyDlpack(BLOCK, device=2)])


def test_an_array_may_be_reused_at_once_and_one_received_is_the_readers_own(reader):
    array = np.empty(1 << 20, "int32")
    with Publisher(reader.urls, timeout=TIMEOUT) as sender:
        for number in range(10):
            array[:] = number
            sender.send([array])
    received = [array for (array,) in reader]
    reader.close()
    for array in received:
        array += 1
    assert [np.unique(array).tolist() for array in received] == [[number + 1] for number in range(10)]
    held = tfwire.pool_stats()["tensors"]
    del array, received
    assert held - tfwire.pool_stats()["tensors"] >= (10 - reader.stats["shared"]) * 4 << 20


@pytest.mark.parametrize(
    ("element", "error", "message"),
    [
        ([], ValueError, "1 to 4096 arrays, not 0"),
        ({"x": None}, TypeError, r"component \['x'\]: it holds None"),
        ([[[1], [2, 3]]], TypeError, r"component \[0\]"),
        ([np.zeros(1, "datetime64[s]")], ValueError, r'component 0: the dtype "<M8\[s\]"'),
        ([np.zeros(1, "i4,i4")], ValueError, "is not supported"),
    ],
)
def test_what_is_no_array_is_refused_and_the_publisher_still_works(element, error, message, echo):
    with pytest.raises(error, match=message):
        echo(element)
    assert echo([1]) == [1]


@pytest.mark.parametrize(
    ("side", "url", "options", "message"),
    [
        (Subscriber, "localhost:8089", {}, "expected SCHEME://HOST:PORT"),
        (Subscriber, [], {}, "needs a URL"),
        (Subscriber, "zpull://127.0.0.1:0", {"format": "npy"}, 'no format is named "npy"; there are tenbin'),
        (Subscriber, ANYWHERE, {"on_error": "ignore"}, "expected `raise` or `skip`"),
        (Subscriber, ANYWHERE, {"buffer_bytes": 0}, "buffer_bytes is a whole number"),
        (Subscriber, ANYWHERE, {"timeout": -1}, "timeout is a number of seconds"),
        (Subscriber, "zpull://127.0.0.1:0", {"producers": 2}, "a ZeroMQ stream never ends"),
        (Publisher, "zpull://127.0.0.1:1", {}, "this side's is zpush"),
        (Publisher, ANYWHERE, {"bind": True, "format": "json"}, "has its own format"),
        (Publisher, ["zrpush://127.0.0.1:0", "zpub://127.0.0.1:0"], {}, "each needs its own publisher"),
    ],
)
def test_a_bad_argument_is_named(side, url, options, message):
    with pytest.raises(ValueError, match=message):
        side(url, **options)


def test_processes_share_their_elements_out_among_readers():
    with Subscriber(ANYWHERE, producers=2) as first, Subscriber(ANYWHERE, producers=2) as second:
        urls = first.urls + second.urls
        with (
            elsewhere(Publisher, urls) as odd,
            elsewhere(Publisher, urls) as even,
            ThreadPoolExecutor() as threads,
        ):
            for start, sender in enumerate([even, odd]):
                sender.run(peers.send_all, [[number, BLOCK] for number in range(start, 200, 2)])
            shares = threads.map(lambda reader: [int(number) for number, _ in reader], [first, second])
            assert sorted(number for share in shares for number in share) == list(range(200))


def test_a_producer_that_is_killed_is_an_error_and_another_may_follow(reader):
    with elsewhere(Publisher, reader.urls) as sender:
        sender.send([1, BLOCK])
        sender.flush()
        sender.kill()
        assert reader.recv()[0] == 1
        with pytest.raises(
            ConnectionError, match=rf"{reader.urls[0]}: .*process {sender.task.pid}.* was lost"
        ):
            reader.recv()
    publish(reader.urls, [[2]])
    assert list(reader) == [[2]]


def test_a_frozen_producer_is_an_error():
    script = "import sys, tfwire; r = tfwire.Subscriber(sys.argv[1]); print(r.recv(), flush=True); r.recv()"
    url, pipes = f"wire://{peers.free_address()}", {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = ["env", "TFWIRE_PEER_TIMEOUT=2s", sys.executable, "-c", script, url]
    with elsewhere(Publisher, url) as sender, subprocess.Popen(command, text=True, **pipes) as reader:
        sender.send([1])
        assert reader.stdout.readline() == "[array(1)]\n"
        freeze(sender.task.pid)
        assert "no sign of life for 2s" in reader.communicate()[1]
        sender.kill()


def test_a_publisher_that_fails_or_is_forgotten_delivers_and_is_no_end(reader):
    with pytest.raises(ZeroDivisionError), Publisher(reader.urls) as sender:
        sender.send([1])
        sender.send([1 / 0])
    Publisher(reader.urls).send([2])
    subprocess.run(
        [sys.executable, "-c", f"import tfwire; p = tfwire.Publisher({reader.urls}); p.send([3])"], check=True
    )
    numbers, losses = [], 0
    while losses < 3:
        try:
            numbers += reader.recv()
        except ConnectionError:
            losses += 1
    assert sorted(numbers) == [1, 2, 3]


class Filler(Publisher):
    def fill(self):
        """How many blocks it takes before it has no room, and the memory that it then holds."""
        for count in range(10_000):
            try:
                self.send([BLOCK], timeout=0.5)
            except TimeoutError:
                return count, tfwire.pool_stats()["tensors"]
        raise AssertionError("it never waits")


def test_a_fast_producer_against_a_stalled_reader_stays_under_the_caps():
    before = tfwire.pool_stats()["tensors"]
    with (
        Subscriber(ANYWHERE, buffer_bytes=4 << 20) as reader,
        elsewhere(Filler, reader.urls, buffer_bytes=2 << 20) as sender,
    ):
        count, held_there = sender.fill()
        # The pool rounds a buffer up by at most a quarter.
        assert held_there <= 1.25 * (2 << 20) and tfwire.pool_stats()["tensors"] - before <= 1.25 * (4 << 20)
        assert count * BLOCK.nbytes <= 6 << 20
        sender.run(peers.send_all, [])
        assert sum(1 for _ in reader) == count


def test_waits_release_the_gil_and_closing_ends_them(reader):
    with ThreadPoolExecutor() as threads, Publisher(reader.urls, buffer_bytes=1) as sender:
        received = threads.submit(lambda: [reader.recv()[0] for _ in range(100)])
        list(threads.map(lambda number: sender.send([number, BLOCK]), range(100)))
        assert sorted(received.result()) == list(range(100))
        waiting = threads.submit(reader.recv)
        reader.close()
        with pytest.raises(tfwire.Error, match="the subscriber is closed"):
            waiting.result()
    with pytest.raises(tfwire.Error, match="the publisher is closed"):
        sender.send([1])


def test_ctrl_c_ends_a_wait_and_nothing_is_lost():
    def interrupted(call, *arguments):
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            call(*arguments)

    sender = Publisher(ANYWHERE, bind=True, buffer_bytes=1)
    sender.send([1])
    interrupted(sender.send, [2])
    interrupted(sender.close)
    with Subscriber(sender.urls, bind=False) as reader:
        assert reader.recv() == [1]
        interrupted(reader.recv)
        sender.close()
        assert list(reader) == []


def fork_after_opening():
    with Subscriber(ANYWHERE, timeout=TIMEOUT) as reader:
        url = reader.urls[0]

        def child():
            try:
                reader.recv()
            except tfwire.Error as error:
                reader.close()
                publish(url, [[str(error), BLOCK]])

        multiprocessing.get_context("fork").Process(target=child).start()
        return [text.item() for text, _ in reader]


def test_a_forked_child_opens_its_own_and_leaves_the_parents_alone():
    with forks.launch([{}]) as (task,):
        assert task.call(fork_after_opening) == [b"it was opened before a fork; open one in this process"]


def test_nothing_here_needs_tensorflow_or_libzmq():
    script = """
import sys, tfwire
assert "numpy" not in sys.modules
from tfwire.compat.zmq_ops import dump_arrays
reader = tfwire.Subscriber("tcp://127.0.0.1:0")
with tfwire.Publisher(reader.urls) as sender:
    sender.send([len(dump_arrays([1]))])
print(reader.recv(), "tensorflow" in sys.modules, "zmq" in open("/proc/self/maps").read())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[array(24)] False False\n"
    assert not hasattr(ctypes.CDLL(str(LIBRARY)), "zmq_socket")
