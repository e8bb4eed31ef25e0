"""A cache for tensors that depend only on the shape of a grid."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

from gcomp.support.torch_internals import are_transforms_active, requires_dispatcher


def cache_on_cpu[Result](compute: Callable[..., Result]) -> Callable[..., Result]:
    """Wrap `compute(reference, *arguments)`, which reads only the dtype and the device of `reference`.

    Only eager calls on a CPU use the cache. On a GPU, another stream could read a cached tensor too early.
    """

    @lru_cache(maxsize=8)
    def get_cached(dtype: torch.dtype, *arguments: Any) -> Result:
        with torch.inference_mode(False):
            return compute(torch.empty(0, dtype=dtype, device="cpu"), *arguments)

    def get(reference: torch.Tensor, *arguments: Any) -> Result:
        is_eager = not requires_dispatcher() and not are_transforms_active()
        if is_eager and type(reference) is torch.Tensor and reference.is_cpu:
            return get_cached(reference.dtype, *arguments)
        return compute(reference, *arguments)

    return get
