"""The tables of tfwire.embedding, as far as training must know them: each rank has its own rows."""

from typing import Any

from tfwire._private import unwrapped


def is_sharded(variable: Any) -> bool:
    return bool(getattr(unwrapped(variable), "_tfwire_is_sharded", False))


def refuse_decisions_by_all_gradients(optimizer: Any) -> None:
    """With a shard's gradient among them, each rank would decide otherwise, and the dense weights part."""
    if getattr(optimizer, "global_clipnorm", None) or hasattr(optimizer, "inner_optimizer"):
        raise ValueError(
            "global_clipnorm and LossScaleOptimizer cannot be used with sharded tables, whose gradients "
            "differ between the ranks: use clipnorm, clipvalue or loss_scale_factor"
        )
