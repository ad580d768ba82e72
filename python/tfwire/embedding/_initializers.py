"""Initializers of Keras for a table of which each rank makes only its own rows."""

import contextlib
import inspect
import math
import secrets
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfwire.collectives._kernel import Tensor

# The initializers of libtfwire. They take precedence over those of Keras with the same names.
_OWN_NAMES = ("", "random", "uniform", "normal", "zeros", "ones")
# A table of up to this many values is made whole at each rank, and so is exactly the one that Keras would
# make.
_MOST_MADE_WHOLE = 1 << 24
# The standard deviation of a unit normal distribution that is cut off at -2 and 2.
_TRUNCATED_DEVIATION = 0.8796256610342398


def is_of_keras(initializer: Any) -> bool:
    """Whether it is an initializer of Keras 3, tf-keras or TensorFlow, which all have the same form."""
    return callable(initializer) and hasattr(initializer, "get_config")


def resolve(initializer: Any, seed: int | None) -> Any:
    """Turns a class, or a name that only Keras knows, into an initializer, and seeds it if it has no seed."""
    if isinstance(initializer, str) and initializer not in _OWN_NAMES:
        # A number is no name of Keras's, and libtfwire refuses any other text.
        with contextlib.suppress(ValueError, TypeError):
            initializer = keras.initializers.get(initializer)
    if inspect.isclass(initializer):
        initializer = initializer()
    if seed is not None and is_of_keras(initializer) and initializer.get_config().get("seed", 0) is None:
        return type(initializer).from_config(initializer.get_config() | {"seed": seed % (1 << 31)})
    return initializer


def whole_table(initializer: Any, shape: tuple[int, int]) -> Tensor | None:
    """What an initializer of Keras gives, unless the table is large and libtfwire can draw it by rows."""
    if not is_of_keras(initializer):
        return None
    if math.prod(shape) > _MOST_MADE_WHOLE and _distribution(initializer, shape):
        return None
    return tf.ensure_shape(initializer(shape, dtype="float32"), shape)


def describe(initializer: Any, shape: tuple[int, int], seed: int | None) -> tuple[str, int]:
    """The fields of a `tfwire_initializer`."""
    own_seed = getattr(initializer, "seed", None)
    if isinstance(own_seed, int):
        seed = own_seed
    seed = secrets.randbits(63) if seed is None else seed
    if isinstance(initializer, str):
        return initializer, seed
    if not callable(initializer) and np.size(initializer) == 1:
        return repr(float(np.ravel(initializer)[0])), seed
    if is_of_keras(initializer) and (distribution := _distribution(initializer, shape)):
        return distribution, seed
    raise TypeError(
        "a table that is filled row by row takes a string, one number, or a constant, uniform or normal "
        f"initializer of Keras, and not {initializer!r}"
    )


def _distribution(initializer: Any, shape: tuple[int, int]) -> str | None:
    # The class that defines `__call__`, since a subclass may generate other values.
    implementation = next(it for it in type(initializer).__mro__ if "__call__" in vars(it))
    if implementation.__module__.partition(".")[0] not in ("keras", "tf_keras", "tensorflow"):
        return None
    match implementation.__name__:
        case "Zeros" | "Ones" as name:
            return str(name).lower()
        case "Constant" if np.size(initializer.value) == 1:
            return repr(float(np.ravel(initializer.value)[0]))
        case "RandomUniform":
            return f"uniform({initializer.minval}, {initializer.maxval})"
        case "RandomNormal":
            return f"normal({initializer.mean}, {initializer.stddev})"
        case "TruncatedNormal":
            return f"truncated_normal({initializer.mean}, {initializer.stddev})"
        case "VarianceScaling" if getattr(initializer, "input_axes", None) is None:
            return _variance_scaling(initializer, shape)
    return None


def _variance_scaling(initializer: Any, shape: tuple[int, int]) -> str:
    fan = {"fan_in": shape[0], "fan_out": shape[1], "fan_avg": sum(shape) / 2}[initializer.mode]
    deviation = math.sqrt(initializer.scale / fan)
    if initializer.distribution == "uniform":
        return f"uniform({-deviation * math.sqrt(3)}, {deviation * math.sqrt(3)})"
    if initializer.distribution == "untruncated_normal":
        return f"normal(0, {deviation})"
    return f"truncated_normal(0, {deviation / _TRUNCATED_DEVIATION})"


class Function:
    """A plain function as `keras.layers.Embedding` takes it: one for the whole table."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, shape: tuple[int, int], dtype: Any) -> Tensor:
        return self._function(shape, dtype=dtype)

    def get_config(self) -> dict[str, Any]:
        return {}
