"""Measures the table under Input in docs/performance.md in one run: batches from another process.

Run it on a quiet machine. Every batch is checked for its place in the stream, and the last in full.
"""

import argparse
import gc
import importlib
import itertools
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tfwire
from tfwire import _formatting, _tasks

Shape = tuple[int, ...]
LARGE, SMALL = (32, 224, 224, 3), (32, 1, 28, 28)
WARM_UP, MOST_BATCHES = 5, 5000
STREAMS = {
    "tensorcom, from_generator": "generator",
    "tensorcom, StreamDataset": "zpull",
    "Publisher.send, StreamDataset": "wire",
    "Publisher.reserve, StreamDataset": "reserve",
    "no stream: TensorFlow's own cost": "memory",
}
SERVICES = {"tf.data service, grpc": "grpc", "tf.data service, wire": "wire"}

# What must outlive the call that made it, in a task.
_kept: list[object] = []


def images(shape: Shape) -> np.ndarray:
    return np.random.default_rng(0).random(shape).astype("float16")


def reserve(address: str, shape: Shape, count: int) -> None:
    """The filling is the producer's own work, so only the labels and the last batch are written."""
    sender = tfwire.Publisher(f"wire://{address}")
    _kept.append(sender)
    last = images(shape)
    for number in range(WARM_UP + count):
        with sender.reserve([last, (shape[0], "int32")]) as (batch, labels):
            labels[:] = number
            if number == WARM_UP + count - 1:
                batch[:] = last


def send(way: str, address: str, shape: Shape, count: int) -> None:
    if way == "reserve":
        reserve(address, shape, count)
        return
    if way == "wire":
        sender: Any = tfwire.Publisher(f"wire://{address}")
    else:
        import tensorcom
        import zmq

        sender = tensorcom.Connection(f"zpush://{address}")
        sender.socket.setsockopt(zmq.SNDHWM, 8)
    _kept.append(sender)
    batch = images(shape)
    for number in range(WARM_UP + count):
        sender.send([batch, np.full(shape[0], number, "int32")])


def listen(way: str, address: str, shape: Shape) -> None:
    import tensorflow as tf

    from tfwire.data import StreamDataset

    signature = (tf.TensorSpec(shape, tf.float16), tf.TensorSpec(shape[:1], tf.int32))
    if way == "memory":
        labels = np.arange(WARM_UP + MOST_BATCHES, dtype="int32").repeat(shape[0]).reshape(-1, shape[0])
        batches = tf.data.Dataset.from_tensors(images(shape)).repeat()
        dataset = tf.data.Dataset.zip(batches, tf.data.Dataset.from_tensor_slices(labels))
    elif way == "generator":
        import tensorcom

        connection = tensorcom.Connection(f"zpull://{address}")
        dataset = tf.data.Dataset.from_generator(
            lambda: (tuple(connection.recv()) for _ in itertools.count()), output_signature=signature
        )
    else:
        dataset = StreamDataset(f"{'zpull' if way == 'zpull' else 'wire'}://{address}", signature)
    _kept.append(iter(dataset.prefetch(2)))


def dispatch(protocol: str, address: str, shape: Shape) -> None:
    import tensorflow as tf

    tfwire.register()
    service = tf.data.experimental.service
    _kept.append(service.DispatchServer(service.DispatcherConfig(port=int(address.split(":")[1]))))
    batch = tf.constant(images(shape))
    numbers = tf.data.Dataset.range(1 << 30, output_type=tf.int32)
    dataset = numbers.map(lambda number: (batch, tf.fill(shape[:1], number)))
    options = {"compression": None, "data_transfer_protocol": protocol}
    _kept.append(iter(dataset.apply(service.distribute("parallel_epochs", address, **options)).prefetch(2)))


def work(protocol: str, address: str) -> None:
    import tensorflow as tf

    tfwire.register()
    service = tf.data.experimental.service
    _kept.append(service.WorkerServer(service.WorkerConfig(address, data_transfer_protocol=protocol)))


def read(shape: Shape, count: int) -> tuple[float, str]:
    """The seconds for each batch, and what carried them."""
    batches = _kept[-1]
    assert isinstance(batches, Iterator)
    for number in range(WARM_UP + count):
        if number == WARM_UP:
            start = time.perf_counter()
        batch, labels = next(batches)
        assert labels.numpy()[0] == number
    seconds = (time.perf_counter() - start) / count
    np.testing.assert_array_equal(batch, images(shape))
    return seconds, ", ".join(name for name, it in tfwire.stats().items() if it["bytes_received"])


def measure(way: str, is_service: bool, shape: Shape, count: int) -> tuple[float, str]:
    address = _tasks.local_cluster(reader=1)["reader"][0]
    with _tasks.launch([{"TF_CPP_MIN_LOG_LEVEL": "2"}] * 2) as (reader, producer):
        reader.start(dispatch if is_service else listen, way, address, shape)
        if is_service:
            producer.call(work, way, address)
        reader.result()
        # Or the full collection that importing TensorFlow has made due falls into one way's time.
        reader.call(gc.collect)
        reader.start(read, shape, count)
        if not is_service and way != "memory":
            producer.call(send, way, address, shape, count)
        measured: tuple[float, str] = reader.result()
        return measured


def compare(ways: dict[str, str], shape: Shape, count: int, rounds: int) -> Iterator[list[str]]:
    """The ways take turns, so that a slow spell of the machine falls on all."""
    runs = [[measure(way, ways is SERVICES, shape, count) for way in ways.values()] for _ in range(rounds)]
    medians = [statistics.median(seconds for seconds, _ in column) for column in zip(*runs, strict=True)]
    for name, seconds, (_, carrier) in zip(ways, medians, runs[0], strict=True):
        size = _formatting.size(images(shape).nbytes)
        yield [name, size, f"{seconds * 1e3:.2f} ms", f"{medians[0] / seconds:.1f}x", carrier]


def main() -> None:
    cases = {
        "large": (STREAMS, LARGE, 300),
        "small": (STREAMS, SMALL, MOST_BATCHES),
        "service": (SERVICES, LARGE, 300),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=cases)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rows = [["way", "batch", "time", "speed-up", "carried by"]]
    for name in [arguments.only] if arguments.only else cases:
        rows += compare(*cases[name], arguments.rounds)
    print(_formatting.table(rows))


if __name__ == "__main__":
    # The tasks import their functions by the name of this file.
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    importlib.import_module(Path(__file__).stem).main()
