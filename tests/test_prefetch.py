"""prefetch_to_device, in a task that has two CPUs, and towards another task."""

import collections
import itertools
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

import clusters
import forks
import tfwire
from peers import assert_same, free_address
from tfwire import _tasks
from tfwire.data import StreamDataset, _prefetch, prefetch_to_device

v1 = tf.compat.v1
REMOTE = "/job:ps/replica:0/task:0/device:CPU:0"
CPUS = ["/device:CPU:0", "/device:CPU:1", REMOTE]


@pytest.fixture(scope="module")
def tasks():
    spec = _tasks.local_cluster(ps=1)
    environments = [
        {},
        _tasks.tf_config(spec, "ps", 0, "grpc+wire"),
    ]
    with forks.launch(environments) as (task, server):
        server.start(clusters.serve)
        task.call(connect, spec)
        server.result()
        yield task


def connect(spec):
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(spec), protocol="grpc+wire")


def mixed():
    def element(number):
        sparse = tf.SparseTensor([[0, 1]], [number], [2, 2])
        ragged = tf.RaggedTensor.from_row_lengths(tf.range(number), [0, number])
        return {"number": number, "parts": (sparse, ragged, tf.strings.as_string(number))}

    return tf.data.Dataset.range(4).map(element)


def iterate_eagerly(device, buffer_size):
    dataset = mixed().apply(prefetch_to_device(device, buffer_size))
    assert dataset.element_spec == mixed().element_spec
    for _ in range(2):
        for pair in itertools.zip_longest(dataset, mixed()):
            assert pair[0]["number"].device.endswith(device)
            assert_same(*(tf.nest.flatten(it, expand_composites=True) for it in pair))
    return tf.function(lambda iterator: next(iterator)["number"] + next(iterator)["number"])(
        iter(dataset)
    ).numpy()


@pytest.mark.parametrize("buffer_size", [None, tf.data.AUTOTUNE, 1])
@pytest.mark.parametrize("device", CPUS)
def test_specs_and_elements_are_kept(tasks, device, buffer_size):
    assert tasks.call(iterate_eagerly, device, buffer_size) == 1


def decode_slowly():
    decode = tf.SparseTensorSpec._from_compatible_tensor_list
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            tf.SparseTensorSpec, "_from_compatible_tensor_list", lambda *it: time.sleep(0.1) or decode(*it)
        )
        return [int(it["number"]) for it in mixed().apply(prefetch_to_device(REMOTE))]


def test_the_end_may_arrive_before_a_remote_element_is_decoded(tasks):
    assert tasks.call(decode_slowly) == [0, 1, 2, 3]


def iterate_in_a_session(device, is_one_shot):
    config = v1.ConfigProto(device_count={"CPU": 2})
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        dataset = mixed().apply(prefetch_to_device(device))
        with tf.device(device):
            iterator = (
                v1.data.make_one_shot_iterator if is_one_shot else v1.data.make_initializable_iterator
            )(dataset)
            element = iterator.get_next()
        numbers = []
        for count in [4] if is_one_shot else [2, 4]:
            is_one_shot or session.run(iterator.initializer)
            numbers += [session.run(element)["parts"][0].values[0] for _ in range(count)]
        return numbers, [clusters.error_of(session.run, element)[0] for _ in range(2)]


@pytest.mark.parametrize("device", CPUS[:2])
def test_one_shot_and_initializable_iterators(tasks, device):
    assert tasks.call(iterate_in_a_session, device, True) == ([0, 1, 2, 3], ["OutOfRangeError"] * 2)
    assert tasks.call(iterate_in_a_session, device, False) == ([0, 1, 0, 1, 2, 3], ["OutOfRangeError"] * 2)


def resume(device, folder):
    dataset = tf.data.Dataset.range(20).shuffle(20, seed=1).apply(prefetch_to_device(device, 3))
    iterator, restored = iter(dataset), iter(dataset)
    before = [int(next(iterator)) for _ in range(5)]
    saved = tf.train.Checkpoint(iterator=iterator).save(folder / "saved")
    tf.train.Checkpoint(iterator=restored).restore(saved).assert_consumed()
    return before, list(map(int, iterator)), list(map(int, restored))


