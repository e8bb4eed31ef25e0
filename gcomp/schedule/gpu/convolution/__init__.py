"""The GPU schedules of a convolution: generated kernels, or the vendor's libraries, for each output."""

from gcomp.algebra.convolution import Convolution
from gcomp.kernel.ir import KernelModule
from gcomp.schedule.gpu.convolution import library
from gcomp.schedule.gpu.convolution.choice import list_configs
from gcomp.schedule.gpu.convolution.config import Config
from gcomp.schedule.gpu.convolution.filter_kernel import FilterKernel
from gcomp.schedule.gpu.convolution.form import GemmForm
from gcomp.schedule.gpu.convolution.grids import GridIndexer
from gcomp.schedule.gpu.convolution.patches import Patches
from gcomp.schedule.gpu.convolution.target_kernel import TargetKernel
from gcomp.schedule.gpu.target import GpuTarget
from gcomp.schedule.module_builder import ModuleBuilder

__all__ = ["build_module", "list_configs"]


def build_module(conv: Convolution, target: GpuTarget, config: Config) -> KernelModule:
    grids, patches = GridIndexer(ModuleBuilder(conv), conv), None
    for operand, tiling in zip(conv.outputs, config.tilings, strict=True):
        if tiling is None:
            (library.emit_target if operand == "target" else library.emit_filter_gradient)(grids, target)
            continue
        if patches is None:
            form = GemmForm(conv, config.dense, target.dtype)
            patches = Patches(grids, form, dict(zip(conv.outputs, config.tilings)).get("target"))
            patches.emit_copy()
        (TargetKernel if operand == "target" else FilterKernel)(patches, tiling, target).emit()
    return grids.module.kernel_module
