"""Inputs that differ by rank, and comparing results."""

import numpy as np
import tensorflow as tf

import tfwire.collectives as hvd


def values_of(rank, shape, dtype="float32"):
    """Small whole numbers, so that every order of reduction is exact."""
    values = np.random.default_rng(rank).integers(0 if dtype[0] == "u" else -2, 3, shape)
    return values.astype(tf.as_dtype(dtype).as_numpy_dtype)


def of_all(shape, dtype="float32"):
    return [values_of(rank, shape, dtype) for rank in range(hvd.size())]


def assert_equal(found, expected):
    np.testing.assert_array_equal(tf.convert_to_tensor(found).numpy(), expected, strict=True)
