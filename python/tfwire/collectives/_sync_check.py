"""The callbacks' check that the ranks of a `fit` have not diverged."""

import contextlib
import ctypes
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from tfwire import _library, _private
from tfwire.collectives import _identity, _models
from tfwire.collectives._distribution import distribution_of
from tfwire.collectives._state import gather_by_rank
from tfwire.collectives._sync import Difference, differences, out_of_sync, summary
from tfwire.collectives._world import ProcessSet, rank

# Processors of different kinds round differently. A difference of up to this fraction of a variable's largest
# element is put down to rounding.
_ROUNDING = 1e-4

Kind = Literal["epoch", "rate", "weight", "state", "unreduced"]
_CAUSES: dict[Kind, str] = {
    "epoch": "Give every rank the same initial_epoch, or resume with BackupAndRestore",
    "rate": "Probably a callback sets it at some ranks only, or by a metric that is not averaged",
    "weight": "Probably something changes it at some ranks only, or their optimizers' options differ",
    "state": "Probably it was loaded at some ranks only, or their optimizers' options differ",
}


@dataclass
class _Item:
    kind: Kind
    subject: str
    variable: Any


def is_wanted() -> bool:
    wanted = ctypes.c_bool()
    _library.lib.tfwire_wants_sync_checks(ctypes.byref(wanted))
    return wanted.value


