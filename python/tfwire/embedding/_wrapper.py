"""Optimizers of Keras 3, tf-keras and TensorFlow 1 that train only the rows that a step has used."""

import copy
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tfwire import _private
from tfwire.collectives._kernel import Tensor
from tfwire.collectives._shards import is_sharded
from tfwire.embedding import _legacy, _rules
from tfwire.embedding._proxies import Proxies


def OptimizerWrapper(optimizer: Any) -> Any:
    """An optimizer like `optimizer` for tables of any kind. Other variables are trained as usual.

    Rows without a gradient do not change, nor does their state, so Adam becomes lazy Adam. The result
    shares the learning rate of `optimizer`, and has its own state and count of steps.
    """
    if hasattr(optimizer, "_tfwire_plain") or hasattr(optimizer, "_proxies"):
        raise ValueError(
            "wrap a plain optimizer, as in hvd.DistributedOptimizer(OptimizerWrapper(optimizer))"
        )
    if getattr(optimizer, "use_ema", None):
        raise ValueError(
            "OptimizerWrapper cannot take an optimizer with use_ema, which passes over every row"
        )
    if hasattr(optimizer, "inner_optimizer"):
        raise ValueError("OptimizerWrapper cannot take an optimizer with an inner_optimizer: wrap that one")
    plain: Any = type(optimizer)
    rule = None

    def subclass(mixin: type) -> Any:
        if mixin is _Keras3:
            _private.require(plain, "_is_excluded_from_weight_decay")
        if mixin is _WithSlots:
            _private.require(plain, "_create_slots", "_create_or_restore_slot_variable")
        return type(plain)(
            plain.__name__, (mixin, plain), {"__module__": plain.__module__, "_tfwire_lazy": True}
        )

    with tf.init_scope():
        if _private.is_v1_optimizer(optimizer):
            wrapper = copy.copy(optimizer)
            _private.clear_optimizer_state(wrapper)
            wrapper.__class__ = subclass(_WithSlots)
        elif _private.is_keras_optimizer(optimizer):
            newer = _Keras3 if _private.is_keras3_optimizer(optimizer) else _TfKeras
            mixin = _WithSlots if _private.is_legacy_optimizer(optimizer) else newer
            wrapper = subclass(mixin).from_config(optimizer.get_config())
            _private.share_rate(wrapper, optimizer)
            if mixin is _TfKeras:
                wrapper.jit_compile = False  # XLA would compile for each number of rows.
            elif mixin is _Keras3:
                rule = _rules.rule_of(optimizer, plain.update_step)
                _private.copy_exclusions(wrapper, optimizer)
                _legacy.note_wrapper(optimizer, wrapper)
        else:
            raise TypeError(f"expected an optimizer of Keras or TensorFlow 1, and got {optimizer!r}")
    wrapper._proxies = Proxies(rule)
    return wrapper


class _Lazy:
    """A mixin that is put in front of the optimizer's own class."""

    _proxies: Proxies

    def _plain(self) -> Any:
        return super()

    def apply_gradients(
        self: Any,
        grads_and_vars: Iterable[Any],
        global_step: Any = None,
        name: str | None = None,
        **options: Any,
    ) -> Any:
        """Skips gradients that are None, and counts `global_step` up."""
        pairs = list(grads_and_vars)
        _private.build_optimizer(self, [variable for _, variable in pairs])
        with tf.name_scope(name or "lazy"):
            applied = self._proxies.step(self, pairs, lambda seen: self._apply_plainly(seen, **options))
        if global_step is None:
            return applied
        with tf.control_dependencies([applied] if isinstance(applied, tf.Operation) else []):
            return global_step.assign_add(1, read_value=False)

    def _apply_plainly(self, pairs: list[Any], **options: Any) -> Any:
        return self._plain().apply_gradients(pairs, **options)

    def get_slot_names(self) -> list[str]:
        """The names of the state that it keeps for a table."""
        return self._proxies.slot_names()

    def get_slot(self, var: Any, name: str) -> Any:
        """One slot of a table, which is itself a table. A checkpoint finds it in this way too."""
        return (self._proxies.slots_of(var) or {})[name]

    def _create_or_restore_slot_variable(
        self, slot_variable_position: Any, slot_name: str, variable: Any
    ) -> Any:
        if is_sharded(variable):
            return self._proxies.restore_slot(slot_variable_position, slot_name, variable)
        return self._plain()._create_or_restore_slot_variable(slot_variable_position, slot_name, variable)


class _WithSlots(_Lazy):
    """For TensorFlow 1's and tf-keras's legacy optimizers, which have named slots for all variables."""

    def _create_slots(self, var_list: Iterable[Any]) -> None:
        self._proxies.build(self, list(var_list), self._plain()._create_slots)

    def get_slot_names(self) -> list[str]:
        return list(self._plain().get_slot_names())

    def get_slot(self, var: Any, name: str) -> Any:
        slots = self._proxies.slots_of(var)
        return self._plain().get_slot(var, name) if slots is None else slots[name]


class _TfKeras(_Lazy):
    def build(self, variables: Iterable[Any]) -> None:
        self._proxies.build(self, list(variables), self._plain().build)


class _Keras3(_TfKeras):
    def apply(self: Any, grads: Iterable[Tensor], trainable_variables: Iterable[Any] | None = None) -> None:
        variables = _private.built_for(self) if trainable_variables is None else list(trainable_variables)
        _private.build_optimizer(self, variables)
        known = {id(_private.trained_variable(it)) for it in _private.built_for(self)}
        if new := [it for it in variables if id(_private.trained_variable(it)) not in known]:
            self._proxies.build(self, new, lambda seen: _legacy.extend(self, seen))
        self._proxies.step(self, list(zip(grads, variables, strict=True)), self._apply_plainly)

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        if not self._proxies.update_in_place(self, gradient, variable, learning_rate):
            self._plain().update_step(gradient, variable, learning_rate)

    def _is_excluded_from_weight_decay(self, variable: Any) -> Any:
        return self._plain()._is_excluded_from_weight_decay(getattr(variable, "_tfwire_table", variable))

    def apply_gradients(
        self: Any,
        grads_and_vars: Iterable[Any],
        global_step: Any = None,
        name: str | None = None,
        **options: Any,
    ) -> Any:
        # By way of `apply`, which is where DistributedOptimizer reduces.
        self._plain().apply_gradients(grads_and_vars, **options)
        return _private.step_counter(self) if global_step is None else global_step.assign_add(1)

    def _apply_plainly(self, pairs: list[Any], **options: Any) -> Any:
        return self._plain().apply([it[0] for it in pairs], [it[1] for it in pairs])

    @property
    def lr(self: Any) -> Any:
        """The learning rate."""
        return self.learning_rate
