"""The only module that touches torch's private names. `tests/test_torch_internals.py` tests each contract.

A name that serves only speed is looked up with `_find`, and has a slower equivalent if it is missing.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import reduce
from operator import attrgetter, is_, itemgetter, or_
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function as enable_single_level_functions
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction as SingleLevelFunction
from torch.nn.modules import module as module_globals
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode_stack,
    is_in_torch_dispatch_mode,
)

__all__ = [
    "BatchNormBase",
    "FakeTensor",
    "FunctionalTensor",
    "SingleLevelFunction",
    "TorchDispatchMode",
    "enable_single_level_functions",
    "is_fake",
    "is_in_torch_dispatch_mode",
    "pytree",
]

_FURTHER_DECOMPOSED_OPS = (
    *(
        "_softmax",
        "addmm",
        "elu",
        "embedding",
        "gelu",
        "leaky_relu",
        "linalg_vector_norm",
        "native_layer_norm",
    ),
    *("repeat", "select_scatter", "var", "var_mean", "clamp_min", "clamp_max", "empty_like"),
    *(f"upsample_{mode}" for mode in ("linear1d", "bilinear2d", "trilinear3d")),
    *(f"{prefix}{rank}d" for prefix in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
)


def _find(path: str) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return None


_Key = torch.DispatchKey
_DEVICE_KEYS = (_Key.CPU, _Key.CUDA)
_AUTOGRAD_KEYS = (_Key.AutogradCPU, _Key.AutogradCUDA, _Key.ADInplaceOrView, _Key.BackendSelect)
_DEFAULT_KEYS = reduce(or_, map(torch.DispatchKeySet, _DEVICE_KEYS + _AUTOGRAD_KEYS))
_TensorGuards = _find("_C._dynamo.guards.TensorGuards")
_eval_frame = _find("_C._dynamo.eval_frame")
_will_execute_node = _find("_C._will_engine_execute_node")

assert_async, trace_assertion, convolve = torch._assert_async, torch._assert, torch._convolution
are_transforms_active = torch._C._are_functorch_transforms_active
is_autocast_enabled, is_profiling = torch._C._is_any_autocast_enabled, torch.autograd._profiler_enabled
get_current_node, get_graph_task_id = torch._C._current_autograd_node, torch._C._current_graph_task_id
get_forward_hooks, get_forward_pre_hooks = attrgetter("_forward_hooks"), attrgetter("_forward_pre_hooks")
get_load_hooks = attrgetter("_load_state_dict_post_hooks")
get_next_sequence_number = torch.autograd._get_sequence_nr
record_function = _find("_C._profiler._RecordFunctionFast") or torch.profiler.record_function
get_cuda_device_index = _find("_C._cuda_getDevice") or torch.cuda.current_device
get_cudnn_benchmark = _find("_C._get_cudnn_benchmark") or (lambda: torch.backends.cudnn.benchmark)
spin_gpu = torch.cuda._sleep
empty_cpu = _find("_C._dynamo.guards._empty_strided_cpu") or (
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
)
is_functorch_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
disable_subclass_functions = torch._C.DisableTorchFunctionSubclass
get_version_and_requires_grad = attrgetter("_version", "requires_grad")
MODULE_HOOK_ATTRIBUTES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def has_module_hooks(module: Any) -> bool:
    """Whether a hook makes a call of `module` differ from its `forward`."""
    return any(getattr(module, name) for name in MODULE_HOOK_ATTRIBUTES)


def has_global_module_hooks() -> bool:
    """Whether `register_module_forward_hook`, or a similar function, has added a hook to every module."""
    return bool(
        module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    )


@contextmanager
def disable_modes_and_transforms() -> Iterator[None]:
    """Let code read real tensors during a trace, or under `torch.func`."""
    with _python_dispatch._disable_current_modes(), torch._C._DisableFuncTorch():
        yield


def load_extension_library() -> ctypes.CDLL:
    """A lookup in it also searches the libraries that torch links: its OpenMP and its GPU runtime."""
    return ctypes.CDLL(torch._C.__file__)


def uses_tf32() -> bool:
    """As `torch.backends.cuda.matmul.fp32_precision`, which takes several times as long."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def requires_dispatcher() -> bool:
    """Whether a tracer, a mode or forward differentiation must see each call."""
    return bool(
        torch.compiler.is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or forward_ad._current_level >= 0
    )


def has_saved_tensor_hooks() -> bool:
    """Whether checkpointing or offloading intercepts the tensors that are saved for backward."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def has_default_dispatch_keys(tensor: Any) -> bool:
    """Whether the dispatcher would do no more for it than autograd: no subclass, transform or autocast."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    keys = torch._C._dispatch_keys(tensor) | torch._C._dispatch_tls_local_include_set()
    return ((keys - torch._C._dispatch_tls_local_exclude_set()) | _DEFAULT_KEYS) == _DEFAULT_KEYS


def get_excluded_dispatch_keys() -> int:
    return torch._C._dispatch_tls_local_exclude_set().raw_repr()


