"""NequIP imports this module through the entry point `nequip.extension`. It adds `enable_gcomp`."""

from typing import Any

from lightning import Callback
from nequip.nn import GraphModel, model_modifier
from nequip.scripts._workflow_utils import get_workflow_state

import gcomp


def enable_gcomp(cls: type, model: Any, tabulate: bool = False) -> Any:
    """Run a NequIP or Allegro model on gcomp's kernels. `tabulate` is as in `gcomp.accelerate`."""
    if get_workflow_state() == "compile":
        raise RuntimeError(
            "nequip-compile cannot store gcomp's kernels: remove enable_gcomp from --modifiers"
        )
    return gcomp.accelerate(model, tabulate=tabulate)


# NequIP looks for modifiers among the methods of a model's modules. It omits one that is not persistent
# when it packages, compiles or deploys a checkpoint.
GraphModel.enable_gcomp = model_modifier(persistent=False, private=False)(classmethod(enable_gcomp))


class Accelerate(Callback):
    """A callback of the trainer with the same effect. It also serves a model from a `.nequip.zip` archive,
    whose classes are the archive's own and lack the modifier."""

    def __init__(self, tabulate: bool = False) -> None:
        self.tabulate = tabulate

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        gcomp.accelerate(pl_module.model, tabulate=self.tabulate)
