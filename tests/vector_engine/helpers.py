"""What the tests of this folder share."""

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
VE, CPU = "/device:VE:0", "/device:CPU:0"
KIB, MIB = 1 << 10, 1 << 20
THRESHOLD = 256 * KIB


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
