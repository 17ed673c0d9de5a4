"""Every use of PyTorch's private API, and every patch of it. Each patch proves that it takes effect, or raises."""

import contextlib
import ctypes
import functools
import inspect
import operator
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import IO, Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.autograd import Function, forward_ad
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction
from torch.autograd.graph import Node
from torch.optim import _muon
from torch.optim.optimizer import _default_to_fused_or_foreach
from torch.optim.optimizer import _foreach_supported_types as _optimizer_types
from torch.utils import _foreach_utils, _python_dispatch, checkpoint

from hyper_parallel.base import Kernel
from hyper_parallel.base.imports import when_imported

OLDEST, NEWEST = (2, 11), (2, 14)
_RANGE = "PyTorch {}.{} to {}.{}".format(*OLDEST, *NEWEST)
_REMEDY = f"Run: pip install 'torch>={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}'"


def check_version(version: str) -> None:
    """A newer release may load, if it passes the proofs below."""
    release = tuple(map(int, version.split(".")[:2]))
    if release < OLDEST:
        raise ImportError(f"hyper_parallel needs {_RANGE}, but {version} is installed. {_REMEDY}")
    if release > NEWEST:
        message = f"hyper_parallel relies on private hooks of {_RANGE}, and is untested on {version}. {_REMEDY}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


check_version(torch.__version__)

# Tensors. These are aliases and not functions of our own, since ops call them.

TensorBase = torch._C.TensorBase
make_wrapper = Tensor._make_wrapper_subclass
is_view = Tensor._is_view
is_zero_tensor = Tensor._is_zerotensor
shares_memory = torch._C._is_alias_of
share_storage = torch._functionalize_unsafe_set  # gives its first argument the second's, and changes nothing else
version_of = operator.attrgetter("_version")
sparse_indices, sparse_values = Tensor._indices, Tensor._values  # of a tensor that may not be coalesced
make_sparse = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors.default  # where `sparse_coo_tensor` ends
base_of = operator.attrgetter("_base")
archive_offset = operator.attrgetter("_checkpoint_offset")  # where a storage that was loaded as meta lies in its file
hook_tables = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")

# What PyTorch's own code asks of any tensor, and so of a DTensor.
TENSOR_ATTRIBUTES, TENSOR_METHODS, GRAD_ALIAS = ("_version",), ("_is_view", "_is_zerotensor"), "_grad"


