"""Every private name of TensorFlow and Keras that the package uses.

Nothing here has a fallback, so a name that has gone raises where it is needed. A subclass that overrides a
private method says so with `overrides`, since a renamed one would only never be called.
"""

import contextlib
import functools
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.checkpoint import util as checkpoint_util
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.data.util import structure
from tensorflow.python.distribute import input_lib
from tensorflow.python.eager import context, execute
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

from tfwire._library import Error

T = TypeVar("T")
Function = Callable[..., Any]

TESTED = {"tensorflow": ("2.21", "2.22"), "keras": ("3.16",), "tf_keras": ("2.21", "2.22")}

EagerResourceDeleter = resource_variable_ops.EagerResourceDeleter
ResourceVariable = resource_variable_ops.ResourceVariable
variable_accessed = resource_variable_ops.variable_accessed
variable_shape = resource_variable_ops.variable_shape
wait_for_eager_ops = context.async_wait
is_recording_gradients = execute.must_record_gradient
record_gradient = execute.record_gradient

# The package builds its graphs by hand, so converting it would only take time.
autograph_config.CONVERSION_RULES = (
    autograph_config.DoNotConvert("tfwire"),
    *autograph_config.CONVERSION_RULES,
)


@functools.cache
def check_version(package: ModuleType) -> None:
    version, tested = package.__version__, TESTED[package.__name__]
    if ".".join(version.split(".")[:2]) not in tested:
        warnings.warn(
            f"tfwire uses private names of {package.__name__}, and has been tested with "
            f"{' and '.join(tested)}, not with {version}",
            stacklevel=2,
        )


check_version(tf)


