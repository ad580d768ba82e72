"""States with variables."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tfwire import _private
from tfwire.collectives import _identity, _models
from tfwire.collectives._distribution import distribution_of
from tfwire.collectives._shards import is_sharded, tables_of
from tfwire.collectives._sync import assert_in_sync, by_place, differences, out_of_sync
from tfwire.collectives._world import global_process_set
from tfwire.collectives.elastic import _run, _tables
from tfwire.collectives.elastic._snapshot import Snapshot
from tfwire.collectives.elastic._state import ObjectState
from tfwire.collectives.elastic._tables import COMMITS_PER_CHECKPOINT, Folder


class _VariableState(ObjectState):
    def __init__(self, snapshot: Snapshot, tables: Any, attributes: dict[str, Any]) -> None:
        self._snapshot, self._tables = snapshot, tables
        super().__init__(**attributes)
        snapshot.take(self._copied_variables())

    def commit(self) -> None:
        """As `State.commit`.

        With a `checkpoint_dir`, it also saves there every `commits_per_checkpoint` commits.
        """
        super().commit()
        if self._tables and _run.current is not None and _run.current.state is self:
            self._tables.after_commit()

    def save(self) -> None:
        """Copies the variables and the attributes."""
        self._snapshot.take(self._copied_variables())
        super().save()

    def restore(self) -> None:
        """Returns the variables and the attributes to their last copies."""
        self._snapshot.restore(self._copied_variables())
        super().restore()

    def sync(self) -> None:
        """Gives every rank the variables and the attributes of rank 0, and checks that they are equal."""
        self._sync_variables()
        super().sync()

    def _before_change(self, leaving: list[int]) -> None:
        if self._tables:
            self._tables.before_change(leaving)

    def _after_change(self) -> None:
        if self._tables:
            self._tables.after_change()

    def _copied_variables(self) -> list[Any]:
        """All the variables that a step may change, except the tables."""
        raise NotImplementedError

    def _sync_variables(self) -> None:
        raise NotImplementedError


class TensorFlowState(_VariableState):
    """A state of variables, and of attributes as in `ObjectState`.

    Build an optimizer before you list its variables. In TensorFlow 1 the defaults are the global variables
    and the default session.

    With embedding tables among the variables, `optimizer` is the one that trains them, or a list of several.
    `checkpoint_dir` and `commits_per_checkpoint` are as for `TensorFlowKerasState`.
    """

    def __init__(
        self,
        variables: Iterable[Any] | None = None,
        session: Any = None,
        *,
        optimizer: Any = None,
        checkpoint_dir: Folder = None,
        commits_per_checkpoint: int = COMMITS_PER_CHECKPOINT,
        **kwargs: Any,
    ) -> None:
        self.variables = list(tf.compat.v1.global_variables() if variables is None else variables)
        if others := [it for it in self.variables if not _identity.is_variable(it)]:
            raise TypeError(f"variables must hold only variables, and not {type(others[0]).__name__}")
        self.session = session or tf.compat.v1.get_default_session()
        if self.session is None and not tf.executing_eagerly():
            raise ValueError("in graph mode TensorFlowState needs a session")
        tables, self._dense = _tables.of_variables(
            self, self.variables, optimizer, checkpoint_dir, commits_per_checkpoint
        )
        super().__init__(Snapshot(self.session), tables, kwargs)

    def _copied_variables(self) -> list[Any]:
        return self._dense if self._tables else [it for it in self.variables if not is_sharded(it)]

    def _sync_variables(self) -> None:
        shared = [it for it in self._copied_variables() if not _models.is_own(it)]
        if self.session is None:
            _models.copy(shared, 0, global_process_set)
            assert_in_sync(shared)
        elif shared:
            values = _models.broadcast_values(self.session.run(shared), 0, global_process_set)
            self._snapshot.write(shared, values)
            if found := differences(by_place(self.session.run(shared)), "the state", global_process_set):
                raise out_of_sync(f"the state differs between {found[0]} after its broadcast")


class TensorFlowKerasState(_VariableState):
    """A state of a Keras model and its optimizers, and of attributes as in `ObjectState`.

    The model must be built. `optimizer` is for one that the model has not been compiled with. If it has not
    taken a step yet, it is built for the model's trainable weights. The backend is ignored.

    A commit does not copy embedding tables. To survive the loss of a rank, a model with tables needs a
    `checkpoint_dir` that all ranks share. All state is saved there every `commits_per_checkpoint` commits,
    and the job returns to the last save after a loss. A job that starts with a save there resumes from it.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any = None,
        backend: Any = None,
        *,
        checkpoint_dir: Folder = None,
        commits_per_checkpoint: int = COMMITS_PER_CHECKPOINT,
        **kwargs: Any,
    ) -> None:
        if not model.built:
            raise ValueError("the model has no weights yet: give it an Input, or call it on a batch first")
        self.model, self.backend = model, backend
        self.optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        if self.optimizer is not None:
            _private.build_optimizer(self.optimizer, model.trainable_weights)
        self._optimizers: dict[str, Any] = {}
        self._variables: list[Any] = []
        self._found_for: object = None
        tables = _tables.of_model(self, tables_of(model), checkpoint_dir, commits_per_checkpoint)
        super().__init__(Snapshot(), tables, kwargs)

    def _copied_variables(self) -> list[Any]:
        """Searching the model takes milliseconds, so it is done only when something has been added."""
        if self._found_for != self._outline():
            self._find_variables()
        return self._variables

    def _outline(self) -> object:
        counts = [(len(_models.variables_of(it)), len(_accumulated(it))) for it in self._optimizers.values()]
        return id(self.model), id(getattr(self.model, "optimizer", None)), id(self.optimizer), counts

    def _find_variables(self) -> None:
        self._optimizers = _models.optimizers_of(self.model)
        known = [
            *self._optimizers.values(),
            *(getattr(it, "inner_optimizer", None) for it in self._optimizers.values()),
        ]
        if self.optimizer is not None and not any(it is self.optimizer for it in known):
            self._optimizers["the state's optimizer"] = self.optimizer
        tables = tables_of(self.model)
        # Beside the weights, these hold the seeds of layers such as Dropout.
        found = [it for it in self.model.variables if not is_sharded(it)]
        for optimizer in self._optimizers.values():
            found += [
                *_models.state_of(optimizer, tables),
                *_models.rate_of(optimizer),
                *_accumulated(optimizer),
            ]
        self._variables, self._found_for = found, self._outline()

    def _sync_variables(self) -> None:
        self._find_variables()
        _models.copy_state(self.model, 0, optimizers=self._optimizers)
        assert_in_sync(_models.shared_state(self.model, self._optimizers.values()))


class KerasState(TensorFlowKerasState):
    """A `TensorFlowKerasState`, by the name that it has in Horovod's Keras modules."""

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        super().__init__(model, optimizer, **kwargs)


def _accumulated(optimizer: Any) -> list[Any]:
    """The gradients of this rank's passes since the last update."""
    distribution = distribution_of(optimizer)
    return distribution.accumulator.dense_totals() if distribution and distribution.accumulator else []
