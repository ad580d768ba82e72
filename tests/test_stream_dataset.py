"""StreamDataset in this process, fed from others."""

import collections
import contextlib
import gc
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorcom
import tensorflow as tf

import peers
from peers import TIMEOUT, Socket, assert_same, carried_by, elsewhere, free_address
from tfwire import Publisher, Subscriber
from tfwire.data import StreamDataset

NUMBER = tf.TensorSpec([], tf.int64)


@contextlib.contextmanager
def fed(signature, elements, **options):
    """A dataset on wire://, to which another process sends these elements before it closes."""
    url = f"wire://{free_address()}"
    with elsewhere(Publisher, url, timeout=TIMEOUT) as sender:
        sender.run(peers.send_all, elements)
        yield StreamDataset(url, signature, timeout=TIMEOUT, **options)


def values(dataset):
    return [it.tolist() for it in dataset.as_numpy_iterator()]


def test_tensorcom_feeds_a_pipeline_of_map_batch_and_prefetch():
    address, images = free_address(), np.random.default_rng(0).random((6, 100, 100, 3)).astype("float16")
    signature = (tf.TensorSpec([None, 100, 3], tf.float16), tf.TensorSpec([1], tf.int32))
    dataset = StreamDataset(f"zpull://{address}", output_signature=signature, timeout=TIMEOUT)
    assert dataset.element_spec == signature and dataset.cardinality() == tf.data.UNKNOWN_CARDINALITY
    batches = iter(dataset.map(lambda image, label: (-image, label[0])).batch(3).prefetch(tf.data.AUTOTUNE))
    with carried_by("zmtp"), elsewhere(tensorcom.Connection, f"zpush://{address}") as sender:
        for number, image in enumerate(images):
            sender.send([image, np.array([number], "int32")])
        for first in (0, 3):
            assert_same(
                next(batches), [-images[first : first + 3], np.arange(first, first + 3, dtype="int32")]
            )


def test_every_dtype_arrives_at_any_size():
    names = (
        "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64"
    )
    dtypes = [tf.as_dtype(name) for name in [*names.split(), "complex128"]]
    elements = [[np.ones(shape, it.as_numpy_dtype) for it in dtypes] for shape in [(), (0, 3), (100, 300)]]
    with carried_by("shm"), fed([tf.TensorSpec(None, it) for it in dtypes], elements) as dataset:
        assert_same(list(dataset.as_numpy_iterator()), elements)


def test_dicts_match_by_key_or_as_they_are_written():
    Pair = collections.namedtuple("Pair", ["y", "x"])
    signature = {
        "text": tf.TensorSpec([None], tf.string),
        "pair": Pair(NUMBER, tf.TensorSpec([], tf.float32)),
    }
    by_key = {"pair": {"x": 0.5, "y": 1}, "unused": np.zeros(3), "text": ["é", b"\0"]}
    with fed(signature, [by_key, [["é", b"\0"], 1, 0.5]]) as dataset:
        arrived = [(it["text"].tolist(), it["pair"]) for it in dataset.as_numpy_iterator()]
        assert arrived == [(["é".encode(), b"\0"], Pair(y=1, x=0.5))] * 2


def test_sparse_and_ragged_tensors_arrive_and_can_be_batched():
    signature = {
        "sparse": tf.SparseTensorSpec([None, 3], tf.float32),
        "ragged": tf.RaggedTensorSpec([None, None, None], tf.string),
    }
    sparse = {"indices": [[0, 2], [1, 0]], "values": [0.5, 2], "dense_shape": [2, 3]}
    full = {"ragged": (["a", "b", "c"], [0, 2, 2], [0, 1, 3]), "sparse": sparse}
    empty = [(np.empty((0, 2), "int64"), [], [2, 3]), ([], [0], [0])]
    with fed(signature, [full, empty]) as dataset:
        assert dataset.element_spec == signature
        (batch,) = dataset.batch(2)
    assert batch["ragged"].to_list() == [[[[b"a"], [b"b", b"c"]], []], []]
    assert tf.sparse.to_dense(batch["sparse"]).numpy().tolist() == [[[0, 0, 0.5], [2, 0, 0]], [[0] * 3] * 2]


def test_tensorflows_own_tensors_can_be_published():
    element = (
        tf.constant([[1.5, 2]], tf.bfloat16),
        tf.constant([b"a\0"]),
        tf.sparse.from_dense([[0, 7]]),
        tf.ragged.constant([[[1, 2]], []], ragged_rank=1, row_splits_dtype=tf.int32),
    )
    dataset = StreamDataset("wire://127.0.0.1:0", tuple(map(tf.type_spec_from_value, element)))
    elements = iter(dataset)
    with Publisher(dataset.urls) as sender:
        sender.send(element)
    flat = [tf.nest.flatten(it, expand_composites=True) for it in (next(elements), element)]
    assert_same(*([tensor.numpy() for tensor in tensors] for tensors in flat))


