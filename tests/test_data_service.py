"""The tf.data service on data_transfer_protocol="wire": this process trains, and others work."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import forks
import tfwire
from peers import assert_same, carried_by, elsewhere, free_address, send_all
from tfwire import _tasks
from tfwire.data import StreamDataset

service = tf.data.experimental.service
_workers = []


def work(dispatcher, port=0):
    tfwire.register()
    config = service.WorkerConfig(
        dispatcher, port=port, heartbeat_interval_ms=100, data_transfer_protocol="wire"
    )
    _workers.append(service.WorkerServer(config))


def stop_working():
    _workers.clear()


@pytest.fixture(scope="module")
def tasks():
    tfwire.register()
    variables = [{}, {"TFWIRE_TRANSPORTS": "tcp"}, {"TFWIRE_DISABLE": "1"}]
    with forks.launch(variables) as launched:
        for task in launched:
            task.start(stop_working)
        _tasks.results(launched)
        yield dict(zip(["shm", "tcp", "disabled"], launched, strict=True))


@contextlib.contextmanager
def served_by(task, port=0):
    dispatcher = service.DispatchServer()

    def distribute(dataset, **options):
        options |= {"service": dispatcher.target, "data_transfer_protocol": "wire"}
        return dataset.apply(service.distribute("parallel_epochs", **options))

    distribute.dispatcher = dispatcher.target.removeprefix("grpc://")
    task.call(work, distribute.dispatcher, port)
    yield distribute


def elements():
    def element(number):
        image = tf.random.stateless_uniform([300, 1000], [number, 0])
        ragged = tf.RaggedTensor.from_row_lengths(tf.range(number), [0, number])
        return (
            image,
            tf.strings.as_string([number]),
            tf.zeros([0]),
            ragged,
            tf.SparseTensor([[1]], [number], [2]),
        )

    return tf.data.Dataset.range(10).map(element)


@pytest.mark.parametrize(("transport", "compression"), [("shm", None), ("shm", "AUTO"), ("tcp", None)])
def test_elements_travel_over_our_transports(tasks, transport, compression):
    with served_by(tasks[transport]) as distribute, carried_by(transport):
        before = tfwire.stats()[transport]["bytes_received"]
        for pair in zip(distribute(elements(), compression=compression), elements(), strict=True):
            assert_same(*(tf.nest.flatten(it, expand_composites=True) for it in pair))
        assert tfwire.stats()[transport]["bytes_received"] - before > 10 * 1_000_000
    tasks[transport].call(stop_working)


def test_a_worker_reads_a_stream_that_the_trainer_has_only_described(tasks):
    url = f"wire://{free_address()}"
    with served_by(tasks["shm"]) as distribute, elsewhere(tfwire.Publisher, url) as sender:
        sender.run(send_all, range(5))
        dataset = distribute(StreamDataset(url, tf.TensorSpec([], tf.int64)))
        assert list(dataset.as_numpy_iterator()) == list(range(5))
    tasks["shm"].call(stop_working)


def test_an_error_of_the_dataset_reaches_the_trainer(tasks):
    failing = tf.data.Dataset.from_tensor_slices([1.0, np.nan]).map(
        lambda it: tf.debugging.check_numerics(it, "ours")
    )
    with served_by(tasks["shm"]) as distribute, pytest.raises(tf.errors.InvalidArgumentError, match="ours"):
        list(distribute(failing))
    tasks["shm"].call(stop_working)


def test_coordinated_reads_work_and_one_that_waits_is_cancelled(tasks):
    with served_by(tasks["shm"]) as distribute, carried_by("shm"), ThreadPoolExecutor() as threads:
        numbers, options = tf.data.Dataset.range(9).repeat(), {"job_name": "rounds", "num_consumers": 2}
        readers = [iter(distribute(numbers, consumer_index=at, **options)) for at in (0, 1)]
        assert [list(map(int, threads.map(next, readers))) for _ in range(2)] == [[0, 1], [2, 3]]
        # A round needs both, so each leaves the other's read waiting on the worker.
        del readers
    tasks["shm"].call(stop_working)


def test_a_worker_with_tfwire_switched_off_is_read_over_grpc(tasks):
    before = tfwire.stats()
    with served_by(tasks["disabled"]) as distribute:
        assert list(distribute(tf.data.Dataset.range(5)).as_numpy_iterator()) == list(range(5))
    assert tfwire.stats() == before


def test_a_worker_that_is_killed_and_restarted_resumes_its_task(tasks):
    port = int(free_address().split(":")[1])
    with served_by(tasks["tcp"], port) as distribute, carried_by("tcp"):
        numbers = distribute(tf.data.Dataset.range(100), max_outstanding_requests=1).as_numpy_iterator()
        assert next(numbers) == 0
        os.kill(tasks["tcp"].pid, signal.SIGKILL)
        with pytest.raises(tfwire.Error, match="a task died"):
            tasks["tcp"].result()
        tasks["shm"].call(work, distribute.dispatcher, port)
        # As on gRPC, it starts the task again.
        assert list(numbers)[-100:] == list(range(100))