def has_own_memory(tensor: Tensor) -> bool:
    """Whether no other tensor shares its storage, which only it and the Python object that is asked refer to."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) == 2


def mark_as_parameter(tensor: Tensor) -> None:
    """As `nn.Parameter` marks an instance of a tensor subclass."""
    tensor._is_param = True


# Functions that reach `__torch_function__` or that adapters call.

native_functions, native_pad = torch._VF, torch._C._nn.pad
foreach_add_, foreach_norm = torch._foreach_add_, torch._foreach_norm
make_dual, unpack_dual = torch._make_dual, torch._unpack_dual
has_compatible_shallow_copy_type = torch._has_compatible_shallow_copy_type
native_total_norm = nn.utils.clip_grad._get_total_norm

# The dispatcher.

OpOverload: TypeAlias = torch._ops.OpOverload
OPERATOR_TYPES = torch._ops.OpOverload, torch._ops.OpOverloadPacket
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_mutating = operator.attrgetter("_schema.is_mutable")
is_mode_active = torch._C._is_torch_function_mode_enabled
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
no_torch_function = torch._C._disabled_torch_function_impl
without_torch_function = torch._C.DisableTorchFunctionSubclass
without_torch_dispatch = torch._C._DisableTorchDispatch
schema_arguments = operator.attrgetter("_schema.arguments")
_Key = torch._C.DispatchKey
AUTOCAST_WIDENS_RMS_NORM = torch.ops.aten.rms_norm.default.has_kernel_for_dispatch_key(_Key.AutocastCUDA)  # not in 2.11


schema_of = operator.attrgetter("_schema")
_BINDINGS = (native_functions, torch._C._nn, torch._C._linalg, torch._C._special, torch._C._fft, TensorBase)


def bindings(*names: str) -> list[Kernel]:
    """The functions and methods that PyTorch generates for these operators, with the parameters of their schemas."""
    return [found for name in names for home in _BINDINGS if callable(found := getattr(home, name, None))]


def is_tensor_operator(op: OpOverload) -> bool:
    """Whether `op` is one of ATen's, and none of TorchScript's for lists and numbers, which share their names."""
    return op.namespace == "aten" and torch._C._dispatch_has_kernel(op.name())


def overload_for(packet: torch._ops.OpOverloadPacket, /, *args: Any, **kwargs: Any) -> OpOverload:
    return getattr(packet, torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs))


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch imports its compiler, and wraps every call


def is_composite(op: OpOverload) -> bool:
    """Whether the CPU runs this operator as a sequence of others."""
    has_kernel = op.has_kernel_for_dispatch_key
    return has_kernel(_Key.CompositeImplicitAutograd) and not has_kernel(_Key.CPU)


def run_composite(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


@contextlib.contextmanager
def meta_kernels() -> Iterator[None]:
    """In 2.11 the last guard leaves its key behind, which would make every later tensor a meta tensor."""
    with torch._C._PreserveDispatchKeyGuard(), without_torch_dispatch(), torch._C._IncludeDispatchKeyGuard(_Key.Meta):
        yield


# Autograd.

current_backward_pass = torch._C._current_graph_task_id  # negative outside of one
after_backward_pass = torch.autograd.Variable._execution_engine.queue_callback
age_of = operator.methodcaller("_sequence_nr")  # of a node. The engine runs the one with the greatest first
is_transforming = torch._C._are_functorch_transforms_active
saving_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, False)
# In 2.11 a checkpoint saves its inputs with this function, which is never differentiated. Later ones do so directly.
CHECKPOINT_INPUT_SAVER = getattr(checkpoint, "_NoopSaveInputs", None)
_ENGINE_APPLY = vars(torch._C._FunctionBase)["apply"]


def needs_grad(x: Tensor) -> bool:
    # A forward-mode tangent must reach a node, which refuses it, or a collective would drop it.
    return (x.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0


@contextlib.contextmanager
def handing_to_autograd(value: object) -> Iterator[None]:
    """Put `value` in the thread's state that autograd copies to every thread which works on a backward pass."""
    before = handed_to_autograd()
    _stash(value)
    try:
        yield
    finally:
        if before is None and hasattr(torch._C, "_remove_obj_from_tls"):  # not in 2.11
            torch._C._remove_obj_from_tls(__name__)
        else:
            _stash(before)


def _stash(value: object) -> None:
    """In 2.11 PyTorch drops a reference to `value` that it never took, which would free it while it is in use."""
    _replaced = handed_to_autograd()  # is not freed meanwhile, as it may refer to `value`
    references = sys.getrefcount(value)
    torch._C._stash_obj_in_tls(__name__, value)
    if sys.getrefcount(value) <= references:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def handed_to_autograd() -> Any:
    return torch._C._get_obj_in_tls(__name__) if torch._C._is_key_in_tls(__name__) else None


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def function_of(node: Node | type) -> type[Function] | None:
    """The `autograd.Function` that made this node, if one did."""
    return getattr(node, "_forward_cls", None)


def saved_by(node: Node) -> list[Tensor | None]:
    """What a function's node has saved, without running the hooks that unpack it."""
    return [getattr(each, "data", None) for each in node._raw_saved_tensors]


def direct_apply(function: type[Function]) -> Kernel:
    """`apply` for a function of our own, which passes through none of the patches below."""
    function._backward_cls.__init__ = object.__init__
    return _ENGINE_APPLY.__get__(None, function)


