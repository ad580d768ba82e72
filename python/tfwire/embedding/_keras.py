"""The changes to Keras 3 and to checkpoints. Each does nothing for a model without tables."""

import contextvars
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfwire import _private
from tfwire._context import setting
from tfwire.embedding import _shard_saves
from tfwire.embedding._dynamic import DynamicVariable
from tfwire.embedding._layer import Embedding, EmbeddingCollection
from tfwire.embedding._queries import from_floats, inexact_ids
from tfwire.embedding._wrapper import OptimizerWrapper

Function = Callable[..., Any]

# The key that marks a wrapped optimizer in a Keras file. tfwire 0.1.0 wrote only the tables' slots, whose
# keys also start with "table ".
_WRAPPED = "table optimizer"

_is_loading_model = contextvars.ContextVar("is_loading_model", default=False)


def patch() -> None:
    _private.wrap(keras.Sequential, "build", _build_sequential)
    _private.wrap_input_conversion(_convert_inputs)
    _private.wrap_model_files(_shard_saves.around_model_save, _load_model)
    _private.wrap_checkpoint_write(_shard_saves.around_checkpoint_write)
    _private.wrap(keras.optimizers.Optimizer, "apply", _apply)
    _private.wrap(keras.optimizers.Optimizer, "save_own_variables", _save_optimizer)
    _private.wrap(keras.optimizers.Optimizer, "load_own_variables", _load_optimizer)


def _build_sequential(original: Function, model: Any, input_shape: Any = None) -> Any:
    """Gives a Sequential that starts with an `Embedding` an int64 input. Keras would make it float."""
    layers = _private.layers_with_input(model)
    is_shape = isinstance(input_shape, tuple | list) and all(
        it is None or isinstance(it, int) for it in input_shape
    )
    if is_shape and layers and isinstance(layers[0], Embedding):
        layers.insert(0, keras.layers.InputLayer(batch_shape=tuple(input_shape), dtype="int64"))
    return original(model, input_shape)


def _convert_inputs(original: Function, model: Any, inputs: list[Any]) -> Any:
    """Checks ids that are given as floats.

    Keras silently casts them to an integer input, and first narrows float64 to float32.
    """
    for given, expected in zip(inputs, model.inputs, strict=False):
        is_array = tf.is_tensor(given) or isinstance(given, np.ndarray)
        is_cast = is_array and tf.as_dtype(given.dtype).is_floating and tf.as_dtype(expected.dtype).is_integer
        if is_cast and any(
            isinstance(it, Embedding | EmbeddingCollection) for it in _private.layers_of(model)
        ):
            ids, limit = from_floats(given if tf.is_tensor(given) else tf.constant(given))
            values = tf.nest.flatten(ids, expand_composites=True)[isinstance(ids, tf.SparseTensor)]
            tf.debugging.assert_less(values, tf.constant(limit, tf.int64), inexact_ids(limit))
    return original(model, inputs)


def _load_model(original: Function, *arguments: Any, **options: Any) -> Any:
    with setting(_is_loading_model, True):
        return original(*arguments, **options)


def _apply(original: Function, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    """Refuses a dynamic table in a plain optimizer, which would fail in the middle of the step.

    An `OptimizerWrapper` passes Keras only proxies, so it is not affected.
    """
    given = None if trainable_variables is None else list(trainable_variables)
    variables = _private.built_for(optimizer) if given is None and optimizer.built else given
    for gradient, variable in zip(grads, map(_private.unwrapped, variables or ()), strict=False):
        if gradient is not None and isinstance(variable, DynamicVariable) and not _only_scatters(optimizer):
            raise ValueError(
                f"{type(optimizer).__name__} cannot train the dynamic table {variable.name!r}: "
                "put it in an OptimizerWrapper of tfwire.embedding"
            )
    return original(optimizer, grads, given)


def _only_scatters(optimizer: Any) -> bool:
    options = ("momentum", "weight_decay", "use_ema", "gradient_accumulation_steps")
    return isinstance(optimizer, keras.optimizers.SGD) and not any(getattr(optimizer, it) for it in options)


def _save_optimizer(original: Function, optimizer: Any, store: Any) -> None:
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if hasattr(inner, "_proxies"):
        store[_WRAPPED] = True
        inner._proxies.reset()
        if inner is optimizer:
            inner._proxies.save(store)
    original(optimizer, store)


def _load_optimizer(original: Function, optimizer: Any, store: Any) -> None:
    inner, keys = getattr(optimizer, "inner_optimizer", optimizer), list(store.keys())
    was_wrapped = any(it.startswith("table ") for it in keys)
    if was_wrapped and not hasattr(inner, "_proxies"):
        if not _is_loading_model.get():
            raise ValueError("the file has the state of an OptimizerWrapper: compile the model with one")
        _wrap_in_place(inner)
    if not hasattr(inner, "_proxies"):
        return original(optimizer, store)  # type: ignore[no-any-return]
    if inner is optimizer and inner.built and keys:
        inner._proxies.load(store)
    original(optimizer, {key: store[key] for key in keys if key.isdigit()})
    return None


def _wrap_in_place(optimizer: Any) -> None:
    """A file names the plain optimizer, so that is what Keras has made, and what the model refers to."""
    wrapper, variables = OptimizerWrapper(optimizer), _private.built_for(optimizer)
    object.__setattr__(optimizer, "__class__", type(wrapper))
    object.__setattr__(optimizer, "__dict__", vars(wrapper))
    if variables:
        optimizer.build(variables)
