"""The optimizers of Keras 3 whose step libtfwire takes in place, as `tfwire_table_step` describes them."""

from typing import Any

import keras
import tensorflow as tf

from tfwire.collectives._kernel import Tensor

SLOTS = {
    "sgd": [],
    "momentum": ["momentum"],
    "nesterov": ["momentum"],
    "adagrad": ["accumulator"],
    "adam": ["momentum", "velocity"],
}


def rule_of(optimizer: Any, update_step: Any) -> str | None:
    """`update_step` is that of the optimizer's own class, which may be a subclass with another one."""
    known = keras.optimizers
    if update_step is known.SGD.update_step:
        return "sgd" if optimizer.momentum == 0 else "nesterov" if optimizer.nesterov else "momentum"
    if update_step is known.Adagrad.update_step:
        return "adagrad"
    if update_step is known.Adam.update_step and not optimizer.amsgrad:
        return "adam"
    return None


def parameters(rule: str, optimizer: Any, learning_rate: Tensor, decays: bool) -> Tensor:
    rate = tf.cast(learning_rate, tf.float32)
    decay = rate * optimizer.weight_decay if decays else 0.0
    if rule == "adam":
        step = tf.cast(optimizer.iterations + 1, tf.float32)
        first, second = (tf.pow(tf.cast(it, tf.float32), step) for it in (optimizer.beta_1, optimizer.beta_2))
        rate = rate * tf.sqrt(1 - second) / (1 - first)
        own = [1 - optimizer.beta_1, 1 - optimizer.beta_2, optimizer.epsilon]
    else:
        own = [] if rule == "sgd" else [optimizer.epsilon if rule == "adagrad" else optimizer.momentum]
    return tf.stack([tf.cast(it, tf.float32) for it in [decay, rate, *own]])
