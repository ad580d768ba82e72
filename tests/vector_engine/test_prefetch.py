"""Prefetching to the card."""

import itertools
import os
import subprocess
import sys
import threading

import numpy as np
import tensorflow as tf

import clusters
from cards import Card
from peers import assert_same
from tfwire.data import prefetch_to_device
from vector_engine.helpers import MIB, VE, noise, v1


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