def run_function(function: type[Function], /, *args: Any, **kwargs: Any) -> Any:
    """What `function.apply` would have done, had it not been intercepted."""
    return _ENGINE_APPLY.__get__(None, function)(*args, **kwargs)


# Recording.

function_modes = torch.overrides._get_current_function_mode_stack
without_top_mode = torch.overrides._pop_mode_temporarily
without_any_torch_function = torch._C.DisableTorchFunction
UNRECORDED_NAMES = ("_set_grad_enabled", "_record_function_enter_new", "_record_function_exit", "_parse_to")
MEMORY_QUESTIONS = ("_version", "_is_view", "_is_zerotensor", "_is_alias_of")
VARYING_NAMES = ("_grad", "_base", "_indices", "_values", "_nnz", "_pack_padded_sequence", "_pad_packed_sequence")
GLOBAL_MODULE_HOOKS = [getattr(nn.modules.module, f"_global_{name}_hooks") for name in ("forward", "forward_pre")]
_ATTENTION_KERNELS = [getattr(torch._C, f"_get_{name}_sdp_enabled") for name in ("flash", "mem_efficient", "math")]


def attention_kernels() -> tuple[bool, ...]:
    return tuple([is_enabled() for is_enabled in _ATTENTION_KERNELS])


@contextlib.contextmanager
def checkpoints_through(wrap: Callable[[Kernel], Kernel]) -> Iterator[None]:
    """A block in which `checkpoint`, however it was imported, is ``wrap(checkpoint)``.

    Should that not take effect, a recording finds the checkpoint's hooks and gives up.
    """
    body = inspect.unwrap(checkpoint.checkpoint)
    has_decorator = hasattr(checkpoint, "_checkpoint_impl")  # since 2.14, where a call and the decorator end in this
    scope, name = (vars(checkpoint), "_checkpoint_impl") if has_decorator else (vars(body), "__dynamo_disable")
    before = scope.get(name)
    scope[name] = wrap(before or body)
    try:
        yield
    finally:
        scope[name] = before


# Inductor.


without_autocast = torch._C._DisableAutocast
node_class = operator.attrgetter("_backward_cls")


def will_run(node: Node) -> bool:
    """Whether the backward pass under way needs what flows into `node`."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # for a leaf whose gradient `autograd.grad` returns
        return True


def unplanned_gradients(roots: Iterable[Tensor], seeds: Iterable[Tensor], inputs: Iterable[Tensor]) -> Any:
    """`autograd.grad` on this thread, past the library's patches. It keeps the graph, and allows unused inputs."""
    with torch.autograd.set_multithreading_enabled(False):
        run = torch.autograd.Variable._execution_engine.run_backward
        return run(tuple(roots), tuple(seeds), True, False, tuple(inputs), True, False)


def fake_mode(**options: Any) -> contextlib.AbstractContextManager[object]:
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True, **options)


def on_compiler_thread(function: Kernel, /, *args: Any) -> Any:
    """Call `function` on a new thread, which is in none of the user's modes, such as autocast, and in no backward pass.

    Without a GPU, the first fake mode gives the process a stand-in for one. In 2.11 that is freed with the thread that
    entered the mode, and the next fake mode crashes, so the caller's thread enters one first.
    """
    with fake_mode():
        pass
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        return bool(cpp_builder.get_cpp_compiler())
    except exc.InvalidCxxCompiler:
        return False


def compile_graph(graph: "torch.fx.GraphModule", accelerator: torch.device | None) -> Kernel:
    """A graph of `make_fx`, compiled for the sizes and strides that it was traced with."""
    from torch import _guards, _inductor
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    traced = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    with fake_mode(shape_env=ShapeEnv()) as mode:  # without which nothing is cached
        inputs = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in traced]
    on_device = getattr(torch, accelerator.type).device(accelerator) if accelerator else contextlib.nullcontext()
    with on_device, torch.no_grad(), _guards.tracing(_guards.TracingContext(mode)):
        return _inductor.compile(graph, inputs, {"alignment_asserts": False})


