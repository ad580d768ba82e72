"""What a Keras 3 model of `tfwire.distribute`'s strategy does differently outside its steps."""

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfwire import _private

Function = Callable[..., Any]


@functools.cache
def patch_keras(kind: type) -> None:
    """The changes apply only to models whose strategy is of the class `kind`."""

    def wrap(owner: type, name: str, wrapper: Function) -> None:
        def dispatch(original: Function, self: Any, *arguments: Any, **options: Any) -> Any:
            strategy = _private.strategy_of(self if isinstance(self, keras.Model) else self.model)
            if not isinstance(strategy, kind):
                return original(self, *arguments, **options)
            return wrapper(strategy, functools.partial(original, self), self, *arguments, **options)

        _private.wrap(owner, name, dispatch)

    def compile_in_scope(original: Function, model: Any, *arguments: Any, **options: Any) -> Any:
        current = tf.distribute.get_strategy()
        if isinstance(current, kind):
            check_made_in_scope(model, current)
        elif isinstance(_private.strategy_of(model), kind):
            raise ValueError("the model was made inside strategy.scope(), so compile it there too")
        return original(model, *arguments, **options)

    _private.wrap(keras.Model, "compile", compile_in_scope)
    wrap(keras.Model, "predict_on_batch", _predict_once)
    wrap(keras.Model, "save", _save_by_renaming)
    wrap(keras.Model, "save_weights", _save_by_renaming)
    wrap(keras.callbacks.BackupAndRestore, "on_train_begin", _restore_latest)


def check_made_in_scope(model: Any, strategy: Any) -> None:
    """A variable that was made outside the scope would start with a different value at each worker."""
    is_mirrored = strategy.extended.variable_created_in_scope
    strays = [it.path for it in model.trainable_weights if not is_mirrored(_private.unwrapped(it))]
    if strays or _private.strategy_of(model) is not strategy:
        subject = f"the weight {strays[0]!r}" if strays else "the model"
        raise ValueError(f"{subject} was made outside strategy.scope(): make or load it inside")


def _predict_once(strategy: Any, predict: Function, model: Any, x: Any) -> Any:
    """Every worker predicts the whole batch, and Keras joins their results."""
    return tf.nest.map_structure(lambda it: it[: it.shape[0] // strategy.num_replicas_in_sync], predict(x))


def _save_by_renaming(
    strategy: Any,
    save: Function,
    model: Any,
    filepath: Any,
    overwrite: bool = True,
    *more: Any,
    **options: Any,
) -> None:
    """All workers must save, since reading a metric is a collective, and they may share the path."""
    is_local = isinstance(filepath, str | os.PathLike) and "://" not in os.fspath(filepath)
    if not (is_local and overwrite and Path(filepath).suffix in (".keras", ".h5")):
        save(filepath, overwrite, *more, **options)
        return
    path = Path(filepath)
    with tempfile.TemporaryDirectory(prefix=".tfwire-", dir=path.parent) as folder:
        save(os.fspath(Path(folder, path.name)), overwrite, *more, **options)
        for written in Path(folder).iterdir():
            written.replace(path.with_name(written.name))


def _restore_latest(strategy: Any, restore: Function, backup: Any, logs: Any = None) -> None:
    """Each worker keeps a backup of its own, and all resume from the latest of them."""
    model, worker = backup.model, int(_at_worker(strategy, _worker_id))
    if Path(backup.backup_dir).name != f"worker-{worker}":
        _private.move_backups(backup, tf.io.gfile.join(os.fspath(backup.backup_dir), f"worker-{worker}"))
    if model.built and not model.optimizer.built:
        with strategy.scope():
            model.optimizer.build(model.trainable_variables)
    restore(logs)

    (epoch,) = _private.resume_point(model) or (0,)
    epochs = _sum(strategy, np.eye(1, strategy.num_replicas_in_sync, worker, dtype="int64")[0] * epoch)
    if epochs.min() == epochs.max():
        return
    _private.set_resume_point(model, (int(epochs.max()),))
    for variable in [*model.weights, *model.optimizer.variables]:
        value = variable.numpy()
        variable.assign(_sum(strategy, value if worker == epochs.argmax() else np.zeros_like(value)))


def _worker_id() -> Any:
    return tf.distribute.get_replica_context().replica_id_in_sync_group


def _at_worker(strategy: Any, function: Function) -> np.ndarray:
    return np.asarray(strategy.experimental_local_results(strategy.run(function))[0])


def _sum(strategy: Any, value: np.ndarray) -> np.ndarray:
    return _at_worker(
        strategy, lambda: tf.distribute.get_replica_context().all_reduce("sum", tf.constant(value))
    )
