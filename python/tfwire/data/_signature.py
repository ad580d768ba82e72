"""An `output_signature`, as the attributes of the op."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

Path = tuple[int | str, ...]


def normalize(signature: Any) -> Any:
    """The signature with its lists turned into tuples, since tf.data would take lists for tensors."""
    if isinstance(signature, Mapping):
        return {key: normalize(spec) for key, spec in signature.items()}
    if isinstance(signature, list | tuple):
        specs = map(normalize, signature)
        return signature._make(specs) if hasattr(signature, "_make") else tuple(specs)
    if isinstance(signature, tf.TensorSpec | tf.SparseTensorSpec | tf.RaggedTensorSpec):
        return signature
    raise TypeError(
        "output_signature holds TensorSpecs, SparseTensorSpecs and RaggedTensorSpecs, in tuples and dicts, "
        f"and not {signature!r}"
    )


def attributes(signature: Any) -> dict[str, Any]:
    # TensorFlow sorts a dict's keys. A message without keys has its tensors as the dict is written.
    as_written = [path for path, _ in _leaves(signature, (), sort=False)]
    leaves, kinds, widths = [], [], []
    for path, spec in _leaves(signature, (), sort=True):
        shape = None if spec.shape.rank is None else spec.shape.as_list()
        leaf = {"path": path, "position": as_written.index(path), "dtype": spec.dtype.name, "shape": shape}
        if isinstance(spec, tf.RaggedTensorSpec):
            kind, width = "ragged", 1 + spec.ragged_rank
            leaf["kind"] = {kind: {"rank": spec.ragged_rank, "splits": spec.row_splits_dtype.name}}
        else:
            kind, width = ("sparse", 3) if isinstance(spec, tf.SparseTensorSpec) else ("dense", 1)
            leaf["kind"] = kind
        leaves.append(leaf)
        kinds.append(kind)
        widths.append(width)
    return {"signature": json.dumps(leaves), "kinds": kinds, "widths": widths}


def _leaves(signature: Any, path: Path, sort: bool) -> Iterator[tuple[Path, Any]]:
    if isinstance(signature, dict):
        for key in sorted(signature) if sort else signature:
            yield from _leaves(signature[key], (*path, str(key)), sort)
    elif isinstance(signature, tuple):
        for step, spec in zip(getattr(signature, "_fields", range(len(signature))), signature, strict=True):
            yield from _leaves(spec, (*path, step), sort)
    else:
        yield path, signature