def require(owner: Any, *names: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise Error(f"tfwire needs {missing[0]} of {owner!r}, which this version of it does not have")


def overrides(*names: str) -> Callable[[type[T]], type[T]]:
    def check(cls: type[T]) -> type[T]:
        require(cls.__bases__[-1], *names)
        return cls

    return check


def wrap(owner: Any, name: str, wrapper: Function) -> None:
    """Has `wrapper` called instead, with the original as its first argument."""
    require(owner, name)
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(owner, name, wrapped)


# Eager execution


def is_eager_tensor(value: Any) -> bool:
    return type(value) is EagerTensor


def host_memory(tensor: Any) -> Any:
    """An eager tensor's value, which is not copied if it is in host memory."""
    return tensor._numpy()


def from_dlpack(capsule: object) -> Any:
    eager = context.context()
    eager.ensure_initialized()
    return pywrap_tfe.TFE_FromDlpackCapsule(capsule, eager._handle)


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Has ops run at once, in graph mode too."""
    with tf.init_scope(), context.eager_mode():
        yield


@contextlib.contextmanager
def adding_a_device() -> Iterator[None]:
    """Keeps other threads from making the eager context meanwhile, and then has it list the devices again."""
    eager = context.context()
    with eager._initialize_lock:
        yield
        # Python keeps lists of its own. Making them anew would undo what the user has hidden or set.
        if eager._physical_devices is not None:
            hidden = set(eager._physical_devices) - set(eager._visible_device_list)
            growth, imported = eager._memory_growth_map, eager._config
            eager._config = None  # Importing it again would try to change devices that are in use.
            eager.reinitialize_physical_devices()
            eager._config = imported
            eager._visible_device_list = [it for it in eager._visible_device_list if it not in hidden]
            eager._memory_growth_map |= growth
        if eager._initialized:
            eager._initialize_logical_devices()
            # Ops that asked for the device before it was there were placed on the CPU.
            eager.clear_kernel_cache()


# Graphs


def is_in_xla() -> bool:
    return not tf.executing_eagerly() and GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


@functools.cache
def keep_unavailable_errors() -> None:
    """TensorFlow takes a compiled function for an op that does not communicate, and renames its errors."""

    def call_function(original: Function, *arguments: Any, **options: Any) -> Any:
        try:
            return original(*arguments, **options)
        except tf.errors.InternalError as error:
            message, renamed, _ = error.message.partition("\nExecuting non-communication op")
            if renamed and "tfwire: " in message:
                raise tf.errors.UnavailableError(None, None, message) from None
            raise

    wrap(context.Context, "call_function", call_function)


def is_in_v1_control_flow() -> bool:
    return tf.compat.v1.get_default_graph()._get_control_flow_context() is not None and not is_in_xla()


def autographed(function: Function) -> Function:
    """A function of the user's, converted if it would have been without tfwire in between."""
    autograph = tf.__internal__.autograph
    converted: Function = autograph.tf_convert(function, autograph.control_status_ctx(), False)
    return converted


def extend_key_of_traces(extra: Callable[[], Any]) -> None:
    """Has every tf.function trace anew whenever `extra` gives another value."""

    def make_context(original: Function, *arguments: Any) -> Any:
        found = original(*arguments)
        return found._replace(context=(found.context, extra()))

    wrap(function_context, "make_function_context", make_context)


def keep_from_auto_clustering(op: Any) -> None:
    op._set_attr("_XlaCompile", tf.compat.v1.AttrValue(b=False))


def restore_program_order(ordering: Any, is_wanted: Callable[[Any], bool]) -> None:
    """Undoes `run_independently` of a function's automatic control dependencies."""
    for op in list(filter(is_wanted, ordering._independent_ops)):
        ordering._independent_ops.remove(op)
        op._clear_attr("_independent_side_effects")


# Datasets


def variant_of(dataset: Any) -> Any:
    return dataset._variant_tensor


def datasets_within(dataset: Any) -> Iterator[Any]:
    """It, and all that it is made from."""
    yield dataset
    for source in dataset._inputs():
        yield from datasets_within(source)


def flat_structure(dataset: Any) -> dict[str, Any]:
    return dict(dataset._flat_structure)


def local_options(dataset: Any) -> Any:
    return dataset._options_attr


@overrides("_next_internal")
class RemoteIterator(OwnedIterator):  # type: ignore[misc]
    """It waits for an element before it decodes it. Decoding the end would raise InternalError."""

    def _next_internal(self) -> Any:
        if not tf.executing_eagerly():
            return super()._next_internal()
        # Leaving the block waits.
        with context.execution_mode(context.SYNC):
            parts = tf.raw_ops.IteratorGetNext(
                iterator=self._iterator_resource,
                output_types=self._flat_output_types,
                output_shapes=self._flat_output_shapes,
            )
        return structure.from_compatible_tensor_list(self.element_spec, parts)


def shuffles_without_a_seed(dataset: Any) -> bool:
    """Whether it does, and has no files by which TensorFlow could shard it."""
    stages = [dataset]
    for stage in stages:
        stages += stage._inputs()
    if any(re.search("Interleave|FlatMap|Record|TextLine|Csv", type(it).__name__) for it in stages):
        return False
    shuffles = [it for it in stages if type(it).__name__ == "_ShuffleDataset"]
    return any(tf.get_static_value(it._seed) == tf.get_static_value(it._seed2) == 0 for it in shuffles)


# Variables


def unwrapped(variable: Any) -> Any:
    """The TensorFlow variable inside one of Keras 3."""
    return variable._value if hasattr(variable, "overwrite_with_gradient") else variable


def set_inner_variable(variable: Any, inner: Any) -> None:
    variable._value = inner


def shared_name(variable: Any) -> str:
    return str(variable._shared_name)


def set_static_shape(variable: Any, shape: Sequence[int | None]) -> None:
    require(variable, "_shape")
    variable._shape = tf.TensorShape(shape)


def resize(variable: Any, shape: tuple[int, ...], holders: Sequence[Any]) -> None:
    """Makes an eager variable zeros of another shape, also for those of `holders` that wrap it in Keras 3.

    A handle has a fixed shape, so it gets a new one. The old one is emptied, since old traces keep it.
    """
    require(variable, "_handle", "_shape")
    dtype = variable.dtype.base_dtype
    with tf.device(variable.device):
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.zeros([0], dtype))
        variable._handle = resource_variable_ops.ResourceVariable(tf.zeros(shape, dtype)).handle
    set_static_shape(variable, shape)
    for holder in holders:
        if holder is not variable and unwrapped(holder) is variable:
            holder._shape = shape


