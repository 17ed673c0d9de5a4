"""Every use of MindSpore's private API and every patch of it, each with the proof that it works in this release."""

import contextlib
import functools
import importlib
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias
from unittest import mock

import mindspore as ms
import numpy as np

from hyper_parallel.base import Array, ArraysFunction, install_command
from hyper_parallel.base.framework import SavingBackward, SavingForward
from hyper_parallel.base.tree import Tree
from hyper_parallel.frameworks.mindspore import patching
from hyper_parallel.frameworks.mindspore.patching import Patch, Seam, looked_up

SUPPORTED = "2.10"


def check_versions(mindspore: str, numpy: str) -> None:
    if int(numpy.partition(".")[0]) >= 2:
        raise ImportError(
            f"MindSpore {mindspore} does not work with NumPy {numpy}. Run {install_command('mindspore')}, "
            "which installs numpy<2."
        )
    if mindspore.split(".")[:2] != SUPPORTED.split("."):
        raise ImportError(
            f"hyper_parallel relies on hooks of MindSpore {SUPPORTED}, but {mindspore} is installed. "
            f"Run {install_command('mindspore')}."
        )


check_versions(ms.__version__, np.__version__)

with patching.reporting("the private modules"):
    from mindspore import _c_expression, amp, mint, nn, ops
    from mindspore._c_expression import DeviceManagerConf, MSContext
    from mindspore.common._grad_function import _Function
    from mindspore.dataset.core.config import _config as _dataset_config
    from mindspore.experimental import optim
    from mindspore.graph import api as _api
    from mindspore.graph._utils import pijit_context
    from mindspore.ops.auto_generate import pyboost_inner_prim as _inner
    from mindspore.ops.composite import base as _composite
    from mindspore.ops.function import clip_func as _clipping
    from mindspore.ops.operations._inner_ops import CellBackwardHook, HookType
    from mindspore.train import Model, ModelCheckpoint
    from mindspore.train import amp as _train_amp
    from mindspore.train import serialization as _serialization

    # Programs import `save_checkpoint` by name, so its seam is the variable in which its decorator keeps it.
    _save_variable = ms.save_checkpoint.__closure__[ms.save_checkpoint.__code__.co_freevars.index("func")]

    # In their packages, functions of the same names hide these modules.
    _initializer = importlib.import_module("mindspore.common.initializer")
    _recompute = importlib.import_module("mindspore.common.recompute")
    _jit_trace = importlib.import_module("mindspore.graph.jit_trace")

# What wrappers get as `self`
Executor: TypeAlias = _api._PyNativeExecutor
JitExecutor: TypeAlias = _api._JitExecutor
CellCompiler: TypeAlias = _api._CellGraphExecutor
BytecodeCapture: TypeAlias = pijit_context.PIJitCaptureContext
GradOp: TypeAlias = "_composite._Grad | ops.GradOperation"

_NativeNode = Any
"""A node of the autograd graph, whose class MindSpore does not export."""

_ScalingStep = nn.TrainOneStepWithLossScaleCell
_NativeTensor = ms.Tensor.__base__
_executor = _api._pynative_executor
_sample = ms.Tensor([0.0])  # for probes. It stays on the host.

make_subclass: Callable[[type, Array], Array] = ms.Tensor._make_subclass
is_recording: Callable[[], bool] = _executor._executor.requires_grad
is_in_forward: Callable[[], bool] = _executor.grad_flag  # under `no_grad` too
is_nested: Callable[[], bool] = _executor.high_order  # in a gradient function within another
without_modes = _c_expression._DisableMsDispatchMode
no_grad = _api._no_grad
softmax = _inner.softmax_impl  # `ops.softmax` without its checks in Python
as_strided = ms.ops.auto_generate.as_strided
with_ids = _composite._combine_with_ids
set_dataset_seed = _dataset_config.set_seed  # the public one also seeds Python and NumPy
checkpoint_path: Callable[[object, str, str], str] = _serialization._check_save_obj_and_ckpt_file_name
dtype_of_python_type: Callable[[type], ms.Type] = ms.dtype._pytype_to_dtype
set_user_data, user_data = ms.Tensor._set_user_data, ms.Tensor._get_user_data  # kept on the native tensor
train_unsunk, evaluate_unsunk = Model._train_process, Model._eval_process


