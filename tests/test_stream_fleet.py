"""Many producers, many epochs, and what people put in their elements."""

import contextlib
import re
import subprocess
import sys
import time
from pathlib import Path

import keras
import ml_dtypes
import msgpack
import numpy as np
import pytest
import tensorflow as tf
import zmq

import forks
import tfwire
from manual import ROOT, blocks
from peers import ANYWHERE, TIMEOUT, free_address
from tfwire import Publisher, Subscriber
from tfwire.data import StreamDataset

NUMBER = tf.TensorSpec([], tf.int64)


def produce(url, first, counts, pause):
    with Publisher(url, timeout=TIMEOUT, epochs=True) as publisher:
        for epoch, count in enumerate(counts):
            for index in range(count):
                time.sleep(pause)
                publisher.send(
                    (np.full((1, 1), 100 * epoch + first + index, "float32"), np.zeros((1, 1), "float32"))
                )
            publisher.end_epoch()


@pytest.mark.parametrize(
    ("counts", "epochs_of_a_fit"), [((10, 10, 10), 3), ((10, 4, 10), 3), ((4, 10, 4), 3), ((4, 10, 12), 1)]
)
def test_keras_trains_each_epoch_on_that_epochs_elements(counts, epochs_of_a_fit):
    url = f"wire://{free_address()}"
    stream = StreamDataset(url, (tf.TensorSpec([1, 1]),) * 2, producers=2, timeout=TIMEOUT)
    seen, epochs = [], []

    class Recorder(keras.layers.Dense):
        def call(self, inputs):
            tf.numpy_function(lambda it: seen.append(int(it.item())), [inputs], [])
            return super().call(inputs)

    def end_epoch(epoch, logs):
        epochs.append([number for number in seen if number != 1])
        seen.clear()

    model = keras.Sequential([keras.Input([1]), Recorder(1)])
    model.compile("adam", "mse", jit_compile=False)
    with forks.launch([{}] * 2) as (quick, slow):
        quick.start(produce, url, 10, counts, 0)
        slow.start(produce, url, 50, counts, 0.01)
        for first in range(0, 3, epochs_of_a_fit):
            model.fit(
                stream,
                initial_epoch=first,
                epochs=first + epochs_of_a_fit,
                shuffle=False,
                verbose=0,
                callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=end_epoch)],
            )
    for epoch, numbers in enumerate(epochs):
        assert len(set(numbers)) == len(numbers) and {number // 100 for number in numbers} == {epoch}
    assert sum(map(len, epochs)) + stream.stats["dropped"] == 2 * sum(counts)
    # Keras cuts a longer epoch at about the length of the first.
    assert (stream.stats["dropped"] > 0) == (max(counts[:epochs_of_a_fit]) > counts[0])


def test_a_new_iterator_drops_the_rest_of_the_epoch_and_says_so(capfd):
    url = f"wire://{free_address()}"
    dataset = StreamDataset(url, NUMBER, timeout=TIMEOUT)
    with Publisher(url, epochs=True, timeout=TIMEOUT) as publisher:
        for number in range(15):
            publisher.send([number])
            if number % 5 == 4:
                publisher.end_epoch()
        iter(dataset)
        assert list(dataset.take(2).as_numpy_iterator()) == [0, 1]
        assert list(dataset.repeat(2).as_numpy_iterator()) == list(range(5, 15))
    assert dataset.stats["dropped"] == 3 and "dropped 3 element(s)" in capfd.readouterr().err
    assert tfwire.stats()["streams"]["dropped"] >= 3
    assert re.search(r"^tfwire_stream_dropped_elements_total [1-9]", tfwire.prometheus(), re.MULTILINE)


@pytest.mark.parametrize(("read", "dropped"), [(0, 0), (2, 3), (5, 0)])
def test_closing_within_an_epoch_reports_the_rest_of_it(read, dropped, capfd):
    with Subscriber(ANYWHERE, timeout=TIMEOUT) as reader:
        with Publisher(reader.urls, epochs=True, timeout=TIMEOUT) as publisher:
            for number in range(10):
                publisher.send([number])
                if number % 5 == 4:
                    publisher.end_epoch()
        assert [reader.recv()[0] for _ in range(read)] == list(range(read))
        before = tfwire.stats()["streams"]["dropped"]
    assert tfwire.stats()["streams"]["dropped"] - before == dropped
    assert re.findall(r"dropped (\d+) element", capfd.readouterr().err) == [str(dropped)] * bool(dropped)


SHORT_EPOCH_THEN_LONG = """
import sys, keras, numpy as np, tensorflow as tf, tfwire.data

stream = tfwire.data.StreamDataset(sys.argv[1], (tf.TensorSpec([1, 1]),) * 2, timeout=60)
model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
model.compile("sgd", "mse")
with tfwire.Publisher(sys.argv[1], epochs=True, timeout=60) as publisher:
    for count in (2, 20):
        for _ in range(count):
            publisher.send((np.zeros((1, 1), "float32"),) * 2)
        publisher.end_epoch()
    model.fit(stream, epochs=2, verbose=0)
print(22 - int(model.optimizer.iterations))
"""


@pytest.mark.slow
def test_what_keras_leaves_of_the_last_epoch_is_logged_at_the_exit():
    command = [sys.executable, "-c", SHORT_EPOCH_THEN_LONG, f"wire://{free_address()}"]
    job = subprocess.run(command, capture_output=True, text=True, check=True)
    assert int(job.stdout) > 0 and f"dropped {int(job.stdout)} element(s)" in job.stderr


def test_each_reader_that_refuses_a_publisher_is_logged_once():
    script = "import os, sys, tfwire; p = tfwire.Publisher(sys.argv[1:]); sys.stdin.read(); os._exit(0)"
    with Subscriber(ANYWHERE) as first, Subscriber(ANYWHERE) as second:
        refusing = first.urls + second.urls
        command = ["env", "TFWIRE_SECRET=another", sys.executable, "-c", script]
        command += [*refusing, f"wire://{free_address()}"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as publisher:
            log = publisher.stderr.readline() + publisher.stderr.readline()
            time.sleep(1.5)  # It retries several times meanwhile.
            publisher.stdin.close()
            log += publisher.stderr.read()
    assert sorted(re.findall(r"(wire://\S+): .*TFWIRE_SECRET", log)) == sorted(refusing), log


def test_each_loop_over_a_subscriber_reads_one_epoch():
    with Subscriber(ANYWHERE, timeout=TIMEOUT) as reader:
        with Publisher(reader.urls, timeout=TIMEOUT) as publisher:
            for number in range(3):
                publisher.send([number])
                publisher.end_epoch()
        assert reader.recv() == [0]
        with pytest.raises(EOFError, match="the epoch has ended"):
            reader.recv()
        assert [list(reader), list(reader), reader.has_ended] == [[[1]], [[2]], False]
        assert list(reader) == [] and reader.has_ended


@pytest.mark.parametrize(
    ("open_it", "message"),
    [
        (lambda: Subscriber(ANYWHERE, on_lost="ignore"), "expected `raise` or `skip`"),
        (lambda: Subscriber("zpull://127.0.0.1:0", on_lost="skip"), "ZeroMQ does not report lost peers"),
        (lambda: Publisher("zrpush://127.0.0.1:0", equal_shares=True), "are for wire://"),
        (lambda: Publisher("zrpush://127.0.0.1:0").end_epoch(), "epochs are for wire://"),
        (lambda: Publisher(ANYWHERE, bind=True, epochs=5), "True or False, not 5"),
    ],
)
def test_options_that_cannot_work_are_refused(open_it, message):
    with pytest.raises(ValueError, match=message):
        open_it()


def test_the_example_accounts_for_every_batch():
    (typed,) = blocks("input.md", "Several trainers")
    command = [sys.executable, "-m", *typed.split(), "--port", free_address().split(":")[1]]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=4 * TIMEOUT, check=False)
    assert done.returncode == 0, done.stderr
    counts = re.findall(r"epoch \d: (\d+) \+ (\d+) batches read, (\d+) never sent", done.stdout)
    assert [(int(one) + int(other), int(unsent)) for one, other, unsent in counts] == [
        (36, 0),
        (36, 0),
        (30, 6),
        (24, 12),
        (24, 12),
    ]
    assert all(abs(int(one) - int(other)) <= 1 for one, other, _ in counts)
    assert "1 producer lost, 0 batches dropped" in done.stdout


def first_of(element, signature):
    url = f"wire://{free_address()}"
    elements = StreamDataset(url, signature, timeout=TIMEOUT).as_numpy_iterator()
    with Publisher(url, timeout=TIMEOUT) as publisher:
        publisher.send(element)
    return next(elements)


@pytest.mark.parametrize(
    "strings",
    [[b"a"], [b"a\0", b"\xff"], ["é", b"\xff", ""], [[b"\xff", "é"], ["", b""]], [b"x", "é"] * 3000],
)
def test_a_list_of_bytes_and_str_is_a_string_tensor_wherever_the_signature_says_so(strings):
    expected = tf.constant(strings).numpy().tolist()
    spec = tf.TensorSpec([None] * np.array(strings, object).ndim, tf.string)
    assert first_of(strings, spec).tolist() == expected
    assert first_of((strings, 1), (spec, NUMBER))[0].tolist() == expected
    assert first_of({"text": strings}, {"text": spec})["text"].tolist() == expected


def test_a_key_that_the_signature_ignores_may_hold_anything():
    odd = {
        "none": None,
        "ragged": [[1], [2, 3]],
        "object": object(),
        "huge": 2**80,
        "mixed": [1, "a"],
        "day": np.datetime64("2020"),
        "narrow": np.zeros(1, ml_dtypes.int4),
        "empty": {},
        "set": {1},
        "path": "\udc80",
        "cycle": [],
        "deep": {},
    }
    odd["cycle"].append(odd["cycle"])
    odd["deep"]["deep"] = odd["deep"]
    assert first_of({"x": 1, **odd}, {"x": NUMBER}) == {"x": 1}
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"none.*could not send it: it holds None"):
        first_of({"x": 1, **odd}, {"x": NUMBER, "none": NUMBER})

    address = free_address()
    elements = StreamDataset(f"tcp://{address}", {"x": NUMBER}, timeout=TIMEOUT).as_numpy_iterator()
    with zmq.Context() as context, context.socket(zmq.PUSH) as sender:
        sender.connect(f"tcp://{address}")
        sender.send(msgpack.packb({"none": None, "x": 1, "odd": [1, "a", {2: msgpack.ExtType(5, b"")}]}))
        assert next(elements) == {"x": 1}


def count_threads_with_urls(count):
    urls = [f"{scheme}://{free_address()}" for scheme in ("wire", "tcp") for _ in range(count)]
    with Subscriber(urls, bind=False) as reader:
        with contextlib.suppress(TimeoutError):
            reader.recv(timeout=1)
        return len(list(Path("/proc/self/task").iterdir()))


def test_urls_with_nobody_listening_cost_no_thread_each():
    with forks.launch([{}] * 2) as (few, many):
        assert many.call(count_threads_with_urls, 100) <= few.call(count_threads_with_urls, 1) + 4


def test_a_zeromq_sender_with_heartbeats_stays_connected_to_a_full_reader():
    with (
        Subscriber("tcp://127.0.0.1:0", buffer_bytes=1000, timeout=TIMEOUT) as reader,
        zmq.Context() as context,
        context.socket(zmq.PUSH) as sender,
    ):
        sender.heartbeat_ivl, sender.heartbeat_timeout, sender.linger = 100, 1000, 0
        with sender.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            sender.connect(reader.urls[0])
            for number in range(20):
                sender.send(msgpack.packb([number, b"x" * 900]))
            assert not monitor.poll(2500)
        assert [int(reader.recv()[0]) for _ in range(20)] == list(range(20))