def wrap_checkpoint_write(wrapper: Function) -> None:
    """It gets the checkpoint and the prefix of its files first, from `save` as from `write`."""
    wrap(tf.train.Checkpoint, "_write", wrapper)


def wrap_search_for_slots(wrapper: Function) -> None:
    """Where a checkpoint asks every object for `get_slot_names`."""
    wrap(checkpoint_util, "serialize_slot_variables", wrapper)


def unique_id(variable: Any) -> Any:
    return variable._unique_id


def track(owner: Any, name: str, child: Any) -> None:
    """Has a checkpoint of `owner` hold `child`."""
    owner._track_trackable(child, name, overwrite=True)


# Strategies


def update_without_merge_call(strategy: Any) -> None:
    require(strategy.extended, "_use_merge_call")
    strategy.extended._use_merge_call = lambda: False


def fix_instance_keys_when_tracing(strategy: Any, is_wanted: Callable[[], bool]) -> None:
    for launcher in getattr(strategy.extended._cross_device_ops, "_launchers", ()):
        wrap(launcher, "_use_unique_instance_key", lambda original: original() and not is_wanted())


def strategy_of(model: Any) -> Any:
    """The one that a model of Keras 3 was made under, if any."""
    return getattr(model, "_distribute_strategy", None)


# Keras


def keras_packages() -> list[ModuleType]:
    """Keras 3 and tf-keras, as far as they have been imported."""
    packages = [sys.modules[name] for name in ("keras", "tf_keras") if name in sys.modules]
    for package in packages:
        check_version(package)
    return packages


def names_made(variable: Any) -> dict[str, int]:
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
    """The model and all within it."""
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
    """Of Keras 3: it gets the values, and `sample_weight`, `mask`, `reduction` and `dtype` by name."""
    wrap(sys.modules["keras.src.losses.loss"], "reduce_weighted_values", wrapper)


def wrap_symbolic_build(model_class: type, wrapper: Function) -> None:
    wrap(model_class, "_maybe_symbolic_build", wrapper)


def wrap_gradient_sum(optimizer_class: type, wrapper: Function) -> None:
    """Where Keras 3 sums gradients over a strategy's replicas."""
    wrap(optimizer_class, "_all_reduce_sum_gradients", wrapper)


def wrap_update(optimizer_class: type, around_update: Function, around_clipping: Function) -> None:
    """Of Keras 3. The first gets gradients and variables, and within it the second only the gradients."""
    wrap(optimizer_class, "_backend_apply_gradients", around_update)
    wrap(optimizer_class, "_clip_gradients", around_clipping)


def wrap_unscaling(loss_scaling_class: type, wrapper: Function) -> None:
    wrap(loss_scaling_class, "_unscale_grads", wrapper)


def wrap_step_functions(model_class: type, wrapper: Function) -> None:
    """Where Keras 3 makes a function of an iterator from `train_step` or `test_step`."""
    wrap(model_class, "_make_function", wrapper)


def wrap_input_conversion(wrapper: Function) -> None:
    """Where a functional model of Keras 3 casts a flat list of tensors to the types of its `inputs`."""
    wrap(sys.modules["keras.src.models.functional"].Functional, "_convert_inputs_to_tensors", wrapper)


def wrap_model_files(around_save: Function, around_load: Function) -> None:
    """Of Keras 3. The first gets the model and the path, for every format."""
    saving = sys.modules["keras.src.saving.saving_lib"]
    wrap(saving, "save_model", around_save)
    wrap(saving, "save_weights_only", around_save)
    wrap(sys.modules["keras.src.legacy.saving.legacy_h5_format"], "save_model_to_hdf5", around_save)
    wrap(saving, "load_model", around_load)