class SyncCheck:
    def __init__(self, model: Any, has_broadcast: bool) -> None:
        self._model, self._has_broadcast = model, has_broadcast
        self._has_warned = self._has_repaired = False

    def check_vocabularies(self) -> None:
        process_set, model = _models.process_set_of(self._model), self._model
        if not process_set.included():
            return
        # A rank's own table may well have a vocabulary of its own.
        is_shared = (
            model.built and _models.distributions_of(model) and not any(map(_models.is_own, model.weights))
        )
        own = _models.vocabularies(model) if is_shared and tf.executing_eagerly() else {}
        found = differences({key: it for key, (_, it) in own.items()}, "vocabularies", process_set)
        if found:
            difference = found[0]
            name = own[difference.key][0] if difference.key in own else "a layer"
            raise out_of_sync(
                f"the vocabulary or bins of {name} differ between {difference}. Adapt it to the same data "
                "at every rank. If they are meant to differ, set TFWIRE_CHECK_SYNC=0"
            )

    def check(self, epoch: int) -> None:
        """Raises at every rank if what is trained together differs by more than rounding."""
        process_set = _models.process_set_of(self._model)
        if not process_set.included() or process_set.size() == 1:
            return
        items = self._items(process_set)
        values = dict(zip(items, _models.read([it.variable for it in items.values()]), strict=True))
        if any(it.kind == "weight" for it in items.values()):
            items = {("epoch",): _Item("epoch", "the epoch", None), **items}
            values = {("epoch",): np.asarray(epoch), **values}
        found = differences(values, "state of the model", process_set)
        if not found:
            return
        # A rank that has yet to take a step does not know all the items.
        own = {it.key: (items[it.key].kind, items[it.key].subject) for it in found if it.key in items}
        views = gather_by_rank(own, "what differs", process_set)
        described = {key: view for of_rank in reversed(views.values()) for key, view in of_rank.items()}
        diverged = [it for it in found if described[it.key][0] != "unreduced"]
        if diverged and not self._repair_rounding(diverged, items, min(views), process_set):
            kind, subject = described[diverged[0].key]
            raise out_of_sync(
                f"the ranks have diverged in epoch {epoch + 1}: {subject} differs between {diverged[0]}. "
                f"{self._cause(kind)}. If the ranks are meant to differ, set TFWIRE_CHECK_SYNC=0"
            )
        if unreduced := [it for it in found if it not in diverged]:
            self._warn(described[unreduced[0].key][1], unreduced[0])

    @contextlib.contextmanager
    def broadcasting_changes(self) -> Iterator[None]:
        """If the block changes the weights at some ranks, copies those of the first such rank to all.

        `EarlyStopping(restore_best_weights=True)` makes such a change.
        """
        process_set = _models.process_set_of(self._model)
        weights = self._model.weights if self._model.built else []
        shared = [it for it in weights if _is_shared(it, process_set)]
        before = summary(_models.read(shared))
        yield
        if not process_set.included():
            return
        after = summary(_models.read(shared))
        found = gather_by_rank((before != after, after), "weights at the end", process_set)
        changed_ranks = [sender for sender, (has_changed, _) in found.items() if has_changed]
        if changed_ranks and len({it for _, it in found.values()}) > 1:
            _models.copy([it for it in weights if not _models.is_own(it)], changed_ranks[0], process_set)

    def _items(self, process_set: ProcessSet) -> dict[Any, _Item]:
        weights = self._model.weights if self._model.built else []
        shared = {id(it) for it in weights if _is_shared(it, process_set)}
        trainable = {id(it) for it in self._model.trainable_weights} if weights else set()
        rates, kept, states = {}, {}, {}
        for index, weight in enumerate(weights):
            subject = f"the weight {_identity.quoted(_identity.path_of(weight))}"
            if id(weight) in shared:
                kept["weight", index] = _Item("weight", subject, weight)
            elif id(weight) in trainable and not self._has_warned and _is_unreduced(weight):
                kept["weight", index] = _Item("unreduced", subject, weight)
        for place, optimizer in _models.optimizers_of(self._model).items():
            trained = [it for it in weights if _private.has_state_for(optimizer, it)]
            is_shared = any(id(it) in shared for it in trained)
            if not is_shared and (trained or distribution_of(optimizer) is None):
                continue
            for rate in _models.rate_of(optimizer):
                rates["rate", place] = _Item("rate", f"the learning rate of {place}", rate)
            others = [it for it in trained if id(it) not in shared]
            for index, variable in enumerate(_models.state_of(optimizer, others)):
                subject = f"{_identity.quoted(_identity.path_of(variable))} of {place}"
                states["state", place, index] = _Item("state", subject, variable)
        return {**rates, **kept, **states}

    def _repair_rounding(
        self, diverged: list[Difference], items: dict[Any, _Item], root: int, process_set: ProcessSet
    ) -> bool:
        """Copies what differs only by rounding, and returns whether there was no other difference."""
        own = [items.get(it.key) for it in diverged]
        variables = [it.variable for it in own if it is not None and it.kind in ("weight", "state")]
        values = _models.read(variables)
        shapes = [(it.dtype.name, it.shape) for it in values] if len(values) == len(diverged) else None
        if any(it is None or it != shapes for it in gather_by_rank(shapes, "shapes", process_set).values()):
            return False
        pairs = zip(values, _models.broadcast_values(values, root, process_set), strict=True)
        is_close = all(_is_close(value, of_root) for value, of_root in pairs)
        if not all(gather_by_rank(is_close, "closeness", process_set).values()):
            return False
        _models.copy(variables, root, process_set)
        if rank() == root and not self._has_repaired:
            _library.log(f"the ranks round differently, so rank {root}'s weights are copied after each epoch")
        self._has_repaired = True
        return True

    def _cause(self, kind: Kind) -> str:
        if kind in ("weight", "state") and not self._has_broadcast:
            return "Probably they started differently: add hvd.callbacks.BroadcastGlobalVariablesCallback(0)"
        if kind in ("weight", "state") and any(map(_identity.is_local, self._model.weights)):
            return "Probably global_clipnorm or loss scaling sees local variables, whose gradients differ"
        return _CAUSES[kind]

    def _warn(self, subject: str, difference: Difference) -> None:
        self._has_warned = True
        warnings.warn(
            f"{subject} differs between {difference}, since its gradients are not reduced: each rank trains "
            "alone. Give the optimizer to hvd.DistributedOptimizer, or load the model with hvd.load_model",
            stacklevel=2,
        )


def _is_shared(weight: Any, process_set: ProcessSet) -> bool:
    reduced_in = _identity.reduced_in(weight)
    return reduced_in is not None and reduced_in.ranks == process_set.ranks and not _models.is_own(weight)


def _is_unreduced(weight: Any) -> bool:
    return _identity.reduced_in(weight) is None and not _models.is_own(weight)


def _is_close(value: np.ndarray, other: np.ndarray) -> bool:
    if value.dtype.kind in "biu":
        return False
    return bool(np.max(np.abs(value - other)) <= _ROUNDING * np.max(np.abs(other)))
