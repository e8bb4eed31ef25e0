"""The functions that an `ExternCall` can name: checks, index preparation, and work that torch does as well.

Each public function of each module here is one, and so is each that `__all__` names. A `pure` function may
run below autograd, between kernels, so its tensors are contiguous and have the dtype of its arguments.
"""

import inspect
import pkgutil
from importlib import import_module

from gcomp.runtime.index import prepare_index
from gcomp.support.torch_internals import has_saved_tensor_hooks

__all__ = ["has_saved_tensor_hooks", "prepare_index"]

for _module in [import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__)]:
    for _name, _function in inspect.getmembers(_module, inspect.isfunction):
        if _function.__module__ == _module.__name__ and not _name.startswith("_"):
            globals()[_name] = _function
