"""/device:VE:0 in TensorFlow, on the stand-in card."""

import ctypes
import itertools
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import tensorflow as tf

import clusters
import forks
import tfwire
from cards import Card
from peers import assert_same
from tfwire import _library, _tasks, ve
from tfwire.data import prefetch_to_device

v1 = tf.compat.v1
VE, CPU = "/device:VE:0", "/device:CPU:0"
KIB, MIB = 1 << 10, 1 << 20
THRESHOLD = 256 * KIB


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A ps and a worker, each with a card of its own and a server. Their eager contexts stay local."""
    cards = [Card.build(tmp_path_factory.mktemp("card")) for _ in range(2)]
    with clusters.cluster("grpc+wire", [card.variables for card in cards], ps=1, worker=1) as tasks:
        clusters.on_all(tasks, ve.enable)
        clusters.on_all(tasks, clusters.serve)
        yield tasks, cards


@pytest.fixture
def worker(pair):
    (_, task), cards = pair
    for card in cards:
        card.journal()
    return task, cards[1]


def place(value):
    with tf.device(VE):
        placed = tf.identity(value)
    assert placed.backing_device.endswith(VE)
    return placed


def noise(size):
    return np.random.default_rng(size).integers(1 << 63, size=size // 8 + 1).view("uint8")[:size]


def round_trip(size):
    sent = noise(size)
    return np.array_equal(place(sent).numpy(), sent)


@pytest.mark.parametrize(
    "size", [0, 1, 3, 4097, THRESHOLD - 1, THRESHOLD, THRESHOLD + 1, 5 * MIB + 2, 129 * MIB + 3, 600 * MIB]
)
def test_a_round_trip_is_exact(worker, size):
    task, card = worker
    assert task.call(round_trip, size)
    by_calls, by_dma = (
        dict.fromkeys(["write", "read"], size),
        dict.fromkeys(["dma-write", "dma-read"], size + -size % 4),
    )
    assert card.moved() == ({} if size == 0 else by_calls if size < THRESHOLD else by_dma)


def keep_types():
    for dtype in (tf.bool, tf.int8, tf.int64, tf.half, tf.bfloat16, tf.float32, tf.float64, tf.complex128):
        value = tf.cast(tf.reshape(tf.range(15), [3, 5]), dtype)
        assert_same(place(value).numpy(), value.numpy())
    with tf.device(VE):
        variable = tf.Variable([1.0, 2.0])
    variable.assign([3.0, 4.0])
    return variable.device[-len(VE) :], variable.numpy().tolist()


def test_tensors_and_variables_keep_their_values(worker):
    assert worker[0].call(keep_types) == (VE, [3.0, 4.0])


def compute():
    ve.enable()
    placed, variable = place([[1.0, 2.0]]), tf.Variable([[1.0], [1.0]])
    variable.assign_add([[1.0], [2.0]])
    with tf.device(VE):
        asked_for = tf.matmul(placed, variable)
    results = [variable, tf.identity(1.0), placed + 1, asked_for, tf.function(lambda it: it * 2)(placed)]
    devices = [it.name for it in tf.config.list_logical_devices()]
    return devices, {it.device[-len(CPU) :] for it in results}, asked_for.numpy().item()


def test_ordinary_ops_run_on_the_cpu(worker):
    assert worker[0].call(compute) == ([CPU, VE], {CPU}, 8.0)


def compute_in_the_scope():
    """TensorFlow has kernels of these for every device."""
    floats, integers = place([[1.0, 2.0], [3.0, 4.0]]), tf.constant([5, 6])
    with tf.device(VE):
        gaps = tf.function(
            lambda: tf.TensorArray(tf.float32, 2, element_shape=[2]).write(1, floats[0]).stack()
        )
        doubled = tf.function(lambda: tf.map_fn(lambda row: row * 2, floats))
        results = [tf.zeros_like(integers), tf.ones_like(integers), tf.shape(floats), gaps(), doubled()]
    return [it.numpy().tolist() for it in results]


def test_ops_that_every_device_has_are_right_on_the_card(worker):
    assert worker[0].call(compute_in_the_scope) == [
        [0, 0],
        [1, 1],
        [2, 2],
        [[0, 0], [1, 2]],
        [[2, 4], [6, 8]],
    ]


def add_in_place():
    with tf.device(VE):
        variable = tf.Variable([1.0])
    return clusters.error_of(variable.assign_add, [1.0])


def test_an_op_that_would_touch_the_cards_memory_is_refused(worker):
    name, text = worker[0].call(add_in_place)
    assert name == "UnimplementedError" and "AssignAddVariableOp has no kernel for the Vector Engine" in text


def use_the_c_abi(card):
    """The calls that TensorFlow's own copies do not make."""
    library, seen, is_reached = _library.lib, [], ctypes.c_bool()
    first, second, event, memory = handles = [ctypes.c_void_p() for _ in range(4)]
    landed, size = ctypes.create_string_buffer(6), ctypes.c_size_t(6)
    look = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: seen.append(landed.raw))

    def call(name, *arguments):
        getattr(library, f"tfwire_ve_{name}")(*arguments)

    for name, handle in zip(["stream_new", "stream_new", "event_new"], handles, strict=False):
        call(name, ctypes.byref(handle))
    call("allocate", size, ctypes.byref(memory))
    card.switch("hold")
    call("stream_fill", first, memory, int.from_bytes(b"abcd", "little"), size)
    call("event_record", event, first)
    call("stream_wait_for", second, event)
    call("stream_read", second, landed, memory, size)
    call("stream_then", second, look, None)
    call("event_record", event, second)
    call("event_is_reached", event, ctypes.byref(is_reached))
    card.switch("hold", False)
    call("event_wait", event)
    call("deallocate", memory)

    wrong = [
        ("deallocate", memory),
        ("stream_read", first, None, memory, size),
        ("stream_then", first, type(look)(), None),
    ]
    errors = [
        clusters.error_of(call, *it)[1]
        for it in [*wrong, ("allocate", ctypes.c_size_t(1 << 40), ctypes.byref(memory))]
    ]
    for name, handle in zip(["stream", "stream", "event"], handles, strict=False):
        getattr(library, f"tfwire_ve_{name}_free")(handle)
    return is_reached.value, seen, errors