@pytest.mark.parametrize("device", CPUS)
def test_the_iterator_is_saved_with_what_it_has_prefetched(tasks, device, tmp_path):
    before, after, restored = tasks.call(resume, device, tmp_path)
    assert after == restored and sorted(before + after) == list(range(20))


def copy_ahead(device):
    made = threading.Semaphore(0)
    dataset = tf.data.Dataset.from_generator(
        lambda: (made.release() or number for number in itertools.count()),
        output_signature=tf.TensorSpec([], tf.int64),
    )
    iterator = iter(dataset.apply(prefetch_to_device(device, 3)))
    return int(next(iterator)), all(made.acquire(timeout=60) for _ in range(4))


def test_it_copies_ahead_while_the_step_is_away(tasks):
    assert tasks.call(copy_ahead, "/cpu:1") == (0, True)


def stream_to(device):
    image, spec = np.arange(100_000, dtype="float32"), tf.TensorSpec([None], tf.float32)
    stream = StreamDataset(f"wire://{free_address()}", {"image": spec})
    dataset = stream.apply(prefetch_to_device(device))
    assert dataset.element_spec == stream.element_spec
    iterator = iter(dataset)
    with tfwire.Publisher(stream.urls) as sender:
        sender.send({"image": image})
        arrived = next(iterator)["image"]
        # With its next read pending.
        del iterator
    np.testing.assert_array_equal(arrived, image)
    return arrived.device


@pytest.mark.parametrize("device", CPUS)
def test_a_stream_goes_on_to_the_device(tasks, device):
    assert tasks.call(stream_to, device).endswith(device)


def pinned_copies(device):
    with tf.Graph().as_default() as graph:
        pair = tf.data.Dataset.from_tensors((1.0, {"label": 2}))
        assert pair.apply(prefetch_to_device(device)).element_spec == pair.element_spec
    return sum(node.op == "TfwirePin" for it in graph.as_graph_def().library.function for node in it.node_def)


def test_only_tensors_for_an_accelerator_are_staged(tasks):
    assert [tasks.call(pinned_copies, device) for device in ("/cpu:1", "/gpu:0")] == [0, 2]


def test_staging_changes_nothing():
    Pair = collections.namedtuple("Pair", ["x", "y"])
    for shape in (lambda it: it, lambda it: (it,), lambda it: Pair(it, 1.5), lambda it: it["number"]):
        dataset = mixed().map(shape)
        staged = _prefetch._pinned(dataset)
        assert staged.element_spec == dataset.element_spec
        assert_same(*(tf.nest.flatten(list(it), expand_composites=True) for it in (staged, dataset)))


def iterate_across_tasks():
    with clusters.session() as session:
        with tf.device(clusters.WORKER):
            stream = StreamDataset(f"wire://{free_address()}", tf.TensorSpec([], tf.int64))
        with tf.device(REMOTE):
            iterator = v1.data.make_initializable_iterator(stream.apply(prefetch_to_device(REMOTE)))
            number = iterator.get_next()
            unplaced = mixed().apply(prefetch_to_device(REMOTE))
            one_shot = v1.data.make_one_shot_iterator(unplaced).get_next()["number"]
        numbers = [session.run(one_shot) for _ in range(4)]
        for epoch in (10, 20):
            session.run(iterator.initializer)
            with tfwire.Publisher(stream.urls) as sender:
                sender.send(epoch)
            numbers += [session.run(number), clusters.error_of(session.run, number)[0]]
        return numbers, list(clusters.received())


def test_a_session_prefetches_from_one_task_to_another():
    with clusters.cluster("grpc+wire", ps=1, worker=1) as (server, worker):
        server.start(clusters.serve)
        numbers, transports = worker.call(iterate_across_tasks)
    assert numbers == [0, 1, 2, 3, 10, "OutOfRangeError", 20, "OutOfRangeError"] and transports == ["shm"]
