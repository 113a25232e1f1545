"""Every private name of torch and Triton that megawatt uses, so that a new release is checked in one place."""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.modules import module as _module
from torch.utils import _python_dispatch, _pytree

Function = TypeVar("Function", bound=Callable[..., Any])
_C: Any = torch._C

pytree = _pytree
OpOverload, OpOverloadPacket, Operator = torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch._ops.OperatorBase
DispatchKey = torch._C.DispatchKey
FLAT_PARAMETER = "_flat_param"  # its name among the parameters of a module that FSDP1 wraps
SDPA = _C._nn.scaled_dot_product_attention  # whatever torch.nn.functional's name for it has been rebound to

# Each op reads the environment, and os.environ.get takes 30 times as long as the dict behind it.
_environ: Any = os.environ
raw_environment, raw_name = _environ._data, _environ.encodekey

# It changes with every write to a plain dict: PEP 509's tag, and from Python 3.12 a count that a dict watcher keeps.
dict_version: Callable[[dict[Any, Any]], int] = _C._dynamo.guards.dict_version

# The package whose threads only pass messages to torch.compile's worker processes, for the rest of the process's life.
COMPILE_WORKERS = "torch._inductor.compile_worker"

# Global modes
any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
fp32_precision: Callable[[str, str], str] = _C._get_fp32_precision_getter
is_deterministic: Callable[[], bool] = _C._get_deterministic_algorithms
allows_cudnn_attention: Callable[[], bool] = _C._get_cudnn_sdp_enabled
dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
function_mode_count: Callable[[], int] = _C._len_torch_function_stack
function_mode_at: Callable[[int], Any] = _C._get_function_stack_at
popped_function_mode: Any = torch.overrides._pop_mode_temporarily
in_functorch: Callable[[], bool] = _C._are_functorch_transforms_active
in_jit_trace: Callable[[], bool] = _C._is_tracing
has_global_hooks: Callable[[], Any] = _module._has_any_global_hook
profiler_is_on: Callable[[], bool] = _C._autograd._profiler_enabled
no_autocast, below_autograd = _C._DisableAutocast, _C._AutoDispatchBelowADInplaceOrView
no_dispatch_modes = _python_dispatch._disable_current_modes
no_torch_functions, no_dispatch = _C.DisableTorchFunction, _C._DisableTorchDispatch
no_subclass_functions, disabled_torch_function = _C.DisableTorchFunctionSubclass, _C._disabled_torch_function_impl

# Autograd
graph_task_id: Callable[[], int] = _C._current_graph_task_id
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
next_autograd_node: Callable[[], int] = _C._autograd._get_sequence_nr  # its sequence number
current_autograd_node: Callable[[], Any] = _C._current_autograd_node
forward_grad_is_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled  # off within an autograd.Function

# The dispatcher
has_kernel: Callable[[str], bool] = _C._dispatch_has_kernel
has_kernel_for: Callable[[str, Any], bool] = _C._dispatch_has_kernel_for_dispatch_key
has_storage: Callable[[Tensor], bool] = _C._has_storage
record_function, scoped_library = _C._profiler._RecordFunctionFast, torch.library._scoped_library

# Ops. Inductor's allocators cost a third of torch.empty.
empty_on_gpu, empty_on_cpu = _C._dynamo.guards._empty_strided_cuda, _C._dynamo.guards._empty_strided_cpu
foreach_copy_, foreach_zero_ = torch._foreach_copy_, torch._foreach_zero_
assert_async, scaled_mm, nested_from_buffer = torch._assert_async, torch._scaled_mm, torch._nested_view_from_buffer
_aten = torch.ops.aten
flash_attention, cudnn_attention = _aten._flash_attention_forward, _aten._scaled_dot_product_cudnn_attention
eager_cudnn_attention = torch._scaled_dot_product_cudnn_attention  # cheaper to call, but Dynamo fails on it
flash_attention_on_cpu = _aten._scaled_dot_product_flash_attention_for_cpu
wrapper_subclass = Tensor._make_wrapper_subclass

# CUDA, which a CPU build of PyTorch lacks
raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
current_device: Any = getattr(_C, "_cuda_getDevice", None)
sleep_on_gpu: Any = torch.cuda._sleep
memory_stats: Any = getattr(_C, "_cuda_memoryStats", None)


class DispatchMode(_python_dispatch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import the compiler


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps torch.compile out of a function and all that it calls, without importing the compiler."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def above_autograd() -> Any:
    """Returns a context in which autograd works again, within a tensor subclass's __torch_dispatch__."""
    keys = DispatchKey.AutogradFunctionality, DispatchKey.AutogradOther, DispatchKey.ADInplaceOrView
    excluded = functools.reduce(_C.DispatchKeySet.remove, keys, _C._dispatch_tls_local_exclude_set())
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)


def bare_apply(function: type[torch.autograd.Function]) -> Any:
    """Returns the function's `apply` without its Python wrapper, which only torch.func needs."""
    return vars(_C._FunctionBase)["apply"].__get__(None, function)