def test_events_and_callbacks_keep_their_order(worker):
    task, card = worker
    is_reached, seen, errors = task.call(use_the_c_abi, card)
    assert (is_reached, seen) == (False, [b"abcdab"])
    for error, cause in zip(
        errors, ["no allocation on the VE", "to is null", "callback is null", "no room"], strict=True
    ):
        assert cause in error


def send_between_cards(size):
    with clusters.session() as session:
        with tf.device(clusters.PS + CPU):
            made = tf.cast(tf.random.uniform([size], 0, 256, tf.int32), tf.uint8)
        arrived = clusters.across(lambda: made, clusters.PS + VE, clusters.WORKER + VE)
        assert_same(*session.run([arrived, made]))


def staged():
    return tfwire.stats()["shm"]["device_bytes_staged"]


@pytest.mark.parametrize("size", [0, 1001, 9 * MIB + 1])
def test_a_tensor_goes_from_one_tasks_card_to_anothers(pair, worker, size):
    before = clusters.on_all(pair[0], staged)
    worker[0].call(send_between_cards, size)
    if size >= THRESHOLD:
        assert np.subtract(clusters.on_all(pair[0], staged), before).tolist() == [size, size]
    assert list(worker[0].call(clusters.received)) == ["shm"]
    for moved in (card.moved() for card in pair[1]):
        for direction in ("write", "read"):
            assert size <= moved.get(direction, 0) + moved.get(f"dma-{direction}", 0) < size + 64
            assert (f"dma-{direction}" in moved) == (size >= THRESHOLD)


def batches():
    images = np.random.default_rng(0).random((4, 70_001), "float32")
    return tf.data.Dataset.from_tensor_slices({"image": images, "label": np.arange(4)})


def prefetch():
    dataset = batches().apply(prefetch_to_device("/VE:0"))
    assert dataset.element_spec == batches().element_spec
    for _ in range(2):
        for got, expected in itertools.zip_longest(dataset, batches()):
            assert all(it.backing_device.endswith(VE) for it in got.values())
            assert_same(got, expected)

    @tf.function
    def total(iterator):
        labels = tf.constant(0, tf.int64)
        for element in iterator:
            labels += element["label"]
        return labels

    return int(total(iter(dataset)))


def prefetch_in_a_session():
    with tf.Graph().as_default(), v1.Session() as session:
        dataset = batches().apply(prefetch_to_device("/VE:0", 1))
        with tf.device(VE):
            iterator = v1.data.make_initializable_iterator(dataset)
            label = iterator.get_next()["label"]
        labels = []
        for count in (2, 4):
            session.run(iterator.initializer)
            labels += [session.run(label) for _ in range(count)]
        return labels, clusters.error_of(session.run, label)[0]


def test_elements_are_prefetched_to_the_card(worker):
    task, card = worker
    assert task.call(prefetch) == 6
    assert card.moved()["dma-write"] == 3 * 4 * 70_001 * 4
    assert task.call(prefetch_in_a_session) == ([0, 1, 0, 1, 2, 3], "OutOfRangeError")


