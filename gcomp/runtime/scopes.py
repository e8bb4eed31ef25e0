"""The submodules of a built model. They only hold weights: the model's `forward` does all the work."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils.hooks import RemovableHandle

from gcomp.support.limits import NORM_EPSILON
from gcomp.support.torch_internals import BatchNormBase, get_forward_pre_hooks

# torch's forward pre-hooks that recompute a weight and read no input
_WEIGHT_HOOK_TYPES = (BasePruningMethod, SpectralNorm, WeightNorm)
# The key of `run_weight_hooks` among a model's forward pre-hooks. torch's own keys count from 0.
WEIGHT_HOOKS_KEY = -1


class Entry(NamedTuple):
    """One tensor of the state, and the normal distribution that initialises it. A running variance also
    has the `epsilon` of its layer."""

    path: list[str]
    shape: list[int]
    mean: float
    deviation: float
    trained: bool
    epsilon: float = NORM_EPSILON


class ScopeContainer(torch.nn.Module):
    """A module that contains scopes."""

    def add_module(self, name: str, module: torch.nn.Module | None) -> None:
        # `convert_sync_batchnorm` offers torch's own layer, whose `forward` nothing would call.
        if isinstance(module, torch.nn.SyncBatchNorm) and isinstance(
            old := getattr(self, name, None), BatchNorm
        ):
            old.synchronize(module.process_group)
        else:
            super().add_module(name, module)


class Scope(ScopeContainer):
    """One call of a block or a layer. Nothing calls it, so it rejects the hooks that would never run."""

    _model_pre_hooks: dict[int, Callable[..., Any]]

    def __init__(self) -> None:
        torch.nn.Module.__init__(self)
        self._entries: dict[str, Entry] = {}

    def register_forward_pre_hook(self, hook: Any, **options: Any) -> RemovableHandle:
        if not isinstance(hook, _WEIGHT_HOOK_TYPES):
            self._reject_hook()
        self._model_pre_hooks[WEIGHT_HOOKS_KEY] = run_weight_hooks
        return super().register_forward_pre_hook(hook, **options)

    def _reject_hook(self, *arguments: Any, **options: Any) -> NoReturn:
        raise RuntimeError(
            "a hook on a submodule of a built model would never run, because the submodule only holds "
            "weights; register the hook on the model, or return the feature from the spec"
        )

    register_forward_hook = register_backward_hook = _reject_hook
    register_full_backward_hook = register_full_backward_pre_hook = _reject_hook

    def register_entry(self, entry: Entry) -> None:
        name, tensor = entry.path[-1], torch.empty(entry.shape)
        self._entries[name] = entry
        if entry.trained:
            self.register_parameter(name, torch.nn.Parameter(tensor))
        else:
            self.register_buffer(name, tensor)
        self._initialize_tensor(name)

    def reset_parameters(self) -> None:
        """Reset only this module's own tensors, as torch's layers do."""
        for name in self._entries:
            self._initialize_tensor(name)

    @torch.no_grad()
    def _initialize_tensor(self, name: str) -> None:
        tensor, entry = getattr(self, name), self._entries[name]
        if tensor is not None:
            tensor.normal_(entry.mean, entry.deviation) if entry.deviation else tensor.fill_(entry.mean)

    def extra_repr(self) -> str:
        weights = self.named_parameters(recurse=False)
        return ", ".join(f"{name}={list(weight.shape)}" for name, weight in weights)


class BatchNorm(Scope, BatchNormBase):
    """The state of a `batch_norm`. Its base class is how torch's tools find one."""

    num_batches_tracked = None
    # Not the base class's, which would look for a count of batches in the checkpoint.
    _load_from_state_dict = torch.nn.Module._load_from_state_dict

    def __init__(self) -> None:
        super().__init__()
        self.momentum, self.track_running_stats = 0.1, True
        self.register_parameter("weight", None)
        self.register_parameter("bias", None)
        self.is_synchronized, self.process_group = False, None
        # Counted only while `momentum` is None, which asks for a plain average.
        self.batches_averaged = 0

    @property
    def affine(self) -> bool:  # type: ignore[override]
        return "weight" in self._entries

    @property
    def num_features(self) -> int:  # type: ignore[override]
        return self._entries["running_var"].shape[0]

    @property
    def eps(self) -> float:  # type: ignore[override]
        """It is compiled in, so it cannot be set."""
        return self._entries["running_var"].epsilon

    def synchronize(self, process_group: Any) -> None:
        self.is_synchronized, self.process_group = True, process_group

    def reset_running_stats(self) -> None:
        self.batches_averaged = 0
        for name, entry in self._entries.items():
            if not entry.trained:
                self._initialize_tensor(name)

    def extra_repr(self) -> str:
        return super().extra_repr() + ", synchronized" * self.is_synchronized


def connect_scopes(model: torch.nn.Module) -> None:
    """Lets each scope install `run_weight_hooks` on `model`, so that a model without any pays nothing."""
    for scope in _list_scopes(model):
        scope._model_pre_hooks = get_forward_pre_hooks(model)
        if get_forward_pre_hooks(scope):
            get_forward_pre_hooks(model)[WEIGHT_HOOKS_KEY] = run_weight_hooks


def run_weight_hooks(model: torch.nn.Module, arguments: Any) -> None:
    """Recomputes the weights that `prune`, `weight_norm` or `spectral_norm` manage. Pickles name it."""
    for scope in _list_scopes(model):
        for hook in get_forward_pre_hooks(scope).values():
            if isinstance(hook, _WEIGHT_HOOK_TYPES):
                hook(scope, ())


def _list_scopes(module: torch.nn.Module) -> list[Scope]:
    children = (child for child in module.children() if isinstance(child, Scope))
    return [scope for child in children for scope in (child, *_list_scopes(child))]
