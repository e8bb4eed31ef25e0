"""Guards the intermediate results that a potential returns with its energies.

Their values are right, and so are gradients through them. But in autograd's graph the energies do not depend
on them, so a request for their own gradient must raise, and never return zeros.
"""

from collections.abc import Callable
from typing import Any

import torch

from gcomp.support.torch_internals import disable_subclass_functions, is_plain_eager, pytree


class IntermediateTensor(torch.Tensor):
    message = (
        "the model ran as one program, so this intermediate result has no gradient of its own: register a "
        "forward hook on the embedding module before the call, or call gcomp.interop.restore(model)"
    )

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (torch.Tensor.register_hook, torch.Tensor.retain_grad) or (
            function in (torch.autograd.grad, torch.autograd.backward)
            and any(isinstance(x, cls) for x in pytree.tree_leaves([args[1:2], kwargs.get("inputs")]))
        ):
            raise RuntimeError(cls.message)
        with disable_subclass_functions():
            return function(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)


def guard_intermediate(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(IntermediateTensor) if tensor.requires_grad and is_plain_eager() else tensor
