"""Divides an epoch's samples among ranks whose number may change."""

import functools
import operator
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import tensorflow as tf

from tfwire import _job, _library
from tfwire.collectives import _world
from tfwire.collectives.elastic import _progress


class ElasticSampler:
    """Gives each rank its batches of sample numbers, so that an epoch has every sample exactly once.

    Make it an attribute of the state. It holds only the epoch and a position in that epoch's order, which is
    the same at all ranks. Each step takes the next `batch_size` samples for each rank that the job has at
    that time. The last step of an epoch divides what is left, so all ranks take the same number of steps.

    Args:
        samples: their number, or anything with a length.
        batch_size: for each rank.
        shuffle: whether each epoch has another order, which follows from `seed`.
    """

    def __init__(self, samples: int | Sized, batch_size: int, shuffle: bool = True, seed: int = 0) -> None:
        self._count = len(samples) if isinstance(samples, Sized) else operator.index(samples)
        self._batch_size, self._seed = operator.index(batch_size), operator.index(seed) if shuffle else None
        if self._count < 1 or self._batch_size < 1 or seed < 0:
            raise ValueError("a sampler needs at least one sample, a batch_size from 1 and a seed from 0")
        self._epoch = self._position = 0
        _progress.is_wanted = True

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return self._epoch

    @property
    def remaining(self) -> int:
        """The samples of this epoch that no rank has had yet."""
        return self._count - self._position

    def __iter__(self) -> Iterator[np.ndarray]:
        """For a loop of your own: this rank's batches of the rest of the epoch.

        A batch counts as trained once it is handed out, so commit after its step, and do not read ahead.
        """
        if _progress.current is not None:
            raise ValueError("fit reads ahead of its steps, so it needs the sampler's dataset()")
        while self.remaining:
            batch = self._batch_at(self._epoch, self._position, _world.rank(), _world.size())
            self._advance(1)
            yield batch
        self._finish_epoch()

    def dataset(self, data: Any = None) -> Any:
        """For `fit`: a `tf.data.Dataset` that gives this rank's batches of the rest of the epoch.

        They are rows of `data`, which is an array or a nested structure of arrays, or else the sample
        numbers. You may map and prefetch it, but not repeat, filter or batch it. A batch counts as trained
        once its step has ended.
        """
        arrays = [] if data is None else tf.nest.flatten(data)
        if wrong := [len(it) for it in arrays if len(it) != self._count]:
            raise ValueError(f"the sampler has {self._count} samples, and an array has {wrong[0]}")
        numbers = tf.data.Dataset.from_generator(
            self._read_ahead, output_signature=tf.TensorSpec([None], tf.int64)
        )
        numbers._tfwire_sampler = self
        if data is None:
            return numbers
        tensors = tf.nest.map_structure(tf.convert_to_tensor, data)
        return numbers.map(lambda rows: tf.nest.map_structure(lambda it: tf.gather(it, rows), tensors))

    def state_dict(self) -> dict[str, Any]:
        """Its position, for a state or a checkpoint."""
        return {"epoch": self._epoch, "position": self._position, "samples": self._count, "seed": self._seed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes to a position from `state_dict`."""
        if state["samples"] != self._count:
            raise ValueError(f"this sampler has {self._count} samples, and the other had {state['samples']}")
        self._epoch, self._position, self._seed = state["epoch"], state["position"], state["seed"]

    def _read_ahead(self) -> Iterator[np.ndarray]:
        if _progress.current is None or self not in _progress.current.samplers:
            raise ValueError(
                "a sampler's dataset works only in Model.fit: elsewhere, iterate over the sampler"
            )
        epoch, position, place = self._epoch, self._position, _job.place()
        assert place is not None
        takes_empty_batches = _progress.current.takes_empty_batches
        while position < self._count:
            rank, remaining = place.rank, self._count - position
            # A mean over no samples is NaN, which batch normalization would spread to every rank's weights.
            if rank >= remaining and not takes_empty_batches:
                rank %= remaining
                _library.log(
                    f"{remaining} samples are left for {place.size} ranks, so rank {place.rank} repeats one. "
                    "With weight_by_samples=True it would not"
                )
            yield self._batch_at(epoch, position, rank, place.size)
            position += self._step_at(position, place.size)

    def _steps_left(self, *, of_whole_epoch: bool = False) -> int:
        samples, ranks = self._count if of_whole_epoch else self.remaining, _world.size()
        full, rest = divmod(samples, ranks * self._batch_size)
        return full + (rest >= ranks or (rest > 0 and full == 0))

    def _step_at(self, position: int, ranks: int) -> int:
        """The number of samples that all ranks take in this step.

        It includes a remainder that is too small to give every rank a sample in the next step.
        """
        remaining, full = self._count - position, ranks * self._batch_size
        return remaining if remaining < full + ranks else full

    def _batch_at(self, epoch: int, position: int, rank: int, ranks: int) -> np.ndarray:
        end = position + self._step_at(position, ranks)
        numbers = (
            np.arange(position, end)
            if self._seed is None
            else _order(self._count, self._seed, epoch)[position:end]
        )
        return np.array(np.array_split(numbers, ranks)[rank])

    def _advance(self, batches: int) -> None:
        ranks = _world.size()
        for _ in range(batches):
            self._position += self._step_at(self._position, ranks)

    def _finish_epoch(self) -> None:
        """An epoch that was stopped early goes on at the next reading."""
        if not self.remaining:
            self._epoch, self._position = self._epoch + 1, 0


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