def compile_for_any_size(function: Kernel, example: tuple[Tensor, ...]) -> Kernel:
    """A function of contiguous tensors that returns a tuple, compiled without `torch.compile` and so without guards."""
    from torch import _guards, _inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    device = example[0].device
    with contextlib.nullcontext() if device.type == "cpu" else getattr(torch, device.type).device(device):
        graph = make_fx(function, tracing_mode="symbolic")(*example)
        inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
        with _guards.tracing(_guards.TracingContext(inputs[0].fake_mode)):
            return _inductor.compile(graph, inputs, {"cpp.dynamic_threads": True, "compile_threads": 1})


# Modules.

MODULE_CALL = "_call_impl"
SLOT_TABLES = ("_parameters", "_buffers")
children_of, parameters_of, buffers_of = map(operator.attrgetter, ("_modules", "_parameters", "_buffers"))

# torch.distributed.

root_mesh = operator.methodcaller("_get_root_mesh")


def strided_shard_type() -> type:
    from torch.distributed.tensor.placement_types import _StridedShard  # takes a second to import

    return _StridedShard


class Backends:
    """The calls on a process group's backends that have no public form."""

    all_gather = operator.attrgetter("_allgather_base")
    reduce_scatter = operator.attrgetter("_reduce_scatter_base")

    @staticmethod
    def of_world(device_type: str) -> "torch._C._distributed_c10d.Backend":
        return torch.distributed.group.WORLD._get_backend(torch.device(device_type))

    @staticmethod
    def new(
        kind: type, store: "torch.distributed.Store", name: str, ranks: list[int], rank: int, timeout: timedelta
    ) -> "torch._C._distributed_c10d.Backend":
        """A backend for some of the job's ranks, with the options that `new_group` would give it.

        torch_npu names HCCL's communicator after `group_id`, and takes a backend without ranks for the world's.
        """
        if "Options" not in vars(kind):
            return kind(store, ranks.index(rank), len(ranks), timeout)
        options = vars(kind)["Options"]()
        options._timeout, options.global_ranks_in_group = timeout, ranks
        for field in ("group_name", "group_id"):
            if hasattr(options, field):
                setattr(options, field, name)
        return kind(store, ranks.index(rank), len(ranks), options)


TO_COPY: OpOverload = torch.ops.aten._to_copy.default

flash_on_cpu: Kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
flash_on_cpu_backward: Kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
flash_on_cuda: Kernel = torch.ops.aten._scaled_dot_product_flash_attention
flash_on_cuda_backward: Kernel = torch.ops.aten._scaled_dot_product_flash_attention_backward

is_profiling: Callable[[], bool] = torch.autograd._profiler_enabled


# Patches.


def _prove(what: str, probe: Callable[[], bool]) -> None:
    """Run `probe` on a new thread, which is in none of the modes and backward passes that this one may be in."""
    outcome: list[bool | Exception] = []

    def run() -> None:
        try:
            outcome.append(probe())
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=run)  # an executor would refuse work once the main thread has ended
    thread.start()
    thread.join()
    if outcome != [True]:
        raise ImportError(
            f"hyper_parallel cannot {what} in PyTorch {torch.__version__}, so its results could be wrong. It supports "
            f"{_RANGE}. {_REMEDY}"
        ) from next((each for each in outcome if isinstance(each, Exception)), None)


class _Reached(Exception):
    """Ends a probe's call where it meets the patch."""


