"""Embedding tables in an elastic job.

Each rank has different rows, so no commit copies or broadcasts them.
"""

import operator
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tfwire import _private
from tfwire.collectives._shards import ElasticTables, ShardedTable, is_sharded

if TYPE_CHECKING:
    from tfwire.collectives.elastic._state import ObjectState

Folder = str | os.PathLike[str] | None
COMMITS_PER_CHECKPOINT = 1000


def of_model(state: Any, tables: Sequence[Any], folder: Folder, commits: int) -> ElasticTables | None:
    """For a state with a `model` and an `optimizer`."""

    def contents() -> dict[str, Any]:
        return {"model": state.model, "optimizers": _listed(state.optimizer)}

    return _tables(state, tables, contents, folder, commits)


def of_variables(
    state: "ObjectState", variables: Sequence[Any], optimizer: Any, folder: Folder, commits: int
) -> tuple[ElasticTables | None, list[Any]]:
    """It also returns the variables that are neither tables nor an optimizer's state for one."""
    dense, optimizers = [it for it in variables if not is_sharded(it)], _listed(optimizer)
    # The other sharded ones are an OptimizerWrapper's own.
    tables = [it for it in variables if isinstance(_private.unwrapped(it), ShardedTable)]
    if not tables:
        if optimizers:
            raise ValueError("optimizer is for a state with embedding tables: list its variables instead")
        return _tables(state, [], None, folder, commits), dense
    if not optimizers and any(it.trainable for it in tables):
        raise ValueError("a state with embedding tables needs their optimizer, as in optimizer=[...]")
    if not all(getattr(it, "built", getattr(it, "_built", True)) for it in optimizers):
        raise ValueError("an optimizer of the state has not been built: call its build with its variables")
    found = _tables(
        state, tables, lambda: {"variables": tables + dense, "optimizers": optimizers}, folder, commits
    )
    assert found is not None
    slots = {id(it) for it in found.slots()}
    dense = [it for it in dense if id(_private.unwrapped(it)) not in slots]
    return found, dense


def _tables(
    state: "ObjectState", tables: Sequence[Any], contents: Any, folder: Folder, commits: int
) -> ElasticTables | None:
    if operator.index(commits) < 1:
        raise ValueError(f"commits_per_checkpoint must be at least 1, and is {commits}")
    if not tables:
        if folder is not None:
            raise ValueError("checkpoint_dir is for a state with embedding tables, and this one has none")
        return None
    table: ShardedTable = _private.unwrapped(tables[0])
    return table._new_elastic_tables(contents, folder, commits, state._values, state._assign)


def _listed(optimizers: Any) -> list[Any]:
    if isinstance(optimizers, list | tuple):
        return list(optimizers)
    return [] if optimizers is None else [optimizers]
