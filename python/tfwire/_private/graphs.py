"""Graphs, tf.function, AutoGraph and XLA."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

from tfwire._private.patching import Function, wrap

# The package builds its graphs by hand, so converting it would only take time.
autograph_config.CONVERSION_RULES = (
    autograph_config.DoNotConvert("tfwire"),
    *autograph_config.CONVERSION_RULES,
)


def is_in_xla() -> bool:
    return not tf.executing_eagerly() and GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


@functools.cache
def keep_unavailable_errors() -> None:
    """Lets tfwire's UnavailableError out of a compiled function.

    TensorFlow assumes that such a function does not communicate, and turns the error into an InternalError.
    """

    def call_function(original: Function, *arguments: Any, **options: Any) -> Any:
        try:
            return original(*arguments, **options)
        except tf.errors.InternalError as error:
            message, renamed, _ = error.message.partition("\nExecuting non-communication op")
            if renamed and "tfwire: " in message:
                raise tf.errors.UnavailableError(None, None, message) from None
            raise

    wrap(context.Context, "call_function", call_function)


def is_in_v1_control_flow() -> bool:
    return tf.compat.v1.get_default_graph()._get_control_flow_context() is not None and not is_in_xla()


def autographed(function: Function) -> Function:
    """Applies AutoGraph to a user's function, if it would have been applied without tfwire's wrapper."""
    autograph = tf.__internal__.autograph
    converted: Function = autograph.tf_convert(function, autograph.control_status_ctx(), False)
    return converted


def extend_key_of_traces(extra: Callable[[], Any]) -> None:
    """Has every tf.function trace anew whenever `extra` gives another value."""

    def make_context(original: Function, *arguments: Any) -> Any:
        found = original(*arguments)
        return found._replace(context=(found.context, extra()))

    wrap(function_context, "make_function_context", make_context)


def keep_from_auto_clustering(op: Any) -> None:
    op._set_attr("_XlaCompile", tf.compat.v1.AttrValue(b=False))


def restore_program_order(ordering: Any, is_wanted: Callable[[Any], bool]) -> None:
    """Undoes `run_independently` of a function's automatic control dependencies."""
    for op in list(filter(is_wanted, ordering._independent_ops)):
        ordering._independent_ops.remove(op)
        op._clear_attr("_independent_side_effects")