def _patch(what: str, install: Callable[[Kernel], None], replacement: Kernel, *uses: Callable[[], object]) -> None:
    """Install `replacement`, having shown that each of `uses` calls what is installed that way."""

    def is_reached(use: Callable[[], object]) -> bool:
        prober = threading.get_ident()

        def tripwire(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == prober:
                raise _Reached
            return replacement(*args, **kwargs)

        install(tripwire)
        try:
            use()
        except _Reached:
            return True
        finally:
            install(replacement)
        return False

    _prove(what, lambda: all(map(is_reached, uses)))


def _leaf() -> Tensor:
    return torch.zeros((), requires_grad=True)


def _new_function() -> type[Function]:
    return type(Function)("Probe", (Function,), {"forward": staticmethod(lambda _, x: x.clone())})


def intercept_apply(apply: Kernel) -> None:
    """Send ``function.apply(*args)`` to ``apply(function, *args)``, which may go on with `run_function`."""

    def install(replacement: Kernel) -> None:
        _SingleLevelFunction.apply = classmethod(replacement)
        if vars(Function).get("apply") is _ENGINE_APPLY:  # since 2.14. Before, it ends by calling its base class.
            del Function.apply

    _patch("intercept autograd.Function.apply", install, apply, lambda: _new_function().apply(_leaf()))


class _Bypass(threading.local):
    ctx: BackwardCFunction | None = None  # of the call that went around `apply`, until its forward starts


_bypass = _Bypass()


class _WatchedForward:
    """A function's `forward`. It reads as it did, except to the engine in a call that went around `apply`."""

    def __init__(self, function: type[Function], handler: Kernel) -> None:
        self._forward, self._handler = inspect.getattr_static(function, "forward"), handler

    def __get__(self, instance: object, function: type[Function]) -> Kernel:
        forward, ctx = self._forward, _bypass.ctx
        if hasattr(forward, "__get__"):
            forward = forward.__get__(instance, function)
        if function_of(ctx) is not function:
            return forward

        @functools.wraps(forward)
        def handled(*args: Any, **kwargs: Any) -> Any:
            _bypass.ctx = None
            inputs = args[1:] if args and args[0] is ctx else args
            return self._handler(function, lambda: forward(*args, **kwargs), inputs, kwargs)

        return handled


def intercept_bypasses(handler: Kernel) -> None:
    """Catch the calls that go around `intercept_apply`, as a reference to `apply` that is older does since 2.14.

    However it is entered, the engine makes a context and then looks up `forward`. If gradients are on, it finds
    ``handler(function, run_forward, args, kwargs)`` there.
    """

    def install(replacement: Kernel) -> None:
        def note_call(ctx: BackwardCFunction) -> None:
            is_bypass = torch.is_grad_enabled() and sys._getframe(1).f_code is not run_function.__code__
            _bypass.ctx, function = ctx if is_bypass else None, ctx._forward_cls
            if is_bypass and not isinstance(inspect.getattr_static(function, "forward"), _WatchedForward):
                function.forward = _WatchedForward(function, replacement)

        BackwardCFunction.__init__ = note_call

    def use() -> None:
        _ENGINE_APPLY.__get__(None, _new_function())(_leaf())

    _patch("notice an autograd.Function that is called around its apply", install, handler, use)


def intercept_backward(run_backward: Kernel) -> None:
    """Send every backward pass to ``run_backward(run, roots, seeds, ...)``, where `run` starts the engine."""
    run = torch.autograd._engine_run_backward

    def install(replacement: Kernel) -> None:
        torch.autograd._engine_run_backward = functools.partial(replacement, run)

    uses = lambda: _leaf().backward(), lambda: torch.autograd.grad(x := _leaf(), x)
    _patch("intercept the start of a backward pass", install, run_backward, *uses)


def intercept_recomputation(adapt: Callable[[Kernel], Kernel]) -> None:
    """Have a checkpoint that is not reentrant recompute with ``adapt(recompute)``, which it calls as it begins."""
    init = checkpoint._CheckpointFrame.__init__

    def install(replacement: Kernel) -> None:
        checkpoint._CheckpointFrame.__init__ = lambda frame, run, *rest: init(frame, replacement(run), *rest)

    def use() -> None:  # the wrapper around `checkpoint` would import the compiler
        inspect.unwrap(checkpoint.checkpoint)(torch.neg, _leaf(), use_reentrant=False, preserve_rng_state=False)

    _patch("intercept activation checkpointing", install, adapt, use)


def intercept_swaps(swap: Kernel) -> None:
    """Send `torch.utils.swap_tensors`, as modules call it, to ``swap(original, a, b)``."""
    original = torch.utils.swap_tensors

    def install(replacement: Kernel) -> None:
        torch.utils.swap_tensors = functools.wraps(original)(functools.partial(replacement, original))

    def use() -> None:
        traceable = type("Probe", (Tensor,), dict.fromkeys(("__tensor_flatten__", "__tensor_unflatten__"), _leaf))
        nn.utils.parametrize._maybe_set(_leaf().as_subclass(traceable), _leaf())

    _patch("intercept swap_tensors", install, swap, use)


def replace_total_norm(total_norm: Kernel) -> None:
    """Have `clip_grad_norm_` and `get_total_norm` use this function."""

    def install(replacement: Kernel) -> None:
        nn.utils.clip_grad._get_total_norm = nn.utils.get_total_norm = replacement

    _patch("intercept clip_grad_norm_", install, total_norm, lambda: nn.utils.clip_grad_norm_([_leaf()], 1.0))


native_muon: Kernel = _muon._single_tensor_muon
orthogonalize: Kernel = _muon._zeropower_via_newtonschulz
muon_rate: Kernel = _muon._adjust_lr


def replace_muon(step: Kernel) -> None:
    """Have `torch.optim.Muon` update each group of parameters with `step`, which stands for `native_muon`."""

    def use() -> None:  # the wrapper around `muon`, like making an optimizer, would import the compiler
        options = inspect.signature(native_muon).parameters.values()
        keywords = {each.name: None for each in options if each.kind is each.KEYWORD_ONLY}
        inspect.unwrap(_muon.muon)([], [], [], **keywords)

    _patch("intercept Muon", functools.partial(setattr, _muon, "_single_tensor_muon"), step, use)


def allow_list_kernels(tensor_type: type) -> None:
    """By default, optimizers and clipping use the `_foreach` kernels only for the types that two lists name."""
    lists = _optimizer_types, _foreach_utils._foreach_supported_types

    def probe() -> bool:
        tensor = SimpleNamespace(device=torch.device("cuda"))
        with contextlib.ExitStack() as cleanup:
            for types in lists:
                types.append(SimpleNamespace)
                cleanup.callback(types.remove, SimpleNamespace)
            _, in_optimizers = _default_to_fused_or_foreach([tensor], differentiable=False)
            return in_optimizers and _foreach_utils._has_foreach_support([tensor], tensor.device)

    _prove("have optimizers use their list kernels", probe)
    for types in lists:
        types.append(tensor_type)


def skip_compilation(codes: Iterable[CodeType]) -> None:
    """Have `torch.compile` run this code, and all that it calls, as it is."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)

    def compiler(*_: object) -> None:
        raise _Reached

    def probe() -> bool:
        def marked() -> bool:
            return (lambda: True)()

        marked.__code__ = marked.__code__.replace()  # a copy, which nothing has marked before
        frames.set_code_exec_strategy(marked.__code__, skip)
        before = frames.set_eval_frame(compiler)
        try:
            return marked()
        finally:
            frames.set_eval_frame(before)

    _prove("keep torch.compile out of its own code", probe)
    for code in codes:
        frames.set_code_exec_strategy(code, skip)


def intercept_compiled_modules(adapt: Callable[[nn.Module], Kernel | None]) -> None:
    """Have what `torch.compile` makes of a model call ``adapt(model)``, unless that is None.

    Nothing is proved: without the patch the model is compiled in pieces, which is slow but right.
    """

    def install(frames: ModuleType) -> None:
        native = frames.OptimizedModule._initialize

        def initialize(self: Any) -> None:
            native(self)
            if not isinstance(self.dynamo_ctx, frames.DisableContext):
                self.forward = adapt(self._orig_mod) or self.forward

        frames.OptimizedModule._initialize = initialize

    when_imported("torch._dynamo.eval_frame", install)


def file_view(file: IO[bytes], offset: int, length: int) -> IO[bytes]:
    """A part of `file` as a file of its own, as the reader of ``torch.distributed.checkpoint`` gives ``torch.load``."""
    from torch.distributed.checkpoint.utils import _create_file_view  # slow to import, and seldom needed

    view: IO[bytes] = _create_file_view(file, offset, length)
    return view


_STATE_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_STATE_METHODS = ("state_dict", "load_state_dict", "get_extra_state", "_save_to_state_dict", "_load_from_state_dict")


def has_plain_state(module: nn.Module) -> bool:
    """Whether no hook or method of the module's own has a part in saving or loading it."""
    return not any(getattr(module, hooks) for hooks in _STATE_HOOKS) and all(
        name not in vars(module) and getattr(type(module), name) is getattr(nn.Module, name) for name in _STATE_METHODS
    )


def divert(function: FunctionType, replacement: Kernel) -> None:
    """Have `function` call ``replacement(native, ...)``, under any name that it has been imported by already.

    This is for one that asks no `__torch_function__`. Its code is swapped, and finds the rest among its own globals.
    Where the caller is under `torch.compile`, so is `native`, although the library's code between them is not.
    """
    native = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    native.__kwdefaults__, name = function.__kwdefaults__, function.__name__
    frames = torch._C._dynamo.eval_frame

    def forwarding(call: str, **names: object) -> FunctionType:
        """A function that is not among the library's, which keep `torch.compile` from all that they call."""
        made: FunctionType = eval(
            compile(f"lambda *args, **kwargs: {call}*args, **kwargs)", f"<{name}>", "eval"), names
        )
        return made

    def under(compiler: object, /, *args: Any, **kwargs: Any) -> Any:
        before = frames.set_eval_frame(compiler)
        try:
            return compilable(*args, **kwargs)
        finally:
            frames.set_eval_frame(before)

    def run(compiler: object, /, *args: Any, **kwargs: Any) -> Any:
        return replacement(functools.partial(under, compiler) if compiler else native, *args, **kwargs)

    compilable = forwarding("native(", native=native)
    asking = {"is_traced": torch.compiler.is_compiling, "compiler": frames.get_eval_frame_callback}
    entry = forwarding("run(None if is_traced() else compiler(), ", run=run, **asking)
    only_itself = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(entry.__code__, only_itself)
    function.__globals__[f"_diverted_{name}"] = entry
    function.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    function.__code__ = forwarding(f"_diverted_{name}(").__code__.replace(co_name=name)
    function.__defaults__ = function.__kwdefaults__ = None


def break_graph() -> None:
    """End the graph that `torch.compile` is tracing, if it is."""
    if torch.compiler.is_compiling():
        torch._dynamo.graph_break()


# Masks and layers of transformers. They are not in hf/, since a program that writes its own plan never imports that.


def switch_on_checkpointing(layer: nn.Module, function: Kernel) -> None:
    """For one `GradientCheckpointingLayer`, where the public way does so for all of a model's."""
    layer.gradient_checkpointing, layer._gradient_checkpointing_func = True, function


def pass_on_mask_lengths(masking: ModuleType, mark: Callable[[int, Tensor], int]) -> bool:
    """Have mask makers get ``mark(q_length, inputs_embeds)`` as their `q_length`. False if this release cannot."""
    native = getattr(masking, "_preprocess_mask_arguments", None)
    if native is None or "q_length" not in inspect.signature(masking.sdpa_mask).parameters:
        return False

    @functools.wraps(native)
    def preprocess(config: object, inputs_embeds: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        is_done, mask, packing, length, *others = native(config, inputs_embeds, *args, **kwargs)
        return is_done, mask, packing, length if is_done else mark(length, inputs_embeds), *others

    masking._preprocess_mask_arguments = preprocess  # type: ignore[attr-defined]
    return True