def is_tracked(x: Array) -> bool:
    """Whether autograd is recording what is done to `x`."""
    return bool(x._requires_grad and is_recording())


def is_leaf(x: Array) -> bool:
    return bool(x._is_leaf)


def version(x: Array) -> int:
    return int(x._version)


def is_in_pynative_mode() -> bool:
    """What `ms.get_context` tells, in a fraction of its time."""
    return bool(MSContext.get_instance().get_param(_c_expression.ms_ctx_param.mode) == ms.PYNATIVE_MODE)


def current_device() -> str:
    return str(DeviceManagerConf.get_instance().get_device_target())


@contextlib.contextmanager
def on_device(name: str) -> Iterator[None]:
    """`ms.DeviceCtx`, but quick enough to enter for each op."""
    before, number = current_device(), DeviceManagerConf.get_instance().get_device_id()

    def switch(target: str) -> None:
        MSContext.get_instance().set_device_target_inner(target)
        DeviceManagerConf.get_instance().set_device(target, number, False)

    switch(name)
    try:
        yield
    finally:
        switch(before)


@functools.cache
def op_named(name: str) -> Callable[..., Any] | None:
    """Starts afresh an op that a dispatch mode has caught, whose own callable has settled on a device already."""
    found = (each for each in dir(_c_expression) if each.replace("_", "") == f"pyboost{name.lower()}")
    native, primitive = getattr(_c_expression, next(found, ""), None), ops.Primitive(name)
    return native and (lambda *args: native(primitive, [tuple(x) if type(x) is list else x for x in args]))


class _Node(_Function):
    apply = vars(_Function.__base__)["apply"]  # the native one, past `around_custom_functions`

    @staticmethod
    def forward(
        ctx: "_Node", forward: ArraysFunction, backward: ArraysFunction, saves: bool, *inputs: Array
    ) -> tuple[Array, ...]:
        ctx.run_backward, ctx.saves = backward, saves
        ctx.set_materialize_grads(False)
        if saves:
            ctx.save_for_backward(ms.Tensor(0.0))
        return tuple(forward(list(inputs)))

    @staticmethod
    def backward(ctx: "_Node", *grads: Array) -> tuple[Array, ...]:
        if ctx.saves:
            _ = ctx.saved_tensors
        return None, None, None, *ctx.run_backward(list(grads))


def autograd_node(
    forward: ArraysFunction, backward: ArraysFunction, inputs: list[Array], saves: bool = False
) -> list[Array]:
    """A custom function, whose outputs must not be views.

    One that `saves` reads a saved tensor before its backward, which sets off recomputation.
    """
    outputs = _Node.apply(forward, backward, saves, *inputs)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def label_node(x: Array, label: object) -> None:
    """Give the custom function that made `x` the `label` of its `GraphNode`."""
    if isinstance(x._grad_node, _Function):
        x._grad_node.label = label


class UnreadableGraph(RuntimeError):
    """MindSpore cannot show a custom node once it has been differentiated."""


class _SavingNode(_Node):
    @staticmethod
    def forward(  # type: ignore[override]
        ctx: "_SavingNode", forward: SavingForward, backward: SavingBackward, *inputs: Array
    ) -> tuple[Array, ...]:
        ctx.run_backward = backward
        outputs, saved = forward(list(inputs))
        ctx.save_for_backward(*saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: "_SavingNode", *grads: Array) -> tuple[Array, ...]:
        return None, None, *ctx.run_backward(list(grads), list(ctx.saved_tensors))


def saving_node(forward: SavingForward, backward: SavingBackward, inputs: list[Array]) -> list[Array]:
    outputs = _SavingNode.apply(forward, backward, *inputs)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


class _KernelNode(_Function):
    apply = vars(_Node)["apply"]

    @staticmethod
    def forward(ctx: "_KernelNode", parts: Callable[[], tuple[Any, ...]], *inputs: Array) -> tuple[Array, ...]:
        outputs, saved, ctx.run_backward = parts()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        ctx.mark_dirty(*(x for x in outputs if any(x is each for each in inputs)))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: "_KernelNode", *grads: Array) -> tuple[Array, ...]:
        return None, *ctx.run_backward([*grads, *ctx.saved_tensors])