def layers_with_input(sequential: Any) -> list[Any]:
    """The very list, which starts with its InputLayer if it has one."""
    layers: list[Any] = sequential._layers
    return layers


def training_argument() -> bool | None:
    """That of the layers of Keras 3 that are being called."""
    state = sys.modules["keras.src.backend.common.global_state"]
    call = state.get_global_attribute("current_call_ctx")
    return None if call is None else call.get_value("training")


def epoch_iterator_class() -> Any:
    return sys.modules["keras.src.backend.tensorflow.trainer"].TFEpochIterator


def _data_handler_class() -> Any:
    """What tf-keras has in place of an epoch iterator."""
    return sys.modules["tf_keras.src.engine.data_adapter"].DataHandler


def wrap_epochs(
    package: ModuleType, on_create: Callable[[Any], None], first_step: Callable[[Any], int]
) -> None:
    """Tells `on_create` of each object that divides data into epochs, and has it skip to `first_step`.

    No data is read for the steps that are skipped.
    """
    is_keras3 = package.__name__ == "keras"
    kind = epoch_iterator_class() if is_keras3 else _data_handler_class()

    def create(original: Function, epochs: Any, /, *arguments: Any, **options: Any) -> None:
        original(epochs, *arguments, **options)
        on_create(epochs)

    def steps(original: Function, epochs: Any) -> Iterator[Any]:
        first = first_step(epochs)
        for step in original(epochs):
            if (step[1] if is_keras3 else step + epochs.step_increment) >= first:
                yield step

    wrap(kind, "__init__", create)
    wrap(kind, "_enumerate_iterator" if is_keras3 else "steps", steps)


def waive_known_length(is_waived: Callable[[], bool]) -> None:
    """With `steps_per_execution`, tf-keras refuses a dataset of unknown length before it can be told one."""
    handler = _data_handler_class()
    wrap(handler, "_validate_data_handler", lambda original, epochs: is_waived() or original(epochs))


def set_epoch_length(epochs: Any, steps: int) -> None:
    """For a dataset of unknown length. Keras would take that of the first epoch for all."""
    name = "_num_batches" if hasattr(epochs, "data_adapter") else "_inferred_steps"
    require(epochs, name)
    setattr(epochs, name, steps)


def executions_of(epoch: Any) -> Iterator[Any]:
    """The first and last step of each, and the iterator of the batches."""
    executions: Iterator[Any] = epoch._epoch_iterator
    return executions


def empty_batch(epoch: Any, example: Any) -> Any:
    """One of no rows that is like `example` or, if that is None, like those of the epoch's dataset."""

    def like(value: Any) -> Any:
        spec = value if example is None else structure.type_spec_from_value(value)
        if not isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec):
            return None if example is None else value
        if isinstance(spec, tf.TensorSpec) and spec.shape.rank:
            return tf.zeros([0, *(1 if it is None else it for it in spec.shape[1:])], spec.dtype)
        if isinstance(spec, tf.SparseTensorSpec):
            shape = [0, *(1 if it is None else it for it in spec.shape[1:])]
            return tf.SparseTensor(tf.zeros([0, len(shape)], tf.int64), tf.zeros([0], spec.dtype), shape)
        return input_lib._dummy_tensor_fn(spec)

    return tf.nest.map_structure(
        like, epoch._distributed_dataset.element_spec if example is None else example
    )


def move_backups(backup: Any, folder: str) -> None:
    """Has a BackupAndRestore of Keras 3 use another folder."""
    moved = sys.modules["keras"].callbacks.BackupAndRestore(folder)
    names = ("_weights_path", "_prev_weights_path", "_training_metadata_path", "_prev_training_metadata_path")
    for name in ("backup_dir", *names):
        setattr(backup, name, getattr(moved, name))