def test_an_op_that_works_in_place_spoils_no_neighbour():
    ones, spec = np.ones(50_000, "float32"), tf.TensorSpec([None], tf.float32)
    with fed((spec, spec), [[ones, ones]] * 20) as dataset:
        for changed, kept in list(dataset.map(lambda first, second: (first + 1, second))):
            assert_same([changed, kept], [ones + 1, ones])


@pytest.mark.parametrize("bind", [True, False])
def test_it_is_iterated_again_where_it_stopped_and_then_for_the_next_stream(bind):
    url = f"wire://{free_address()}"
    dataset = StreamDataset(url, NUMBER, bind=bind, timeout=TIMEOUT)
    for first in (0, 10):
        with elsewhere(Publisher, url, bind=not bind) as sender:
            sender.run(peers.send_all, range(first, first + 6))
            assert values(dataset.take(2)) == [first, first + 1]
            assert next(iter(dataset)) == first + 2
            assert values(dataset) == [first + 3, first + 4, first + 5]


@pytest.mark.parametrize("scheme", ["wire", "tcp"])
def test_datasets_share_an_address_and_the_last_one_frees_it(scheme):
    url = f"{scheme}://{free_address()}"
    first, second = (StreamDataset(url, NUMBER, timeout=TIMEOUT) for _ in range(2))
    with elsewhere(Publisher, url) as sender:
        for number, dataset in enumerate([first, second]):
            sender.send(number)
            assert next(iter(dataset)) == number
    del first, second, dataset
    gc.collect()
    with Subscriber(url), pytest.raises(tf.errors.FailedPreconditionError, match="Address already in use"):
        iter(StreamDataset(url, NUMBER))


def test_it_runs_in_a_function_and_in_a_session():
    with fed(NUMBER, range(5)) as dataset:
        assert tf.function(lambda: dataset.reduce(np.int64(0), tf.add))() == 10
    with tf.Graph().as_default(), fed(NUMBER, range(3)) as dataset, tf.compat.v1.Session() as session:
        iterator = tf.compat.v1.data.make_initializable_iterator(dataset)
        number, one_shot = iterator.get_next(), tf.compat.v1.data.make_one_shot_iterator(dataset).get_next()
        for expected in (0, 1):
            session.run(iterator.initializer)
            assert session.run(number) == expected
        assert session.run(one_shot) == 2
        with pytest.raises(tf.errors.OutOfRangeError):
            session.run(number)


def test_it_is_distributed_from_a_function():
    strategy = tf.distribute.MirroredStrategy(["/cpu:0"])
    with fed(NUMBER, range(6)) as dataset:
        batches = strategy.distribute_datasets_from_function(lambda _: dataset.batch(2))
        assert [strategy.run(tf.reduce_sum, (batch,)).numpy() for batch in batches] == [1, 5, 9]


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_checkpoint_resumes_at_the_live_stream(symbolic, tmp_path):
    url, options = f"wire://{free_address()}", tf.data.Options()
    options.experimental_symbolic_checkpoint = symbolic
    dataset = StreamDataset(url, NUMBER, timeout=TIMEOUT).enumerate().with_options(options)
    # Only a symbolic checkpoint does not wait for the read that a prefetch has begun.
    iterator = iter(dataset.prefetch(1) if symbolic else dataset)
    checkpoint = tf.train.Checkpoint(iterator=iterator)
    with elsewhere(Publisher, url) as sender:
        sender.send(10)
        assert next(iterator) == (0, 10)
        saved = checkpoint.save(tmp_path / "saved")
        sender.send(11)
        assert next(iterator) == (1, 11)
        checkpoint.restore(saved).assert_consumed()
        sender.send(12)
        assert next(iterator) == (1, 12)


BAD_MESSAGES = [
    ([b"\x93\x01"], tf.errors.DataLossError, "msgpack-numpy format: it is cut short"),
    (
        peers.json_frames([np.zeros(2, "int8")]),
        tf.errors.InvalidArgumentError,
        "json format: component 0: it is int8",
    ),
    (
        peers.nvzmq_frames([np.zeros(3)]),
        tf.errors.InvalidArgumentError,
        r"nvzmq format: component 0: .* \[3\]",
    ),
    (peers.numpy_frames([0.5, 1.5]), tf.errors.InvalidArgumentError, r"msgpack-numpy format: .* 2 component"),
    (
        peers.numpy_frames(np.zeros(999)),
        tf.errors.ResourceExhaustedError,
        "a message has .* the limit is 1000",
    ),
]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_bad_message_is_raised_or_counted_and_the_stream_goes_on(on_error):
    url, signature = f"tcp://{free_address()}", tf.TensorSpec([2], tf.float64)
    dataset = StreamDataset(url, signature, on_error=on_error, max_message_bytes=1000, timeout=TIMEOUT)
    iterator = iter(dataset)
    with elsewhere(Socket, "PUSH", url) as sender:
        for number, (frames, error, message) in enumerate(BAD_MESSAGES):
            sender.send(frames)
            sender.send(peers.json_frames([np.full(2, float(number))]))
            if on_error == "raise":
                with pytest.raises(error, match=f"{url}: {message}"):
                    next(iterator)
            assert next(iterator)[0] == number
    assert dataset.skipped == (len(BAD_MESSAGES) if on_error == "skip" else 0)