def kernel_node(inputs: list[Array], outputs: list[Array], saved: list[Array], backward: ArraysFunction) -> list[Array]:
    """Stands for a kernel that made or wrote `outputs`. `backward` gets their gradients, and then what was `saved`."""
    results = _KernelNode.apply([(outputs, saved, backward)].pop, *inputs)
    return list(results) if isinstance(results, tuple) else [results]


class GraphNode(int):
    """A node of the autograd graph. MindSpore makes a new object each time that it shows one, so this is its id."""

    _native: _NativeNode

    @classmethod
    def of(cls, native: _NativeNode) -> "GraphNode":
        node = cls(native._unique_id())
        node._native = native
        return node

    @property
    def backward(self) -> ArraysFunction | None:
        """As given to `autograd_node`."""
        return self._native.run_backward if isinstance(self._native, _Node) else None

    @property
    def label(self) -> Any:
        return getattr(self._native, "label", None) if isinstance(self._native, _Node) else None

    @property
    def name(self) -> str:
        return str(self._native.name())

    @property
    def leaf_name(self) -> str | None:
        return self.name if self._native.is_leaf() else None

    @property
    def is_users(self) -> bool:
        return isinstance(self._native, _Function) and not isinstance(self._native, (_Node, _KernelNode))

    def age(self) -> int:
        """The engine runs the node with the greatest first."""
        return int(self._native._sequence_nr())

    @property
    def next_functions(self) -> list[tuple["GraphNode | None", int]]:
        try:
            return [(node and GraphNode.of(node), output) for node, output in self._native.next_functions]
        except RuntimeError as error:
            raise UnreadableGraph from error


def edges_of(tensors: Iterable[Array]) -> list[tuple[GraphNode, int]]:
    """Where the gradients of those plain tensors flow in that autograd is recording."""
    try:
        return [(GraphNode.of(node), x._output_index) for x in tensors if is_tracked(x) and (node := x._grad_node)]
    except RuntimeError as error:
        raise UnreadableGraph from error


