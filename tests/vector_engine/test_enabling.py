"""A late start, a missing library, and a fault of the card."""

import tensorflow as tf

import clusters
import forks
from cards import Card
from tfwire import ve
from vector_engine.helpers import CPU, MIB, VE, noise, place, round_trip, v1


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
