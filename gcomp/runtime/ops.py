"""`define` makes a program or an operation callable. Importing this module registers every op and pytree
type that an exported program can name."""

from gcomp.runtime.executor import Executable, define
from gcomp.runtime.graph import Graph
from gcomp.runtime.torch_bridge.registration import list_kernel_calls

__all__ = ["Executable", "Graph", "define", "list_kernel_calls"]