def test_a_producer_that_dies_is_an_error():
    url = f"wire://{free_address()}"
    iterator = iter(StreamDataset(url, NUMBER, timeout=TIMEOUT).prefetch(1))
    with elsewhere(Publisher, url) as sender:
        sender.send(1)
        assert next(iterator) == 1
        sender.kill()
        with pytest.raises(tf.errors.AbortedError, match="was lost before it closed the stream"):
            next(iterator)


def test_a_wait_times_out_or_is_cancelled_and_loses_nothing():
    url = f"wire://{free_address()}"
    iterator = iter(StreamDataset(url, NUMBER, timeout=0.2))
    with pytest.raises(
        tf.errors.DeadlineExceededError, match=f"no data from {url} .*: no producer is connected"
    ):
        next(iterator)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        iterator = tf.compat.v1.data.make_initializable_iterator(StreamDataset(url, NUMBER))
        number = iterator.get_next()
        session.run(iterator.initializer)
        with pytest.raises(tf.errors.DeadlineExceededError):
            session.run(number, options=tf.compat.v1.RunOptions(timeout_in_ms=300))
        with elsewhere(Publisher, url) as sender:
            sender.send(7)
            # TensorFlow's iterators stay cancelled.
            session.run(iterator.initializer)
            assert session.run(number) == 7


@pytest.mark.parametrize(
    ("url", "signature", "error", "message"),
    [
        ("zpush://127.0.0.1:1", NUMBER, ValueError, "this side's is zpull"),
        (7880, NUMBER, TypeError, "expected a URL"),
        ("wire://127.0.0.1:0", (tf.int32,), TypeError, "and not tf.int32"),
        ("wire://127.0.0.1:0", (), ValueError, "at least one tensor"),
        ("wire://127.0.0.1:0", tf.TensorSpec([], tf.variant), ValueError, 'dtype "variant" is not supported'),
    ],
)
def test_a_bad_argument_is_named_at_once(url, signature, error, message):
    with tf.Graph().as_default(), pytest.raises(error, match=message):
        StreamDataset(url, signature)


STARVED = """
import signal, sys, threading, tensorflow as tf, tfwire.data

def stream():
    return tfwire.data.StreamDataset(["wire://127.0.0.1:0", "zpull://127.0.0.1:0"], tf.TensorSpec([], "int8"))

def in_a_session():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        session.run(tf.compat.v1.data.make_one_shot_iterator(stream()).get_next())

for wait in (
    lambda: next(iter(stream())),
    lambda: next(iter(stream().batch(2).prefetch(1))),
    lambda: tf.function(lambda iterator: iterator.get_next())(iter(stream().prefetch(1))),
    in_a_session,
):
    # As a notebook does before each cell.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        wait()
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr, flush=True)
pending = iter(stream().prefetch(1))
threading.Thread(target=next, args=[pending], daemon=True).start()
sys.stdin.readline()
"""


def test_a_starved_reader_says_so_obeys_ctrl_c_and_exits_with_a_read_pending():
    command = ["env", "TFWIRE_STREAM_WARN_AFTER=500ms", sys.executable, "-c", STARVED]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as reader:

        def await_line(words):
            assert any(words in line for line in iter(reader.stderr.readline, ""))

        try:
            for _ in range(4):
                await_line("for 500ms: no producer is connected; still waiting")
                reader.send_signal(signal.SIGINT)
                await_line("interrupted")
            await_line("still waiting")
            reader.stdin.close()
            assert reader.wait(TIMEOUT) == 0
        finally:
            reader.kill()


def test_the_example_trains_keras_on_digits_from_another_process():
    example = Path(__file__).parents[1] / "examples/stream_digits/train.py"
    printed = subprocess.check_output(
        [sys.executable, example, "--url", f"wire://{free_address()}"], text=True
    )
    accuracy, transport = printed.splitlines()[-2:]
    assert float(accuracy.split()[-1].rstrip("%")) > 85 and transport.endswith("over shm")
