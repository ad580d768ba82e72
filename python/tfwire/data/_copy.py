"""A dataset on one CPU that reads another's, which may be in another task.

TensorFlow's `copy_to_device` works in the same way, but can neither be saved nor leave its task.
"""

import uuid
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfwire import _private, _shim

_ops = tf.raw_ops
_TEXT = tf.TensorSpec([], tf.string)


@_private.overrides("_inputs")
class CopyDataset(tf.data.Dataset):  # type: ignore[misc]
    def __init__(self, dataset: Any, source: str, target: str, is_remote: bool) -> None:
        self._input, self._source = dataset, source
        flat = _private.flat_structure(dataset)
        policy = _private.local_options(dataset).experimental_external_state_policy
        policy = policy or tf.data.experimental.ExternalStatePolicy.FAIL
        find_input, setup_ops = self._store_input() if is_remote else self._capture_input()

        def iterator(handle: Any) -> Any:
            return _ops.IteratorFromStringHandleV2(string_handle=handle, **flat)

        def init(_: Any) -> Any:
            resource = _ops.AnonymousIterator(**flat)
            with tf.control_dependencies([_ops.MakeIterator(dataset=find_input(), iterator=resource)]):
                return _ops.IteratorToStringHandle(resource_handle=resource)

        def next_element(handle: Any) -> Any:
            return _ops.IteratorGetNext(iterator=iterator(handle), **flat)

        def finalize(handle: Any) -> Any:
            with tf.control_dependencies([_ops.DestroyResourceOp(resource=iterator(handle))]):
                return tf.identity(handle)

        def save(handle: Any) -> Any:
            state = _ops.SerializeIterator(
                resource_handle=iterator(handle), external_state_policy=policy.value
            )
            return tf.io.serialize_tensor(state)

        def restore(handle: Any, state: Any) -> Any:
            state = tf.io.parse_tensor(state, tf.variant)
            with tf.control_dependencies(
                [_ops.DeserializeIterator(resource_handle=iterator(handle), serialized=state)]
            ):
                return tf.identity(handle)

        # TensorFlow unregisters a function when its Python object is collected, so they are kept here.
        self._traced: list[Any] = []
        arities: dict[Callable[..., Any], int] = {init: 0, next_element: 1, finalize: 1, save: 1, restore: 2}
        functions = [self._at_source(*entry) for entry in arities.items()]
        with tf.device(target), tf.control_dependencies(setup_ops):
            variant = _shim.load().tfwire_copy_dataset(
                [tensor for function in functions for tensor in function.captured_inputs],
                functions=functions,
                captured_counts=[len(function.captured_inputs) for function in functions],
                **flat,
            )
        super().__init__(variant)

    @property
    def element_spec(self) -> Any:
        return self._input.element_spec

    def _inputs(self) -> list[Any]:
        return [self._input]

    def _capture_input(self) -> tuple[Callable[[], Any], list[Any]]:
        """Returns a function that gets the input while tracing, and the ops that must run before."""
        wrapped = _ops.WrapDatasetVariant(input_handle=_private.variant_of(self._input))
        return lambda: _ops.UnwrapDatasetVariant(input_handle=wrapped), []

    def _store_input(self) -> tuple[Callable[[], Any], list[Any]]:
        """The same for a remote input.

        A dataset cannot be sent between tasks, so it is stored in a variable at its source.
        """
        name = f"tfwire_copy_{uuid.uuid4().hex}"

        def variable() -> Any:
            return _ops.VarHandleOp(dtype=tf.variant, shape=[], shared_name=name)

        with tf.device(self._source):
            handle, wrapped = (
                variable(),
                _ops.WrapDatasetVariant(input_handle=_private.variant_of(self._input)),
            )
            assignment = _ops.AssignVariableOp(resource=handle, value=wrapped)
        if tf.executing_eagerly():
            weakref.finalize(self, _destroy, handle).atexit = False

        def find() -> Any:
            return _ops.UnwrapDatasetVariant(
                input_handle=_ops.ReadVariableOp(resource=variable(), dtype=tf.variant)
            )

        return find, [] if tf.executing_eagerly() else [assignment]

    def _at_source(self, function: Callable[..., Any], arity: int) -> Any:
        """A function of strings, for the target, that runs `function` at the source."""

        def trace(function: Callable[..., Any], arity: int) -> Any:
            with tf.device(None):
                traced = tf.function(function, autograph=False).get_concrete_function(*[_TEXT] * arity)
            if not tf.executing_eagerly():
                traced.add_to_graph(tf.compat.v1.get_default_graph())
            self._traced.append(traced)
            return traced

        # A remote call needs an argument.
        there, source = trace(function, max(arity, 1)), self._source

        def call(*texts: Any) -> Any:
            arguments, types = [*(texts or [""]), *there.captured_inputs], [it.dtype for it in there.outputs]
            return _ops.RemoteCall(target=source, args=arguments, Tout=types, f=there)

        return trace(call, arity)


def _destroy(handle: Any) -> None:
    # The garbage collector may run while a function is being traced.
    with tf.init_scope(), tf.device(handle.device):
        if tf.executing_eagerly():
            _ops.DestroyResourceOp(resource=handle)
