"""Tensors that go from one task's card to another's."""

import numpy as np
import pytest
import tensorflow as tf

import clusters
import forks
import tfwire
from cards import Card
from peers import assert_same
from tfwire import _tasks, ve
from vector_engine.helpers import CPU, MIB, THRESHOLD, VE, noise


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
