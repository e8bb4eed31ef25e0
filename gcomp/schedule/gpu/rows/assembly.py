"""Assembles the kernels of a row-wise op's stages, with their workspaces and the host loops over chunks."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, count, pairwise
from typing import Any, cast

from gcomp.algebra.rowwise import RowwiseOp
from gcomp.kernel import ir
from gcomp.kernel.builder import KernelBuilder
from gcomp.kernel.ir import Value
from gcomp.schedule.cost import get_element_bytes
from gcomp.schedule.gpu.indexing import narrow
from gcomp.schedule.gpu.rows.context import Context, Window, Workspace
from gcomp.schedule.gpu.rows.outputs import Destination, OutputAllocator
from gcomp.schedule.gpu.rows.product_program import ProductProgram, SplitBuffers, emit_split
from gcomp.schedule.gpu.rows.product_tasks import ProductTask, create_product_tasks
from gcomp.schedule.gpu.rows.products import Products
from gcomp.schedule.gpu.rows.segments import Segments
from gcomp.schedule.gpu.rows.stages import Stage, build_stages
from gcomp.schedule.gpu.rows.task import MAX_KERNEL_STATEMENTS, Config, ProductTiling, Task
from gcomp.schedule.gpu.rows.traversals import Slices, Tiles, count_slices
from gcomp.schedule.gpu.rows.vector_program import VectorProgram
from gcomp.schedule.gpu.rows.vector_tasks import VectorTask, VectorTiler
from gcomp.schedule.gpu.target import GpuTarget
from gcomp.schedule.module_builder import ModuleBuilder

_WORKSPACE_MODULE = "gcomp.jit.workspace"


class ModuleAssembler:
    def __init__(self, op: RowwiseOp, target: GpuTarget, config: Config) -> None:
        self.op, self.target, self.config = op, target, config
        self.operands, self.projections, self.stages = build_stages(op)
        self.module = ModuleBuilder(op)
        self.kernel_module, self.row_count = self.module.kernel_module, self.module.sizes["rows"]
        self.kernel_indices = count()
        self.stage_tasks = [*map(self._create_stage_tasks, self.stages)]
        self.projection_tasks = {
            tensor: self._create_product_tasks(projection.products, config.projection)
            for tensor, projection in self.projections.items()
        }
        groups = [*(group for pair in self.stage_tasks for group in pair), *self.projection_tasks.values()]
        tasks = [task for group in groups for task in group]
        self.slice_count = count_slices(self.row_count, tasks, "shared", target)
        widths = {n: operand.width for n, operand in enumerate(self.operands) if n >= len(op.inputs)}
        self.outputs = OutputAllocator(self.module, widths, tasks, self.slice_count)
        self.workspaces: dict[int, Workspace] = {}
        # For each projection, 1 where its workspace already holds the products of all rows.
        self.is_filled: dict[int, Value] = {}

    def build_module(self) -> ir.KernelModule:
        self._emit_stage(0, Window(ir.lift(0), self.row_count, self.row_count))
        if len(self.stages) > 1:
            chunk_size = self._compute_chunk_size()
            self._allocate_workspaces(chunk_size)
            for index, stage in enumerate(self.stages[1:], 1):
                loop = ir.HostLoop(ir.size("chunk_start"), self.row_count, chunk_size)
                stop = ir.evaluate_on_host(ir.minimum(loop.counter + chunk_size, self.row_count))
                previous_steps, self.kernel_module.steps = self.kernel_module.steps, loop.steps
                self._emit_stage(index, Window(loop.counter, stop, chunk_size, stage.sort_index))
                self.kernel_module.steps = [*previous_steps, loop]
        self.kernel_module.steps += self.outputs.reductions
        return self.kernel_module

    def _create_stage_tasks(self, stage: Stage) -> tuple[Sequence[Task], Sequence[Task]]:
        """Return the vector tasks, and the product tasks that follow them."""
        tasks: list[Task] = []
        for access, loops in stage.passes.items():
            tasks += VectorTiler(access, self.operands, self.target, self.config).create_tasks(loops)
        radial_tiling = None if stage is self.stages[0] else self.config.row_gradient
        return tasks, self._create_product_tasks(stage.products, radial_tiling)

    def _create_product_tasks(self, products: Products, radial: ProductTiling | None) -> list[ProductTask]:
        """`radial` is the tiling of per-row results if the op is over a graph."""
        tilings = self.config.product, replace(self.config.product, warps=4)
        if radial and self.op.index_count:
            tilings = radial, self.config.matrix_gradient
        return list(create_product_tasks(products, self.target, *tilings))

    def _compute_chunk_size(self) -> Value:
        """Divide the rows evenly into the fewest chunks whose workspaces fit the limit."""
        widths = [self.operands[n].width for stage in self.stages if (n := stage.output_workspace)]
        column_count = sum(self.operands[n].width for n in self.projections) + max(widths, default=0)
        limit = ir.size("workspace_limit")
        self.kernel_module.steps.append(
            ir.LibraryCall(f"{_WORKSPACE_MODULE}.get_workspace_limit", (), (limit,))
        )
        row_bytes = column_count * get_element_bytes("data", self.target.dtype)
        for tasks in self.projection_tasks.values():
            operands = filter(None, {task.presplit_operand for task in tasks})
            row_bytes += sum(4 * extent + 4 for *_, extent in operands)  # two float16 parts and a magnitude
        capacity = ir.maximum(limit // row_bytes, 1)
        return ir.evaluate_on_host(ir.ceil_div(self.row_count, ir.ceil_div(self.row_count, capacity)))

    def _allocate_workspaces(self, chunk_size: Value) -> None:
        for tensor in range(len(self.op.tensors), len(self.operands)):
            buffer = self.module.allocate("workspace", "data", (chunk_size, self.operands[tensor].width))
            self.outputs.destinations[tensor] = Destination(buffer, chunk_size, self.operands[tensor].width)
            self.workspaces[tensor] = Workspace(buffer)
        for tensor, (rows, matrix, products) in self.projections.items():
            buffer, is_saved = self.workspaces[tensor].buffer, ir.lift(0)
            class_index = self.operands[rows].class_index
            if self.op.index_count:
                is_saved = ir.size(f"is_saved{tensor}")
                layout = _hash_layout(products, is_by_class=class_index is not None)
                arguments = (buffer, self.module.inputs[rows], self.module.inputs[matrix], layout)
                function = f"{_WORKSPACE_MODULE}.reuse_projection"
                self.kernel_module.steps.append(ir.LibraryCall(function, arguments, (buffer, is_saved)))
            is_whole = ir.evaluate_on_host(ir.select(chunk_size < self.row_count, is_saved, 1))
            self.workspaces[tensor] = Workspace(buffer, is_whole, class_index)
            self.is_filled[tensor] = is_saved

    def _emit_stage(self, index: int, window: Window) -> None:
        context = Context(self.module, self.target, self.operands, self.workspaces, self.outputs, window)
        for tensor in self.stages[index].input_workspaces:
            first_step, workspace = len(self.kernel_module.steps), self.workspaces[tensor]
            self._emit_tasks(replace(context, projection=workspace), self.projection_tasks[tensor])
            for kernel in cast(list[ir.Kernel], self.kernel_module.steps[first_step:]):
                kernel.programs = ir.select(self.is_filled[tensor] > 0, 0, kernel.programs)
            self.is_filled[tensor] = cast(Value, workspace.is_whole)
        for tasks in self.stage_tasks[index]:
            self._emit_tasks(context, tasks)

    def _emit_tasks(self, context: Context, tasks: Sequence[Task]) -> None:
        indices = sorted({task.access for task in tasks if isinstance(task.access, int)})
        segments = {k: Segments(context, k, tasks) for k in indices}
        split_once = cache(lambda operand: emit_split(context, self._create_role("split"), *operand))
        presplit = {
            task: split_once(task.presplit_operand)
            for task in tasks
            if isinstance(task, ProductTask) and task.presplit_operand
        }
        for branches in _group_into_kernels(tasks):
            traversal: Tiles | Slices | Segments = Tiles(context)
            if isinstance(access := branches[0].access, int):
                traversal = segments[access]
            elif access == "shared":
                traversal = Slices(context, self.slice_count, branches)
            elif branches[0].is_persistent:
                slice_count = count_slices(context.window.row_count, branches, "row", self.target)
                traversal = Slices(context, slice_count, branches)
            self._emit_kernel(context, traversal, branches, presplit)
        for each in segments.values():
            for tensor in each.tails:
                each.emit_finish(tensor)

    def _emit_kernel(
        self, context: Context, traversal: Any, tasks: Sequence[Task], presplit: dict[Any, SplitBuffers]
    ) -> None:
        """The programs of a task are consecutive, so that the columns that it gathers stay in the cache."""
        counts = (traversal.count_units(task) * task.instance_count for task in tasks)
        bounds = [*map(ir.evaluate_on_host, accumulate(counts, initial=ir.lift(0)))]
        kind = "product_" * isinstance(tasks[0], ProductTask) + type(traversal).__name__.lower()
        options = {"num_warps": tasks[0].tile.warps, "num_stages": tasks[0].stages}
        options["maxnreg"] = max(task.max_registers for task in tasks)
        builder = KernelBuilder(self.kernel_module, self._create_role(kind), bounds[-1], **options)
        for task, (start, stop) in zip(tasks, pairwise(map(narrow, bounds))):
            with builder.if_then((start <= builder.program) & (builder.program < stop)):
                index = narrow(builder.program - start)
                unit, instance = index // task.instance_count, index % task.instance_count
                if isinstance(task, ProductTask):
                    traversal.emit(ProductProgram(context, builder, task, instance, presplit.get(task)), unit)
                else:
                    traversal.emit(VectorProgram(context, builder, cast(VectorTask, task), instance), unit)

    def _create_role(self, kind: str) -> str:
        return f"{kind}{next(self.kernel_indices)}"


def _hash_layout(products: Products, is_by_class: bool) -> str:
    """Identify the contents of a workspace, independently of how its op numbers the operands."""
    columns = [(r[1:], [(t.left[1:], t.right[1:], t[3:]) for t in terms]) for r, terms in products.items()]
    return hashlib.sha256(repr((columns, is_by_class)).encode()).hexdigest()[:16]


def _group_into_kernels(tasks: Sequence[Task]) -> Iterator[list[Task]]:
    """Tasks with the same traversal and warp count share a kernel, up to `MAX_KERNEL_STATEMENTS`."""
    kernels: dict[tuple[Any, ...], list[Task]] = defaultdict(list)
    for task in tasks:
        branches = kernels[task.access, task.tile.warps, task.is_persistent]
        if branches and sum(each.statement_count for each in (*branches, task)) > MAX_KERNEL_STATEMENTS:
            yield branches.copy()
            branches.clear()
        branches.append(task)
    yield from kernels.values()