def is_batched(x: Tensor | None) -> bool:
    return x is not None and (_C._functorch.is_legacy_batchedtensor(x) or _C._functorch.is_batchedtensor(x))


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def pack_hook() -> Any:
    """Returns the innermost hook that packs saved tensors, or None."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(False)
    return hooks and hooks[0]


def checkpoint_frame(hook: Any) -> tuple[Any, bool]:
    """Returns the frame of the non-reentrant checkpoint that owns a pack hook, or None, and whether it recomputes."""
    hook = inspect.unwrap(hook)
    if getattr(hook, "__module__", None) != "torch.utils.checkpoint":
        return None, False
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), True
    return cells["frame"].cell_contents if "frame" in cells else None, False


def schema_of(op: Any) -> Any:
    return op._schema


class BareLauncher(NamedTuple):
    launch: Callable[..., None]
    options: tuple[Any, ...]  # which it takes between the function and the kernel's metadata
    descriptors: list[Callable[[Any], list[Any]]]  # each turns one into its tensor map, its shape and its strides


def bare_launcher(compiled: Any) -> BareLauncher | None:
    """Returns the C function that launches a kernel of Triton 3.6, whose Python costs more than the launch does."""
    run, triton = compiled.run, sys.modules["triton"]
    if type(run).__name__ != "CudaLauncher" or not triton.__version__.startswith("3.6."):
        return None
    wrapped = inspect.getclosurevars(run.launch).nonlocals if inspect.isfunction(run.launch) else {}
    layouts = wrapped.get("tensordesc_meta", ())
    if run.global_scratch_size or run.profile_scratch_size or None in layouts:
        return None
    expand = sys.modules[type(run).__module__].make_tensordesc_arg
    options = run.launch_cooperative_grid, run.launch_pdl, None, None
    descriptors: list[Any] = [functools.partial(expand, metadata=each) for each in layouts]
    return BareLauncher(wrapped.get("launcher", run.launch), options, descriptors)


def unwrapped(op: Any) -> Any:
    """Returns the C++ callable behind an op, which is cheaper to call."""
    return getattr(op, "_op", op)


def decompose(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def version_of(x: Tensor) -> int:
    """Returns the number of writes into the tensor and its views."""
    return x._version


def base_of(x: Tensor) -> Tensor:
    """Returns the tensor that x is a view of, or x itself."""
    return x if x._base is None else x._base


def is_fsdp1_unit(module: torch.nn.Module) -> bool:
    return "_fsdp_wrapped_module" in module._modules


def flattened_by(unit: Any) -> list[tuple[list[tuple[torch.nn.Module, str]], torch.Size, Tensor]]:
    """Returns (places, shape, flat parameter) for each parameter of a unit of FSDP1. A tied one has several places."""
    if (flat := unit._flat_param) is None:
        return []
    places = {(x.module, x.param_name): [(x.module, x.param_name)] for x in flat._param_infos}
    for x in flat._shared_param_infos:
        places[x.prim_module, x.prim_param_name].append((x.module, x.param_name))
    return [(each, shape, flat) for each, shape in zip(places.values(), flat._shapes, strict=True)]


def storage_id(x: Tensor) -> int:
    return int(x.untyped_storage()._cdata)


def storage_is_shared(x: Tensor) -> bool:
    """Returns whether another tensor holds the same memory."""
    storage = x.untyped_storage()
    return bool(_C._storage_Use_Count(storage._cdata) > 2)


def constant_under_compile(function: Function) -> Function:
    """Does what torch.compiler.assume_constant_result does, which would import the compiler and Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@functools.cache
def compile_as_attribute(kind: type, name: str, when: Callable[[Any], bool]) -> None:
    """Has torch.compile take an attribute of an input of that type in the input's place, and not break the graph."""
    builder, sources = (importlib.import_module(f"torch._dynamo.{x}") for x in ("variables.builder", "source"))
    guards = builder.GuardBuilder

    def wrap(given: Any, value: Any) -> Any:
        if not when(value):
            return given.wrap_user_defined(value)
        given.install_guards(guards.TYPE_MATCH)
        variable = builder.VariableBuilder(given.tx, sources.AttrSource(given.source, name))(getattr(value, name))
        variable.source = given.source  # for its identity, as when it is passed twice or returned
        return variable

    for traces_numpy in (False, True):
        builder.VariableBuilder._type_dispatch_impl(traces_numpy)[kind] = wrap


@constant_under_compile
def compiles_one_graph() -> bool:
    """Returns whether the running torch.compile was given fullgraph=True."""
    tracer = importlib.import_module("torch._dynamo.symbolic_convert")
    return bool(getattr(getattr(tracer.tls, "current_tx", None), "one_graph", True))


@constant_under_compile
def is_exporting() -> bool:
    """Returns whether torch.export is running. torch.compiler.is_exporting is true under any compile in 2.11."""
    return bool(torch.compiler._is_exporting_flag)


def gluon_builtin(function: Any) -> Any:
    return importlib.import_module("triton.experimental.gluon.language._core").builtin(function)


def triton_ir() -> Any:
    return importlib.import_module("triton._C.libtriton").ir


def begin_allocating_to_pool(device: int, pool: Any) -> None:
    _C._cuda_beginAllocateCurrentThreadToPool(device, pool)


def end_allocating_to_pool(device: int, pool: Any) -> None:
    _C._cuda_endAllocateToPool(device, pool)


def source_of_triton_build(build: Any) -> Any:
    """Returns the kernel's source from a function that Triton hands to a compile pool, and None from any other."""
    names, cells = getattr(getattr(build, "__code__", None), "co_freevars", ()), getattr(build, "__closure__", None)
    return cells[names.index("src")].cell_contents if cells and "src" in names else None
