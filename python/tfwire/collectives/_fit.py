"""The state that tfwire's callbacks share during one `fit` or `evaluate`, and the collectives they run."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfwire import _private
from tfwire.collectives import _metrics, _models, _ops, _sync_check
from tfwire.collectives._metrics import Phase
from tfwire.collectives._state import gather_by_rank
from tfwire.collectives._sync import by_place, differences
from tfwire.collectives._world import global_process_set

Logs = dict[str, Any]


class Fit:
    """Each method acts only once for an event, so several callbacks may report the same event."""

    def __init__(self, model: Any, root: int | None, averages_metrics: bool, checks_sync: bool) -> None:
        self.model, self._root, self._averages_metrics = model, root, averages_metrics
        self._sync_check = (
            _sync_check.SyncCheck(model, root is not None)
            if checks_sync and _sync_check.is_wanted()
            else None
        )
        self.is_training = False
        self._weights_copied: int | None = None
        self._has_broadcast_late = self._checks_after_batch = False
        self._epoch = 0
        self._is_in_epoch = self._is_checked = False
        # The last batch that was begun, and the last that was finished.
        self._batches = (-1, -1)
        self._test_batches = 0
        self._phases: dict[str, Phase] = {}
        self._combined: Logs = {}

    def begin_training(self, steps: int | None) -> None:
        self.is_training = True
        # With steps_per_execution, a rank may run out of data within the first execution. It would then start
        # the check while the others still wait for its gradients.
        per_execution = getattr(self.model, "steps_per_execution", None)
        is_long_enough = per_execution is None or int(per_execution) <= (steps or 1)
        found = gather_by_rank((self._sync_check is not None, is_long_enough), "whether to check")
        if not all(is_checked for is_checked, _ in found.values()):
            self._sync_check = None
        self._checks_after_batch = all(is_long for _, is_long in found.values())
        if self._sync_check is not None:
            self._sync_check.check_vocabularies()

    def average_metrics(self) -> None:
        self._averages_metrics = True

    def broadcast(self, *, if_different: bool = False) -> None:
        """Starts every rank from the latest backup that any has restored, or else from the root."""
        count = len(self.model.weights) if self.model.built else None
        found = gather_by_rank((count, _private.resume_point(self.model)), "weights of the model")
        points = {sender: point for sender, (_, point) in found.items()}
        latest = max(points.values())
        is_behind = min(points.values()) != latest
        if (
            {it for it, _ in found.values()} != {count}
            or count is None
            or (self._root is None and not is_behind)
        ):
            return
        if is_behind:
            self._resume_at(latest)
        elif if_different and not self._differs():
            return
        is_root_latest = self._root is not None and points.get(self._root, latest) == latest
        source = self._root if is_root_latest else max(points, key=points.__getitem__)
        self._copy_from(source)

    def broadcast_late(self) -> None:
        """Broadcasts a model that was not built until its first batch."""
        if not self._has_broadcast_late and self._weights_copied != len(self.model.weights):
            self._copy_from(self._root)
        self._has_broadcast_late = True

    def begin_epoch(self, epoch: int) -> None:
        self._epoch, self._is_in_epoch, self._is_checked = epoch, True, False
        self._batches, self._phases, self._combined = (-1, -1), {}, {}

    def begin_batch(self, batch: int) -> None:
        self._batches = (batch, self._batches[1])

    def end_batch(self, batch: int) -> None:
        self._batches = (self._batches[0], batch)
        if self._checks_after_batch and self._sync_check is not None:
            self._sync_check.check(self._epoch)
        self._checks_after_batch = False

    def resynchronize(self) -> None:
        """Waits for the ranks that have more batches, and copies the state of the one with the most."""
        if not self._is_in_epoch:
            return
        self._is_in_epoch = self._checks_after_batch = False
        if self._averages_metrics:
            self._phases[""] = Phase.of(self.model, self._batches[1] + 1)
        process_set = _models.process_set_of(self.model)
        is_subset = process_set.ranks != global_process_set.ranks
        sets = [process_set] if process_set.included() and process_set is not global_process_set else []
        with _private.eagerly():
            joins = [_ops.join_and_count(it) for it in [*sets, global_process_set]]
            last, missed = int(joins[0][0]), any(np.any(counts) for _, counts in joins)
        if is_subset and not process_set.included():
            return
        # Accumulated passes, the learning rate and momentum can change in steps that run no collective.
        own = (*self._batches[::-1], _models.local_passes(self.model))
        progress = gather_by_rank(own, "batches of the epoch", process_set)
        is_reduced = bool(_models.distributions_of(self.model))
        if missed or (is_reduced and len(set(progress.values())) > 1):
            source = max(progress, key=lambda sender: (progress[sender], sender == process_set.ranks[last]))
            _models.copy_state(self.model, source, process_set if is_subset else global_process_set)

    def end_test_batch(self, batch: int) -> None:
        self._test_batches = batch + 1

    def end_test(self, logs: Logs | None) -> None:
        if not self._averages_metrics:
            return
        phase, self._test_batches = Phase.of(self.model, self._test_batches), 0
        if self.is_training:
            # Some ranks may not validate, so the metrics are combined only at the end of the epoch.
            self._phases["val_"] = phase
        elif logs is not None:
            _metrics.combine(logs, {"": phase}, {})

    def end_epoch(self, logs: Logs | None) -> None:
        self.resynchronize()
        if not self._is_checked and self._sync_check is not None:
            self._sync_check.check(self._epoch)
        self._is_checked = True
        if self._averages_metrics:
            _metrics.combine({} if logs is None else logs, self._phases, self._combined)

    def agree_on_stopping(self) -> None:
        if any(gather_by_rank(bool(self.model.stop_training), "whether to stop").values()):
            self.model.stop_training = True

    @contextlib.contextmanager
    def ending(self) -> Iterator[None]:
        self.is_training = False
        with (
            contextlib.nullcontext() if self._sync_check is None else self._sync_check.broadcasting_changes()
        ):
            yield

    def _copy_from(self, source: Any) -> None:
        _models.copy_state(self.model, source)
        self._weights_copied = len(self.model.weights)

    def _differs(self) -> bool:
        variables = _models.shared_state(self.model, _models.optimizers_of(self.model).values())
        values = by_place(_models.read(variables))
        return bool(differences(values, "state at the start", global_process_set))

    def _resume_at(self, point: tuple[int, ...]) -> None:
        if _private.resume_point(self.model) != point and any(map(_models.is_own, self.model.weights)):
            warnings.warn(
                "this rank lacks the latest backup, so its local variables and table rows are not restored",
                stacklevel=2,
            )
        _private.set_resume_point(self.model, point)
