"""TensorFlow's MultiWorkerMirroredStrategy, made to train Keras 3 as one process would."""

import contextlib
import json
import os
import warnings
from collections.abc import Callable
from typing import Any

import tensorflow as tf

import tfwire
from tfwire import _private
from tfwire._strategy import models, step

__all__ = ["MultiWorkerMirroredStrategy"]

# Every worker computes the same values for these, so they need no aggregation. That matters because an
# optimizer updates them where a merge call is not allowed.
_OPTIMIZER_SCALARS = ("iteration", "learning_rate")


class MultiWorkerMirroredStrategy(tf.distribute.MultiWorkerMirroredStrategy):  # type: ignore[misc]
    """A drop-in replacement for TensorFlow's strategy of this name.

    Its protocol is "grpc+wire", unless TF_CONFIG or the cluster resolver names another.

    In a model's `train_step` and `test_step`, write the loss as for one process: a mean over this worker's
    rows, not divided by the number of workers. It takes one device in each process.
    """

    def __init__(self, cluster_resolver: Any = None, communication_options: Any = None) -> None:
        tfwire.register()
        step.patch_keras()
        models.patch_keras(MultiWorkerMirroredStrategy)
        if cluster_resolver is None:
            protocol = json.loads(os.environ.get("TF_CONFIG") or "{}").get("rpc_layer") or "grpc+wire"
            cluster_resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver(rpc_layer=protocol)
        super().__init__(cluster_resolver, communication_options)
        if len(devices := self.extended.worker_devices) > 1:
            raise ValueError(
                f"tfwire's strategy takes one device in each process, and this one has {len(devices)}: "
                "start a process for each, with CUDA_VISIBLE_DEVICES"
            )
        # Accumulation and loss scaling update inside a cond.
        _private.update_without_merge_call(self)
        # Instance keys that are computed at each call do not work inside the loop of steps_per_execution.
        self._is_in_step_loop = False
        _private.fix_instance_keys_when_tracing(self, lambda: self._is_in_step_loop)

    @property
    def num_replicas_in_sync(self) -> int:
        """The number of workers. Inside a model's step it is 1, so that Keras scales no loss by it."""
        return 1 if step.is_in_model_step() else int(super().num_replicas_in_sync)

    def scope(self) -> Any:
        """As TensorFlow's."""
        return _Scopes(super().scope(), tf.variable_creator_scope(_create_variable))

    def experimental_distribute_dataset(self, dataset: Any, options: Any = None) -> Any:
        """As TensorFlow's. It warns if the workers would take their rows from different orders."""
        policy = dataset.options().experimental_distribute.auto_shard_policy
        is_split = policy.name in ("AUTO", "DATA") and self.num_replicas_in_sync > 1
        if is_split and _private.shuffles_without_a_seed(dataset):
            warnings.warn(
                "each worker shuffles this dataset in its own way, so an epoch repeats some rows and misses "
                "others: give shuffle a seed",
                stacklevel=2,
            )
        return super().experimental_distribute_dataset(dataset, options)

    def run(self, fn: Callable[..., Any], args: Any = (), kwargs: Any = None, options: Any = None) -> Any:
        """As TensorFlow's. Optimizers of Keras 3 sum their gradients first, before they clip them."""
        model = step.model_of(fn)
        if model is not None:
            models.check_made_in_scope(model, self)
        self._is_in_step_loop = model is not None and model.steps_per_execution > 1
        wrapped = step.wrap(_private.autographed(fn), is_of_model=model is not None)
        return super().run(wrapped, args, kwargs, options)

    def reduce(self, reduce_op: Any, value: Any, axis: int | None) -> Any:
        """As TensorFlow's. A scalar may be reduced along axis 0, as Keras does with its logs."""
        if step.is_building():
            # Keras reduces a whole batch, only to learn its shapes.
            return tf.nest.map_structure(lambda it: self.experimental_local_results(it)[0], value)
        is_scalar = (
            axis == 0 and tf.convert_to_tensor(self.experimental_local_results(value)[0]).shape.rank == 0
        )
        return super().reduce(reduce_op, value, None if is_scalar else axis)


class _Scopes:
    """Enters several scopes.

    Unlike a `contextmanager`, it stays entered if the program drops its reference.
    """

    _entered: list[contextlib.ExitStack] = []  # noqa: RUF012

    def __init__(self, *scopes: Any) -> None:
        self._scopes, self._stack = scopes, contextlib.ExitStack()

    def __enter__(self) -> Any:
        self._entered.append(self._stack)
        strategy_scope, creator_scope = self._scopes
        strategy = self._stack.enter_context(strategy_scope)
        self._stack.enter_context(creator_scope)
        return strategy

    def __exit__(self, *exception: Any) -> None:
        self._entered.remove(self._stack)
        self._stack.__exit__(*exception)


def _create_variable(create: Callable[..., Any], **options: Any) -> Any:
    is_merged = options.get("aggregation") == tf.VariableAggregation.ONLY_FIRST_REPLICA
    if is_merged and options.get("name") in _OPTIMIZER_SCALARS:
        options["aggregation"] = tf.VariableAggregation.NONE
    return create(**options)