def resume_point(model: Any) -> tuple[int, ...]:
    """Where BackupAndRestore has told `fit` to start. Later points are greater, and none is empty."""
    if hasattr(model, "stateless_call"):
        return () if model._initial_epoch is None else (model._initial_epoch,)
    state = getattr(model, "_training_state", None)
    if state is None or state._ckpt_saved_epoch < 0:
        return ()
    return int(state._ckpt_saved_epoch), int(state._ckpt_saved_batch)


def set_resume_point(model: Any, point: tuple[int, ...]) -> None:
    """In tf-keras it does nothing unless this rank has a BackupAndRestore too."""
    if hasattr(model, "stateless_call"):
        (model._initial_epoch,) = point
    elif (state := getattr(model, "_training_state", None)) is not None:
        state._ckpt_saved_epoch.assign(point[0])
        state._ckpt_saved_batch.assign(point[1])


# Optimizers of Keras 3, of tf-keras, of its `legacy` module, and of TensorFlow 1


def is_keras3_optimizer(optimizer: Any) -> bool:
    return hasattr(optimizer, "stateless_apply")


def is_legacy_optimizer(optimizer: Any) -> bool:
    return hasattr(optimizer, "_hyper")


def is_v1_optimizer(optimizer: Any) -> bool:
    return isinstance(optimizer, tf.compat.v1.train.Optimizer)


def is_keras_optimizer(optimizer: Any) -> bool:
    return hasattr(optimizer, "_learning_rate") or is_legacy_optimizer(optimizer)


def built_for(optimizer: Any) -> list[Any]:
    """The variables that one of Keras 3 knows. The others keep no list."""
    return list(optimizer._trainable_variables) if is_keras3_optimizer(optimizer) else []


def trained(variable: Any) -> Any:
    """The TensorFlow variable, or the table that it stands for in an `OptimizerWrapper`."""
    return unwrapped(getattr(variable, "_tfwire_table", variable))


def has_state_for(optimizer: Any, variable: Any) -> bool:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if is_keras3_optimizer(optimizer):
        return any(unwrapped(variable) is trained(known) for known in optimizer._trainable_variables)
    if is_legacy_optimizer(optimizer):
        return bool(slots_of(optimizer, variable))
    return optimizer._var_key(variable) in getattr(optimizer, "_index_dict", ())


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    """Has an optimizer make its state now, and not at its first step."""
    with tf.init_scope():
        if is_v1_optimizer(optimizer):
            optimizer._create_slots(variables)
        elif is_legacy_optimizer(optimizer):
            optimizer._create_all_weights(variables)
        elif not (optimizer.built if is_keras3_optimizer(optimizer) else getattr(optimizer, "_built", False)):
            optimizer.build(variables)


def extend(optimizer: Any, other: Any) -> None:
    """Gives an optimizer of Keras 3 the variables, and their state, that another like it was built for."""
    count, known = len(other._trainable_variables), len(optimizer._trainable_variables)
    for name, value in vars(other).items():
        if name == "_trainable_variables_indices":
            optimizer._trainable_variables_indices.update({key: known + at for key, at in value.items()})
        elif name.startswith("_self_") or name in ("_variables", "_tracked"):
            continue
        elif isinstance(value, dict):
            getattr(optimizer, name).update(value)
        elif isinstance(value, list) and len(value) == count:
            getattr(optimizer, name).extend(value)
    tracked, names = {id(it) for it in optimizer.variables}, {it.name for it in optimizer.variables}
    for variable in other.variables:
        # A scalar of a known name is the count of steps, or the like, and stays as it is.
        if id(variable) not in tracked and (variable.shape.rank or variable.name not in names):
            optimizer._track_variable(variable)


def decays(optimizer: Any, variable: Any) -> bool:
    """Whether a built optimizer of Keras 3 applies weight decay to it."""
    return bool(optimizer.weight_decay and optimizer._use_weight_decay(variable))


def copy_exclusions(optimizer: Any, source: Any) -> None:
    """Those from weight decay, which no config has."""
    vars(optimizer).update(
        {name: it for name, it in vars(source).items() if name.startswith("_exclude_from_")}
    )


