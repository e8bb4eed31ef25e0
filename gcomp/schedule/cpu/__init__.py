"""CPU schedules: channels on the vector lanes, and tiles that stay in the cache."""

from gcomp.algebra.convolution import Convolution
from gcomp.algebra.operation import Operation
from gcomp.kernel.ir import KernelModule
from gcomp.schedule.cpu.convolution.depthwise import DepthwiseSchedule
from gcomp.schedule.cpu.convolution.panels import PanelSchedule
from gcomp.schedule.cpu.elementwise import is_elementwise, schedule_elementwise
from gcomp.schedule.cpu.permutations import match_permutation, schedule_permutation
from gcomp.schedule.cpu.rows import schedule_rowwise
from gcomp.schedule.cpu.target import CpuTarget


def schedule(op: Operation, target: CpuTarget) -> KernelModule:
    """Return the kernels of `op`. The module's last size is the thread count."""
    if isinstance(op, Convolution):
        is_depthwise = op.groups > 1 and op.group_fields == (1, 1)
        return (DepthwiseSchedule if is_depthwise else PanelSchedule)(op, target).build_module()
    if is_elementwise(op):
        return schedule_elementwise(op, target)
    order = match_permutation(op)
    return schedule_permutation(op, order, target) if order else schedule_rowwise(op, target)