def copy_during_a_step(card):
    """The second element comes to be only once the step has begun, which ends only once it is on the card."""
    has_begun = threading.Event()

    def elements():
        yield noise(MIB)
        assert has_begun.wait(120)
        yield noise(MIB + 4)

    def hold():
        has_begun.set()
        card.wait_for(f"dma-write {MIB + 4}")

    @tf.function
    def step(element):
        with tf.control_dependencies([element]):
            tf.numpy_function(hold, [], [])
        return tf.size(element)

    dataset = tf.data.Dataset.from_generator(elements, output_signature=tf.TensorSpec([None], tf.uint8))
    iterator = iter(dataset.apply(prefetch_to_device("/VE:0", 1)))
    return int(step(next(iterator))), np.array_equal(next(iterator), noise(MIB + 4))


def test_the_copy_overlaps_the_step(worker):
    task, card = worker
    assert task.call(copy_during_a_step, card) == (MIB, True)


def enable_late(card):
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    with tf.device(VE):
        before = tf.identity([1.0, 2.0])
    card.switch("no-card")
    refusal = clusters.error_of(ve.enable)
    card.switch("no-card", False)
    card.switch("no-huge-pages")
    ve.enable()
    ve.enable()
    assert round_trip(MIB) and place(before).numpy().tolist() == [1.0, 2.0]
    return refusal, [it.name for it in tf.config.list_logical_devices()]


def break_the_card(card):
    placed = place(noise(100))
    card.switch("dead")
    errors = [clusters.error_of(placed.numpy), clusters.error_of(place, [1.0])]
    with tf.Graph().as_default(), v1.Session() as session:
        in_a_session = session.run(tf.constant(2) * 3)
    return errors, int(tf.constant(2) * 3), in_a_session


def test_a_late_start_without_huge_pages_and_then_a_fault(tmp_path):
    card = Card.build(tmp_path)
    with forks.launch([card.variables]) as (task,):
        (_, refusal), devices = task.call(enable_late, card)
        assert "libveo" in refusal and "no /dev/veslot0" in refusal
        assert devices == [CPU, "/device:CPU:1", VE]
        assert card.moved() == {"write": MIB + 8, "read": MIB + 8}
        assert task.output().count("vm.nr_hugepages") == 1

        errors, *products = task.call(break_the_card, card)
        assert products == [6, 6]
        assert all("the Vector Engine is out of use: veo_async_read_mem" in text for _, text in errors)


def enable_in_vain():
    return clusters.error_of(ve.enable), int(tf.constant(2) * 3), len(tf.config.list_physical_devices())


def test_without_libveo_tensorflow_goes_on():
    with forks.launch([{"TFWIRE_VE_LIBRARY": "/no/such/libveo.so.1"}]) as (task,):
        (name, text), *rest = task.call(enable_in_vain)
    assert name == "Error" and "cannot load libveo" in text and rest == [6, 1]


def join_a_cluster():
    tf.config.experimental_connect_to_cluster(clusters.resolver().cluster_spec(), protocol="grpc+wire")


def send_eagerly(size):
    sent = noise(size)
    with tf.device(clusters.PS + VE):
        first = tf.identity(sent)
    with tf.device(clusters.WORKER + VE):
        second = tf.identity(first)
    return second.backing_device, np.array_equal(second, sent)


def test_a_client_with_no_card_moves_a_tensor_between_cards(pair, tmp_path):
    spec, card = pair[0][0].call(cluster_spec), Card.build(tmp_path)
    card.switch("no-card")
    with forks.launch([_tasks.tf_config(spec, "chief", 0, "grpc+wire") | card.variables]) as (client,):
        client.call(join_a_cluster)
        assert client.call(send_eagerly, MIB + 1) == (clusters.WORKER + VE, True)
        card.switch("no-card", False)
        assert "before joining" in client.call(clusters.error_of, ve.enable)[1]


def cluster_spec():
    return clusters.resolver().cluster_spec().as_dict()


LEAVE_IN_MID_COPY = """
import tensorflow as tf
from tfwire import data, ve

ve.enable()
elements = tf.data.Dataset.from_tensors(tf.zeros([1 << 20])).repeat()
iterator = iter(elements.apply(data.prefetch_to_device("/VE:0", 64)))
print(next(iterator).backing_device)
"""


def test_a_program_may_end_while_it_prefetches(tmp_path):
    card = Card.build(tmp_path)
    printed = subprocess.check_output(
        [sys.executable, "-c", LEAVE_IN_MID_COPY], env=os.environ | card.variables, text=True
    )
    assert printed.strip().endswith(VE) and card.journal()[-1] == ["end"]


def test_tfwire_lists_the_transport(worker):
    assert worker[0].call(tfwire.transports)["ve"]["usable"]
