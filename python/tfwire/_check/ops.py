"""The ops of tfwire.collectives: eagerly, in a graph and under XLA, on a GPU if TensorFlow has one."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

import tfwire.collectives as hvd
from tfwire._check.cases import compare, noise
from tfwire._check.rank import Rank, gpu_bytes, gpu_path_since

_MODES: dict[str, Callable[[Any], Any]] = {
    "eager": lambda function: function,
    "graph": tf.function,
    "XLA": tf.function(jit_compile=True),
}


def check(rank: Rank) -> None:
    gpus = tf.config.list_physical_devices("GPU")
    if gpus:
        rank.share_gpus(len(gpus))
        own = gpus[rank.local_rank % len(gpus)]
        tf.config.set_visible_devices(own, "GPU")
        tf.config.experimental.set_memory_growth(own, True)
    hvd.init()
    for mode, wrap in _MODES.items():
        rank.attempt(mode, functools.partial(_run, wrap, "GPU" if gpus else "CPU"))


def _collectives(x: Any) -> list[Any]:
    return [
        hvd.allreduce(x, op=hvd.Sum),
        hvd.reducescatter(x, op=hvd.Sum),
        hvd.allgather(x),
        hvd.broadcast(x, hvd.size() - 1),
        hvd.alltoall(x),
    ]


def _run(wrap: Callable[[Any], Any], device: str) -> str:
    rank, size, before = hvd.rank(), hvd.size(), gpu_bytes()
    inputs = [(noise(of, 60_000 * size) % 8).astype(np.float32).reshape(-1, 3) for of in range(size)]
    total = np.sum(inputs, 0)
    expected = [total, np.split(total, size)[rank], np.concatenate(inputs), inputs[-1]]
    expected.append(np.concatenate([np.split(it, size)[rank] for it in inputs]))
    with tf.device(f"{device}:0"):
        results = wrap(_collectives)(tf.identity(inputs[rank]))
    for found, wanted in zip(results, expected, strict=True):
        compare(found.numpy(), wanted)
    return f"{tf.__version__} on the {device} {gpu_path_since(before)}".rstrip()