def is_plain_eager() -> bool:
    """Whether a call may branch on the values of tensors. A recorded graph would keep one branch."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        or are_transforms_active()
        or is_forward_ad_active()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def create_guard(
    tensors: Sequence[torch.Tensor], shapes: Sequence[list[int | None]]
) -> Callable[..., bool] | None:
    """Return a C++ test for tensors with the same types, dtypes, devices, dispatch keys and `requires_grad`,
    any strides, and these `shapes`, where None is any extent. Equal arguments must stay equal."""
    if _TensorGuards is None:
        return None
    first_positions = list_first_positions(tensors)
    merged: dict[int, Any] = {}
    for first, shape in zip(first_positions, shapes):
        merged[first] = [a if b is None else b for a, b in zip(merged.get(first, shape), shape)]
    strides = [[None] * len(shape) for shape in merged.values()]
    distinct = [tensors[position] for position in merged]
    check = _TensorGuards(
        *distinct, dynamic_dims_sizes=[*merged.values()], dynamic_dims_strides=strides
    ).check
    if len(merged) == len(tensors):
        return check
    # The guard rejects a tensor that it has already seen.
    get_firsts = itemgetter(*first_positions)
    return lambda *given: all(map(is_, given, get_firsts(given))) and check(*[given[n] for n in merged])


def list_first_positions(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    positions: dict[int, int] = {}
    return tuple(positions.setdefault(id(tensor), position) for position, tensor in enumerate(tensors))


def will_execute_node(node: Any) -> bool:
    """Whether the running backward pass needs `node`. Raises RuntimeError for a leaf that `autograd.grad`
    was asked for."""
    return _will_execute_node is None or _will_execute_node(node)


def get_sequence_number(node: Any) -> int:
    return node._sequence_nr()


def get_max_pool_indices(node: Any) -> torch.Tensor:
    return node._saved_result1


def get_backward_class(function: Any) -> Any:
    return function._backward_cls


def release_saved_tensors(ctx: Any) -> None:
    """Does nothing if the graph is retained."""
    getattr(ctx, "maybe_clear_saved_tensors", nullcontext)()


def enable_forward_ad() -> Any:
    return forward_ad._set_fwd_grad_enabled(True)


def exclude_dispatch_key(key: Any) -> Any:
    return torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(key))


@contextmanager
def dispatch_below_autograd(keys: torch.DispatchKeySet) -> Iterator[torch.DispatchKeySet | None]:
    """Yield the keys to redispatch to, or None if only the device's own implementation is left."""
    keys = keys & torch._C._after_autograd_keyset
    with torch._C._AutoDispatchBelowAutograd():
        yield None if keys.highestPriorityTypeId() in _DEVICE_KEYS else keys


def skip_dynamo[Function: Callable[..., Any]](function: Function) -> Function:
    """For a backward pass that runs where a compiled function has broken its graph. The public
    `torch.compiler.disable` would import the compiler, which takes seconds."""
    skip = _eval_frame._FrameAction.SKIP
    _eval_frame.set_code_exec_strategy(function.__code__, _eval_frame._FrameExecStrategy(skip, skip))
    return function


def run_while_tracing[Function: Callable[..., Any]](method: Function) -> Function:
    """Dynamo calls `method`, whose arguments are constants, instead of tracing it. The public
    `torch.compiler.assume_constant_result` would import the compiler."""
    method._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return method


def get_children(module: Any) -> dict[str, Any]:
    """This and the next two return the module's own dictionary, with None entries and repeated values."""
    return module._modules


def get_parameters(module: Any) -> dict[str, Any]:
    return module._parameters


def get_buffers(module: Any) -> dict[str, Any]:
    return module._buffers


def get_size_hint(size: Any) -> int:
    """Return the value that `size` has while it is traced, without a guard on it; 0 if it depends on data."""
    return size if isinstance(size, int) else size.node.hint or 0


def get_module_attribute(module: Any, path: Sequence[str]) -> Any:
    """As repeated `getattr`, which takes several times as long on a module."""
    for name in path:
        if name in module._modules:
            module = module._modules[name]
        else:
            module = module._parameters[name] if name in module._parameters else getattr(module, name)
    return module


def register_flop_formula(overload: Any, count_flops: Callable[..., int]) -> None:
    """Add the formula to each active `FlopCounterMode` when `overload` is called, unless the user gave one.
    The public function's module imports Triton, which takes longer than all of gcomp."""
    dispatch = overload._op

    def call(*args: Any, **kwargs: Any) -> Any:
        for mode in _get_current_dispatch_mode_stack() if torch._C._len_torch_dispatch_stack() else ():
            getattr(getattr(mode, "counter", None), "flop_registry", {}).setdefault(
                overload.overloadpacket, count_flops
            )
        return dispatch(*args, **kwargs)

    overload._op = call


def trace_to_core_aten(function: Callable, examples: Sequence[Any], decompositions: dict[Any, Any]) -> Any:
    """Return the fx graph of `function`, with a symbol for each extent of `examples`. Other tensors become
    attributes."""
    from torch import _decomp
    from torch.fx.experimental import _config, proxy_tensor

    table: Any = torch.export.default_decompositions().materialize() | decompositions
    table |= _decomp.get_decompositions([getattr(torch.ops.aten, name) for name in _FURTHER_DECOMPOSED_OPS])
    with disable_size_specialization(), _config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        return proxy_tensor.make_fx(function, table, "symbolic", _allow_non_fake_inputs=True)(*examples)


def get_size_guards(fake_tensor: Any) -> list[Any]:
    """Return the conditions on sizes that the trace of `fake_tensor` has assumed, as SymPy expressions."""
    environment = fake_tensor.fake_mode.shape_env
    return [environment.simplify(guard.expr) for guard in environment.guards]


def disable_size_specialization() -> Any:
    """Within this context, `torch.export` does not specialise on sizes of 0 and 1."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