def step_counter(optimizer: Any) -> Any:
    """The variable behind `iterations`."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return optimizer._iterations if is_keras3_optimizer(optimizer) else optimizer.iterations


def loss_scale_variables(optimizer: Any) -> list[Any]:
    """Those that tf-keras leaves out of `variables`."""
    if is_keras3_optimizer(optimizer) or not getattr(optimizer, "dynamic", False):
        return []
    return [optimizer._loss_scale._current_loss_scale, optimizer.dynamic_counter]


def velocities(optimizer: Any) -> list[Any]:
    """The state in which SGD and RMSprop keep their momentum, times the rates of earlier steps."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if is_legacy_optimizer(optimizer):
        return [slots["momentum"] for slots in optimizer._slots.values() if "momentum" in slots]
    if not getattr(optimizer, "momentum", 0):
        return []
    kept = getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", ())
    return [it for it in kept if it is not None]


def counters(optimizer: Any) -> dict[str, Any]:
    """The single numbers that its steps change, such as their count."""
    if is_v1_optimizer(optimizer):
        return {name: variable for (name, _), variable in optimizer._non_slot_dict.items()}
    found = {"iterations": optimizer._iterations}
    for name in ("_u_product", "_m_cache"):  # Nadam's
        if getattr(optimizer, name, None) is not None:
            found["momentum_product"] = getattr(optimizer, name)
    return found


def slots_of(optimizer: Any, variable: Any) -> dict[str, Any]:
    """What an optimizer keeps for each element of a variable."""
    variable = unwrapped(variable)
    if is_v1_optimizer(optimizer):
        get_slot = tf.compat.v1.train.Optimizer.get_slot
        found = {name: get_slot(optimizer, variable, name) for name in optimizer._slots}
        return {name: slot for name, slot in found.items() if slot is not None}
    if is_legacy_optimizer(optimizer):
        key = variable._shared_name if variable._in_graph_mode else variable._unique_id
        return dict(optimizer._slots.get(key, {}))
    # The newer ones tell only by the names that they give.
    alike = [it for it in optimizer.variables if unwrapped(it).shape == variable.shape]
    if not is_keras3_optimizer(optimizer):
        parts = [(it._shared_name.rpartition(f"/{variable._shared_name}"), it) for it in alike]
        return {head.rpartition("/")[2]: it for (head, found, tail), it in parts if found and not tail}
    starts = {
        id(unwrapped(it)): getattr(it, "path", it.name.replace(":", "_")).replace("/", "_") + "_"
        for it in optimizer._trainable_variables
    }
    if (start := starts.get(id(variable))) is None:
        return {}
    longer = tuple(it for it in starts.values() if it != start and it.startswith(start))
    own = [it for it in alike if it.name.startswith(start) and not it.name.startswith(longer)]
    return {it.name.removeprefix(start): it.value for it in own}


def forget_state(optimizer: Any) -> None:
    """Of a shallow copy of an optimizer of TensorFlow 1."""
    require(optimizer, "_slots", "_non_slot_dict", "_deferred_slot_restorations")
    vars(optimizer).update(_slots={}, _non_slot_dict={}, _deferred_slot_restorations={})
    for name in [it for it in vars(optimizer) if it.startswith("_self_")]:
        delattr(optimizer, name)  # What the original tracks for checkpoints.


def share_rate(optimizer: Any, source: Any) -> None:
    """Has a Keras optimizer use the very learning rate of another of its kind."""
    if is_legacy_optimizer(source):
        source._create_hypers()
        optimizer._hyper["learning_rate"] = source._hyper["learning_rate"]
    elif not is_keras3_optimizer(source):
        optimizer._learning_rate = source._learning_rate
    elif unwrapped(source._learning_rate) is not source._learning_rate:
        optimizer._learning_rate._value = source._learning_rate.value
    else:
        optimizer.learning_rate = source._learning_rate
