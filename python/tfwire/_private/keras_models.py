"""The models and layers of Keras 3 and tf-keras."""

import sys
from types import ModuleType
from typing import Any

import tensorflow as tf

from tfwire._private.patching import Function, check_version, wrap
from tfwire._private.variables import unwrapped


def keras_packages() -> list[ModuleType]:
    """Those of Keras 3 and tf-keras that have been imported."""
    packages = [sys.modules[name] for name in ("keras", "tf_keras") if name in sys.modules]
    for package in packages:
        check_version(package)
    return packages


def layer_name_counts(variable: Any) -> dict[str, int]:
    """How many layers the Keras of a variable has named after each word, such as "dense"."""
    counts: dict[str, int] = {}
    for package in keras_packages():
        if package.__name__ == "keras":
            state = sys.modules["keras.src.backend.common.global_state"]
            counts |= state.get_global_attribute("object_name_uids", default={})
        elif unwrapped(variable) is variable:
            graph = tf.compat.v1.get_default_graph()
            while graph.building_function:
                graph = graph.outer_graph
            made = sys.modules["tf_keras.src.backend"].PER_GRAPH_OBJECT_NAME_UIDS.get(graph, {})
            counts |= {name: count for (_, name), count in made.items()}
    return counts


def layers_of(model: Any) -> list[Any]:
    """The model and all the layers within it."""
    return list(model._flatten_layers())


def wrap_moments(package: ModuleType, moments: Function) -> None:
    """Has batch normalization ask `moments(layer, inputs, axes, mask)` first, which may give None."""

    def in_keras(original: Function, layer: Any, inputs: Any, mask: Any) -> Any:
        axes = list(layer._reduction_axes)
        found = moments(layer, inputs, axes, mask)
        return original(layer, inputs, mask) if found is None else [tf.squeeze(it, axes) for it in found]

    def in_tf_keras(
        original: Function, layer: Any, inputs: Any, axes: Any, keep_dims: bool, mask: Any = None
    ) -> Any:
        found = moments(layer, inputs, list(axes), mask)
        if found is None:
            return original(layer, inputs, axes, keep_dims, mask=mask)
        return found if keep_dims else [tf.squeeze(it, axes) for it in found]

    if package.__name__ == "keras":
        wrap(package.layers.BatchNormalization, "_moments", in_keras)
    else:
        wrap(package.layers.BatchNormalization.__base__, "_calculate_mean_and_var", in_tf_keras)


def wrap_loss_reduction(wrapper: Function) -> None:
    """For Keras 3.

    The wrapper gets the values, and `sample_weight`, `mask`, `reduction` and `dtype` by name.
    """
    wrap(sys.modules["keras.src.losses.loss"], "reduce_weighted_values", wrapper)


def wrap_symbolic_build(model_class: type, wrapper: Function) -> None:
    wrap(model_class, "_maybe_symbolic_build", wrapper)


def wrap_step_functions(model_class: type, wrapper: Function) -> None:
    """Wraps the method in which Keras 3 makes a function of an iterator from `train_step` or `test_step`."""
    wrap(model_class, "_make_function", wrapper)


def wrap_input_conversion(wrapper: Function) -> None:
    """Wraps the method in which a functional model of Keras 3 casts tensors to its input types."""
    wrap(sys.modules["keras.src.models.functional"].Functional, "_convert_inputs_to_tensors", wrapper)


def wrap_model_files(around_save: Function, around_load: Function) -> None:
    """For Keras 3. `around_save` gets the model and the path, for every format."""
    saving = sys.modules["keras.src.saving.saving_lib"]
    wrap(saving, "save_model", around_save)
    wrap(saving, "save_weights_only", around_save)
    wrap(sys.modules["keras.src.legacy.saving.legacy_h5_format"], "save_model_to_hdf5", around_save)
    wrap(saving, "load_model", around_load)


def layers_with_input(sequential: Any) -> list[Any]:
    """The model's own list, not a copy, which starts with its InputLayer if it has one."""
    layers: list[Any] = sequential._layers
    return layers


def training_argument() -> bool | None:
    """The `training` argument of the Keras 3 layer that is being called, if any."""
    state = sys.modules["keras.src.backend.common.global_state"]
    call = state.get_global_attribute("current_call_ctx")
    return None if call is None else call.get_value("training")
