"""`python -m gcomp.interop.mace` is `mace_run_train`, which trains and evaluates on gcomp's kernels."""

from collections.abc import Callable
from typing import Any
from unittest import mock

from mace import tools
from mace.cli import run_train

from gcomp.interop.acceleration import accelerate, restore


def _accelerate_during(function: Callable[..., Any]) -> Callable[..., Any]:
    """The model is restored after each call, so the trainer pickles and scripts a plain one."""

    def run_accelerated(*, model: Any, **arguments: Any) -> Any:
        try:
            return function(model=accelerate(model), **arguments)
        finally:
            restore(model)

    return run_accelerated


if __name__ == "__main__":
    # MACE has no interface for extensions.
    with (
        mock.patch.object(tools, "train", _accelerate_during(tools.train)),
        mock.patch.object(run_train, "create_error_table", _accelerate_during(run_train.create_error_table)),
    ):
        run_train.main()