class _PlainHook:
    """The hook for a method of a plain tensor that has a DTensor among its arguments.

    A method looks for the hook on its own tensor. But any subclass that shows a hook has all its calls sent there,
    so a Parameter shows this one only during such a call.
    """

    def __init__(self, hook: Callable[..., Any]) -> None:
        self.patch, self._shown_on = Patch(hook), None

    def __get__(self, tensor: Array, kind: type) -> Callable[..., Any]:
        if tensor is None or (kind is not ms.Tensor and tensor is not self._shown_on):
            raise AttributeError("__fallback__")
        return functools.partial(self._run, tensor)

    def _run(self, *call: Any) -> object:
        self._shown_on = None
        return self.patch.target(*call)

    def showing(self, method: Callable[..., Any], needs_hook: Callable[[Iterable[object]], bool]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapped(tensor: Array, *args: Any, **kwargs: Any) -> object:
            if not needs_hook((args, *kwargs.values())):
                return method(tensor, *args, **kwargs)
            self._shown_on = tensor
            try:
                return method(tensor, *args, **kwargs)
            finally:
                self._shown_on = None

        return wrapped


def catch_plain_operands(tensor_class: type[ms.Tensor], needs_hook: Callable[[Iterable[object]], bool]) -> None:
    """Send to the hook of `tensor_class` the methods of plain tensors and Parameters whose arguments need it."""
    ms.Tensor.__fallback__ = plain_hook = _PlainHook(tensor_class.__fallback__)
    for name, method in vars(_NativeTensor).items():
        is_op = type(method) is type(vars(_NativeTensor)["add"])
        if is_op and name not in vars(ms.Tensor) and name not in vars(ms.Parameter) and _takes_operands(name):
            setattr(ms.Parameter, name, plain_hook.showing(getattr(_NativeTensor, name), needs_hook))
    operand = make_subclass(tensor_class, _sample)
    plain_hook.patch.prove("tensor methods", lambda: _sample.mul(operand))
    plain_hook.patch.prove("parameter methods", lambda: ms.Parameter(_sample, "sample").mul(operand))


def _takes_operands(name: str) -> bool:
    """Whether a native method is an op. Those come last in the class, after the methods that manage storage."""
    names = list(vars(_NativeTensor))
    return names.index(name) > names.index("set_")


LOSSES = (
    *("cross_entropy", "nll_loss", "mse_loss", "l1_loss", "huber_loss"),
    *("hinge_embedding_loss", "margin_ranking_loss", "gaussian_nll_loss"),
)
"""The functions of `ops` that are seams under their own names. Users' code is what looks them up."""

# A probe makes a real call where nothing happens on the way to the seam. Where something would (a compiler starts, a
# recording ends, a Cell compiles in graph mode), it shows instead what the code of MindSpore's caller finds.
SEAMS = {
    "legacy op": Seam(Executor, "run_op_async", lambda: ops.AddN()((_sample, _sample))),
    "getitem": Seam(ms.Tensor, "__getitem__", lambda: _sample[0]),
    "setitem": Seam(ms.Tensor, "__setitem__", lambda: operator.setitem(_sample, 0, 0.0)),
    "einsum": Seam(ops.functional_overload, "einsum", lambda: mint.einsum("i", _sample)),
    # MindSpore logs a warning about a tensor that is left half made.
    "constructor": Seam(sys.modules[ms.Tensor.__module__], "_init", lambda: ms.Tensor(0.0), interrupt=False),
    "assign value": Seam(ms.Tensor, "assign_value_cpp", lambda: _sample.assign_value(_sample)),
    "initialization": Seam(
        ms.Tensor, "init_data", lambda: looked_up(ms.Parameter._get_parameter_new_args, "init_data", ms.Tensor)
    ),
    "jit call": Seam(JitExecutor, "__call__", lambda: looked_up(_api._jit_ast, "_JitExecutor").__call__),
    "jit compile": Seam(JitExecutor, "compile", lambda: looked_up(JitExecutor.__call__, "compile", JitExecutor)),
    "cell compile": Seam(CellCompiler, "compile", lambda: looked_up(nn.Cell.compile, "_cell_graph_executor.compile")),
    "bytecode begin": Seam(pijit_context, "PreJit", lambda: looked_up(BytecodeCapture._wrapper, "PreJit")),
    "bytecode end": Seam(BytecodeCapture, "__exit__", lambda: looked_up(ms.jit, "PIJitCaptureContext").__exit__),
    "trace begin": Seam(_jit_trace, "_jit_trace_begin", lambda: looked_up(_jit_trace._jit_trace, "_jit_trace_begin")),
    "trace end": Seam(_jit_trace, "_jit_trace_end", lambda: looked_up(_jit_trace._jit_trace, "_jit_trace_end")),
    "grad": Seam(_composite._Grad, "__call__", lambda: ms.grad(ops.abs)),
    "grad operation": Seam(ops.GradOperation, "__call__", lambda: ops.GradOperation()(ops.abs)),
    "end of forward": Seam(
        Executor, "end_graph", lambda: looked_up(_composite._pynative_func_grad_forward, "_pynative_executor.end_graph")
    ),
    "backward": Seam(
        Executor, "grad", lambda: looked_up(_composite._pynative_func_grad_backward, "_pynative_executor.grad")
    ),
    "global norm": Seam(
        _clipping._ClipByGlobalNorm,
        "construct",
        lambda: looked_up(ops.clip_by_global_norm, "_ClipByGlobalNorm").construct,
    ),
    "total norm": Seam(_clipping, "_cal_total_norm", lambda: ops.clip_by_norm(_sample, 1.0)),
    "cell bprop": Seam(
        nn.Cell, "_call_custom_bprop", lambda: looked_up(nn.Cell._run_grad_construct, "_call_custom_bprop", nn.Cell)
    ),
    "cell bprop result": Seam(
        Executor,
        "call_custom_bprop",
        lambda: looked_up(nn.Cell._call_custom_bprop, "_pynative_executor.call_custom_bprop"),
    ),
    "cell backward hook": Seam(
        CellBackwardHook,
        "__call__",
        lambda: looked_up(nn.Cell.register_backward_hook, "inner.CellBackwardHook").__call__,
    ),
    "push saving hooks": Seam(
        Executor,
        "push_saved_tensor_hook",
        lambda: looked_up(ms.saved_tensors_hooks.__enter__, "_pynative_executor.push_saved_tensor_hook"),
    ),
    "pop saving hooks": Seam(
        Executor,
        "pop_saved_tensor_hook",
        lambda: looked_up(ms.saved_tensors_hooks.__exit__, "_pynative_executor.pop_saved_tensor_hook"),
    ),
    "recompute": Seam(
        _recompute, "recompute_without_reentrant", lambda: looked_up(ms.recompute, "recompute_without_reentrant")
    ),
    "optimizer step": Seam(nn.Optimizer, "__call__", lambda: nn.AdamWeightDecay.__call__),
    "experimental optimizer step": Seam(optim.Optimizer, "__call__", lambda: optim.AdamW.__call__),
    "adafactor": Seam(nn.AdaFactor, "__init__", lambda: nn.AdaFactor.__init__),
    "adafactor state": Seam(nn.AdaFactor, "init_ada_factor_state", lambda: nn.AdaFactor.init_ada_factor_state),
    "sync batch norm": Seam(nn.SyncBatchNorm, "construct", lambda: nn.SyncBatchNorm.construct),
    "mint sync batch norm": Seam(mint.nn.SyncBatchNorm, "construct", lambda: mint.nn.SyncBatchNorm.construct),
    "parameter assignment": Seam(
        nn.Cell,
        "insert_param_to_cell",
        lambda: looked_up(nn.Cell._set_attr_for_param_or_param_tuple, "insert_param_to_cell", nn.Cell),
    ),
    "buffer registration": Seam(
        nn.Cell, "register_buffer", lambda: looked_up(nn.Cell.__setattr__, "register_buffer", nn.Cell)
    ),
    "child assignment": Seam(
        nn.Cell, "insert_child_to_cell", lambda: looked_up(nn.Cell._set_attr_for_cell, "insert_child_to_cell", nn.Cell)
    ),
    "list item assignment": Seam(nn.CellList, "__setitem__", lambda: nn.CellList.__setitem__),
    "sequence item assignment": Seam(nn.SequentialCell, "__setitem__", lambda: nn.SequentialCell.__setitem__),
    "cell call": Seam(nn.Cell, "_complex_call", lambda: looked_up(nn.Cell.__call__, "_complex_call", nn.Cell)),
    "train step": Seam(nn.TrainOneStepCell, "__call__", lambda: _ScalingStep.__call__),
    "overflow status": Seam(
        _ScalingStep,
        "get_overflow_status",
        lambda: looked_up(_ScalingStep.construct, "get_overflow_status", _ScalingStep),
    ),
    "all finite": Seam(amp, "_all_finite", lambda: looked_up(amp.all_finite, "_all_finite")),
    "amp rewrite": Seam(
        _train_amp,
        "_auto_mixed_precision_rewrite",
        lambda: looked_up(amp.auto_mixed_precision, "_auto_mixed_precision_rewrite"),
    ),
    "save checkpoint": Seam(
        _save_variable, "cell_contents", lambda: inspect.getclosurevars(ms.save_checkpoint).nonlocals["func"]
    ),
    **{
        label: Seam(owner, name, functools.partial(looked_up, caller, name, owner))
        for label, owner, name, caller in (
            ("checkpoint callback", ModelCheckpoint, "_save_ckpt", ModelCheckpoint.step_end),
            ("checkpoint due", ModelCheckpoint, "_check_save_ckpt", ModelCheckpoint._save_ckpt),
            ("last checkpoint", ModelCheckpoint, "end", ModelCheckpoint.on_train_end),
            ("model training", Model, "_train", Model.train),
            ("sink training", Model, "_train_dataset_sink_process", Model._train),
            ("sink evaluation", Model, "_eval_dataset_sink_process", Model.eval),
        )
    },
    "python type": Seam(ms.dtype, "pytype_to_dtype", lambda: ms.dtype._get_py_obj_dtype(1.0)),
    "get_loss": Seam(nn.LossBase, "get_loss", lambda: looked_up(nn.MSELoss.construct, "get_loss", nn.MSELoss)),
    **{name: Seam(ops, name, functools.partial(getattr, ops, name)) for name in LOSSES},
}


def around(seam: str, wrapper: Callable[..., Any]) -> None:
    """Make calls through one of the `SEAMS` go to ``wrapper(original, *args, **kwargs)``, or raise ImportError."""
    patching.wrap(seam, SEAMS[seam], wrapper)


@contextlib.contextmanager
def within(seam: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`around`, for the length of a block."""
    owner, name, *_ = SEAMS[seam]
    with mock.patch.object(owner, name, getattr(owner, name)):
        around(seam, wrapper)
        yield


class EntryPoint(NamedTuple):
    """A native function that Python code calls with tensors."""

    owner: type | types.ModuleType
    name: str
    takes_primitive: bool = False  # as its first argument, which then gives the call its name


@functools.cache
def op_entry_points() -> list[EntryPoint]:
    """Where ops start, above autograd. A dispatch mode is below that, and is shown other objects than the caller's."""
    modules = [module for name, module in sys.modules.items() if name.startswith("mindspore.ops.")]
    is_native = lambda name, value: value is vars(_c_expression).get(name)  # noqa: E731
    members = [
        (module, *item) for module in (*modules, sys.modules[ms.Tensor.__module__]) for item in vars(module).items()
    ]
    points = [
        EntryPoint(module, name, name.startswith("pyboost_"))
        for module, name, value in members
        if (name.startswith("pyboost_") or name.endswith("_instance")) and is_native(name, value)
    ]
    points += [EntryPoint(kind, "__call__") for name, kind in vars(_inner).items() if name.startswith("_Pyboost")]
    is_op = lambda name: type(vars(_NativeTensor)[name]) is type(vars(_NativeTensor)["add"])  # noqa: E731
    methods = [name for name in vars(_NativeTensor) if is_op(name) and _takes_operands(name)]
    points += [EntryPoint(ms.Tensor, name) for name in methods if name not in vars(ms.Tensor)]
    points += [EntryPoint(ms.Parameter, name) for name in methods if name in vars(ms.Parameter)]
    return [*points, EntryPoint(Executor, "run_op_async"), *(EntryPoint(ms.Tensor, name) for name in _SUBSCRIPTS)]


_SUBSCRIPTS = ("__getitem__", "__setitem__")


def around_custom_functions(wrapper: Callable[..., Any]) -> None:
    """Likewise for the `apply` of every custom autograd function but the library's own.

    The function itself gets new code, so that an `apply` which was taken before this call is caught too.
    """
    patch, taken_earlier, owner = Patch(wrapper), _Function.apply, _Function

    def apply(cls: type, /, *args: Any, **kwargs: Any) -> object:
        # This code runs in MindSpore's closure, whose one variable is `_Function` as well.
        return owner.intercepted_apply(cls, *args, **kwargs)

    with patching.reporting("custom functions"):
        function = taken_earlier.__func__
        original = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
        owner.intercepted_apply = staticmethod(lambda *args, **kwargs: patch.target(original, *args, **kwargs))
        function.__code__ = apply.__code__
    patch.prove("custom functions", taken_earlier)


def on_compiler_visit(tensor_class: type[ms.Tensor], notify: Callable[[], None]) -> None:
    """Call `notify` when a compiler asks a `tensor_class` for `__parameter__`, as it asks every value that it meets."""

    def marker(tensor: ms.Tensor) -> object:
        notify()
        return super(tensor_class, tensor).__parameter__

    if not hasattr(ms.Parameter, "__parameter__"):  # those who ask are native code, which cannot be inspected
        raise patching.ineffective("the compilers' search for parameters")
    tensor_class.__parameter__ = property(marker)


def run_legacy(primitive: ms.ops.Primitive, name: str, args: tuple[object, ...]) -> Tree:
    """Run a legacy primitive on arguments that already include its settings."""
    return _executor.run_op_async(primitive, name, args)


def register_parameter_class(tensor_class: type[ms.Tensor], parameter_class: type[ms.Parameter]) -> None:
    """Have ``Parameter(x)`` be a `parameter_class` when `x` is a `tensor_class`."""
    # Parameter.__new__ asks the class of its argument to make an instance of the class registered for it.
    patch = Patch(parameter_class.__new__)
    with patching.reporting("parameter class"):
        tensor_class.__new__ = staticmethod(lambda cls, source: patch.target(cls, source))  # type: ignore[assignment]
        ms.Parameter._base_type[f"Parameter{tensor_class.__name__}"] = parameter_class
        is_registered = ms.Parameter._get_combined_class(tensor_class) is parameter_class
    if not is_registered:
        raise patching.ineffective("parameter class")
    patch.prove("parameter class", lambda: ms.Parameter(make_subclass(tensor_class, _sample)))


def abandon_recording() -> None:
    """Forget a forward pass that raised. MindSpore would go on recording, and add it to the next one."""
    _executor.clear_res()
    _executor.set_grad_flag(False)


@contextlib.contextmanager
def abandoning_on_error() -> Iterator[None]:
    """For a block that takes gradients. If it is nested in another, that one decides what an error means."""
    is_inner = is_recording()
    try:
        yield
    except BaseException:
        if not is_inner:
            abandon_recording()
        raise


@contextlib.contextmanager
def forward_pass() -> Iterator[None]:
    """A block that autograd records. A gradient function that is called later can go on from its results."""
    _executor.set_grad_flag(True)
    try:
        yield
    finally:
        _executor.set_grad_flag(False)


def is_grad_enabled() -> bool:
    """False under `no_grad`."""
    return bool(_executor.enable_grad())


@contextlib.contextmanager
def grad_enabled(enabled: bool) -> Iterator[None]:
    with no_grad():
        _executor.set_enable_grad(enabled)
        yield


def amp_strategy() -> tuple[Any, ...] | None:
    """The casts of the level "auto" that are in force, as `casting_by` takes them."""
    found = _api.get_curr_amp_strategy()
    if not found:
        return None
    lists = (found.get_white_list(), found.get_black_list())
    return found.get_amp_level(), found.get_amp_dtype(), *(tuple((op, tuple(at)) for op, at in ops) for ops in lists)


def casting_by(strategy: tuple[Any, ...]) -> contextlib.AbstractContextManager[object]:
    return _train_amp.AmpDecorator(*strategy)


def call_with(body: Callable[..., Any], cell: nn.Cell, /, *args: Any, **kwargs: Any) -> Tree:
    """Call a Cell that starts a recording or casts, with `body` in place of `run_cell`."""
    cell._call_pre_process(*args, **kwargs)
    output = body(*args, **kwargs)
    cell._call_post_process(output, *args, **kwargs)
    return output


def run_cell(cell: nn.Cell, /, *args: Any, **kwargs: Any) -> Tree:
    """Its `construct`, with its hooks."""
    return cell._run_construct(*args, **kwargs)


def blank_cell(kind: type[nn.Cell]) -> nn.Cell:
    """An instance whose native part alone is initialised."""
    cell = _c_expression.Cell_.__new__(kind)
    _c_expression.Cell_.__init__(cell, kind.__name__)
    return cell


def description_of(x: Array) -> tuple[Any, ...]:
    """Its shape, type and device, whether autograd follows it when it records, and any unusual strides."""
    strides = x.init is not None or _NativeTensor.is_contiguous(x) or tuple(x.stride())
    return x._shape, x._dtype, x.device, x._requires_grad, strides


CUSTOM_APPLY = _Function, "intercepted_apply"
"""The static method in which `around_custom_functions` has calls arrive."""

GENERATOR_METHODS = ("_step", "get_state", "set_state", "seed", "manual_seed", "initial_seed")
MEMORY_QUESTIONS = ("_data_ptr", "untyped_storage", "storage", "storage_offset")
PLAIN_READERS = ("_item", "_tolist")


def checkpoint_entries(saved: Tree, choose: Callable[[str], bool] | None) -> dict[str, ms.Tensor | str]:
    """What `ms.save_checkpoint` writes of a list or a dict, by name."""
    entries = _serialization._convert_save_obj_to_param_list(saved, False, None, choose)
    return {entry["name"]: entry["data"] for entry in entries}


def checkpoint_config(callback: ModelCheckpoint) -> ms.train.CheckpointConfig:
    return callback._config


def checkpoint_prefix(callback: ModelCheckpoint) -> str:
    """How the paths of its files begin."""
    return f"{callback._directory}/{callback._prefix}"


def let_prune(callback: ModelCheckpoint, may_prune: bool) -> None:
    """A callback that may not remove old files is shown none."""
    vars(callback._manager).pop("update_ckpoint_filelist", None)
    if not may_prune:
        callback._manager.ckpoint_filelist.clear()
        callback._manager.update_ckpoint_filelist = lambda directory, prefix: None


def abandon_trace() -> None:
    """Close and forget the graph of a function that is about to raise under ``jit(capture_mode="trace")``."""
    _jit_trace._trace_compile_cache.discard(_jit_trace._trace_jit_context.phase)
    _jit_trace._jit_trace_end(ms.Tensor(0))


def is_graph_transform(function: Callable[..., Any]) -> bool:
    """Whether this is one of MindSpore's jit functions that only the compiler can run, as that of `vmap` is."""
    return bool(function.__module__ == _composite.__name__)


def recomputed_block(cell: nn.Cell) -> Callable[..., Any] | None:
    """What `cell` recomputes, if it is MindSpore's wrapper for that."""
    return cell.net if isinstance(cell, _recompute._RecomputeCell) else None


def recompute(block: Callable[..., Any], *args: Any, **kwargs: Any) -> object:
    return _recompute.recompute(block, *args, use_reentrant=False, **kwargs)


def is_recompute_hook(pack: Callable[..., Any]) -> bool:
    """Whether this hook for saved tensors is that of MindSpore's recomputation."""
    return getattr(pack, "__module__", None) == _recompute.__name__


def recomputes_itself(cell: nn.Cell) -> bool:
    """Whether `Cell.recompute` was called on it."""
    return cell._recompute_cell is not None


def backward_hook_like(
    primitive: ops.Primitive, adapt: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> ops.Primitive:
    """A new hook primitive, which calls ``adapt(function)`` where a Cell's own `primitive` calls `function`."""
    is_pre_hook, functions = primitive is primitive.cell._cell_backward_pre_hook, []
    primitive.set_hook_fn = lambda function, _: functions.append(function)  # MindSpore has no getter for it
    try:
        (primitive.register_backward_pre_hook if is_pre_hook else primitive.register_backward_hook)()
    finally:
        del primitive.set_hook_fn
    adapted = CellBackwardHook(primitive.cell_id, primitive.cell, primitive.hook_dict())
    adapted.set_hook_fn(adapt(*functions), HookType.BackwardPreHook if is_pre_hook else HookType.BackwardHook)
    return adapted


def runs_eagerly(op: GradOp) -> bool:
    """Whether this is the inner op, which a gradient function makes on each call outside graph mode."""
    return bool(op.pynative_)


def children_of(cell: nn.Cell) -> dict[str, nn.Cell]:
    """Under every name. The public listings drop a child or a parameter that is there twice."""
    return dict(cell._cells)


def parameters_of(cell: nn.Cell) -> dict[str, ms.Parameter]:
    return dict(cell._params)


def set_slot(cell: nn.Cell, name: str, tensor: ms.Tensor, is_parameter: bool) -> None:
    (cell._params if is_parameter else cell._buffers)[name] = tensor


def reshape_shell(tensor: ms.Tensor, shell: ms.Tensor) -> None:
    """Give `tensor`, which is on the meta device, the shape and the type of `shell`."""
    _NativeTensor.assign_value_cpp(tensor, shell)


SLOT_TABLES = ("_params", "_buffers")

PARAMETER_INTERNALS = ("_param_info", "_inited_param", "init_mode", "is_default_input_init", "load")
"""The attributes that belong to one Parameter object."""

HOOKED_CALL = "_run_construct"
"""The method that runs a Cell which has hooks."""

INTERNAL_READERS = ("_item",)
"""The methods through which MindSpore's own code reads a tensor's value."""

_SAMPLERS = {
    "_init_random_normal": _initializer.Normal,
    "_init_random_uniform": _initializer.Uniform,
    "_init_truncated_normal": _initializer.TruncatedNormal,
    "_assignment": _initializer.Normal,
}
"""The functions that initialisers end in, each with one that does."""


def initializers_ending_in(
    normal: Callable[..., Any], uniform: Callable[..., Any], truncated: Callable[..., Any], assign: Callable[..., None]
) -> contextlib.AbstractContextManager[object]:
    """A block in which initialisers call these in place of MindSpore's samplers and of its write to the array."""
    stand_ins: dict[str, Any] = dict(zip(_SAMPLERS, (normal, uniform, truncated, assign)))
    return mock.patch.multiple(_initializer, **stand_ins)


def check_later_patches() -> None:
    """Prove the patches that are made later: on one Cell, or for the length of one initialiser."""
    with patching.reporting("cell calls"):
        for caller in (nn.Cell.__call__, nn.Cell._complex_call):
            looked_up(caller, HOOKED_CALL, nn.Cell)
    with patching.reporting("initializers"):
        for name, kind in _SAMPLERS.items():
            if looked_up(kind._initialize, name) is not getattr(_initializer, name):
                raise LookupError(f"{kind.__name__} finds {name} in another module.")


check_later_patches()
