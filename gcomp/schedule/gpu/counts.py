"""Counts what the kernels of a module execute, from the kernel IR alone."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import inf, log2, prod
from typing import NamedTuple

from gcomp.algebra.operation import Operation
from gcomp.algebra.rowwise import OperandSpec
from gcomp.kernel import ir
from gcomp.schedule.cost import get_element_bytes
from gcomp.schedule.gpu.indexing import VECTOR_BYTES
from gcomp.schedule.gpu.target import GpuTarget
from gcomp.schedule.trip_counts import Contents, TripCounts
from gcomp.support.limits import WORKSPACE_BYTES

# Instructions for one element. Any other op takes one.
_INSTRUCTIONS = {"exp": 3, "div": 4, "sqrt": 10, "log": 20, "erf": 25, "floordiv": 6, "mod": 6}
_FREE_OPS = ("constant", "size", "host", "counter", "state", "broadcast", "narrow", "abs")
_NO_FLOP_OPS = (*_FREE_OPS, "load", "cast", "mask_bits")
# The multiply-adds of one `mma` instruction, and the rows from which a warp group's `wgmma` replaces it.
_MMA_SIZE, _WGMMA_ROWS = 16 * 8 * 8, 64


class KernelCounts(NamedTuple):
    """Totals over all launches of a kernel in one call, with its padding and its masked lanes.

    flops               a multiply-add is two, and a float32 product that is split in three counts once
    tensor_flops        on the tensor cores, in TF32 or the equivalent in time
    memory_bytes        each buffer once for each launch, or less if the kernel touches only a part
    cache_bytes         every load and store
    instructions        for a warp; an estimate of the compiled code's
    barriers            how often a program's warps exchange a block through shared memory
    """

    launches: int = 0
    programs: int = 0
    flops: int = 0
    tensor_flops: int = 0
    memory_bytes: int = 0
    cache_bytes: int = 0
    instructions: int = 0
    barriers: int = 0


def count_kernels(
    operation: Operation, module: ir.KernelModule, sizes: Sequence[int], target: GpuTarget
) -> dict[ir.Kernel, KernelCounts]:
    """Assume sorted indices with equal segments, and two rows in each class of a class index.

    Also assume the default workspace limit, and no radial weights that an earlier call has saved.
    """
    shapes = operation.shapes(sizes)[: len(operation.inputs)]
    lengths: dict[ir.Buffer, float] = defaultdict(lambda: inf, zip(module.arguments, map(prod, shapes)))
    contents: dict[ir.Buffer, Contents] = {}
    class_indices = {spec.class_index for spec in operation.inputs if isinstance(spec, OperandSpec)}
    for index, target_count in enumerate(sizes[1 : 1 + operation.index_count]):
        buffers = module.arguments[len(shapes) + 3 * index :]
        lengths.update(zip(buffers, (sizes[0], sizes[0], target_count + 1)))
        segment_count = (sizes[0] + 1) // 2 if index in class_indices else target_count
        contents.update(zip(buffers, _build_uniform_index(sizes[0], segment_count)))
    named_sizes = defaultdict(int, zip(operation.size_names, sizes), workspace_limit=WORKSPACE_BYTES)
    host = TripCounts(named_sizes, contents)
    for buffer in module.allocations:
        if buffer.shape is not None:
            lengths[buffer] = prod(map(host.evaluate_size, buffer.shape))
    totals = {kernel: Counter[str]() for kernel in module.kernels}
    for kernel in _iterate_launches(module.steps, host, named_sizes):
        totals[kernel].update(_KernelCounter(kernel, target).count_launch(host, lengths))
    return {kernel: KernelCounts(**{k: round(n) for k, n in totals[kernel].items()}) for kernel in totals}


def _build_uniform_index(row_count: int, target_count: int) -> tuple[Contents, Contents, Contents]:
    """Return the index, its order and its starts."""
    return (
        (lambda row: row * target_count // row_count),
        (lambda row: row),
        (lambda target: -(-target * row_count // target_count)),
    )


def _iterate_launches(
    steps: Sequence[ir.Step], host: TripCounts, sizes: dict[str, int]
) -> Iterator[ir.Kernel]:
    """Yield each kernel as often as it is launched, while `sizes` has the counters of the host's loops."""
    for step in steps:
        if isinstance(step, ir.Kernel) and host.evaluate_size(step.programs):
            yield step
        elif isinstance(step, ir.HostLoop):
            for start in range(0, host.evaluate_size(step.stop), host.evaluate_size(step.step)):
                sizes[step.counter.data] = start
                yield from _iterate_launches(step.steps, host, sizes)


class _KernelCounter:
    def __init__(self, kernel: ir.Kernel, target: GpuTarget) -> None:
        self.kernel, self.target, self.warp_count = kernel, target, kernel.options.get("num_warps", 4)
        self.totals: dict[str, float] = defaultdict(float)
        self.accesses: Counter[ir.Buffer] = Counter()

    def count_launch(self, host: TripCounts, lengths: Mapping[ir.Buffer, float]) -> dict[str, float]:
        programs = host.programs(self.kernel)
        self.totals.update(launches=1, programs=programs.count)
        self.count_body(self.kernel.body, programs, set())
        for buffer, count in self.accesses.items():
            item_bytes = get_element_bytes(buffer.element, self.target.dtype)
            self.totals["memory_bytes"] += min(count, lengths[buffer]) * item_bytes
            self.totals["cache_bytes"] += count * item_bytes
        return self.totals

    def count_body(self, body: list[ir.Statement], trips: TripCounts, seen: set[object]) -> None:
        for statement in body:
            match statement:
                case ir.Define(value):
                    self.count_values([value], trips.count, seen)
                case ir.Assign(_, value):
                    self.count_values([value], trips.count, seen)
                    trips = trips.after_assignment(statement)
                case ir.Store(buffer, offset, value, _):
                    self.count_values([offset, value], trips.count, seen)
                    self.count_access(buffer, offset, trips.count)
                case ir.Loop(body=inner):
                    self.count_body(inner, trips.enter_loop(statement), set(seen))
                case ir.If(condition, inner):
                    self.count_body(inner, trips.enter_branch(condition), set(seen))
                    trips = trips.after_branch(statement)

    def count_values(self, roots: list[ir.Value], trip_count: int, seen: set[object]) -> None:
        for value in ir.walk(roots, seen):
            seen.add(value)
            source = value.args[0] if value.op in ("sum", "reduce_max") else value
            if value.op == "load":
                self.count_access(value.data, value, trip_count)
            elif value.op == "dot":
                self.count_dot(value, trip_count, seen)
            elif value.op not in _FREE_OPS:
                self.count_instructions(self.estimate_instructions(value, source), trip_count)
                is_exchange = source is not value and value.data != 1
                self.totals["barriers"] += trip_count * (is_exchange and self.warp_count > 1)
            if value.kind == "real" and value.op not in (*_NO_FLOP_OPS, "dot"):
                self.totals["flops"] += trip_count * prod(source.shape)

    def estimate_instructions(self, value: ir.Value, source: ir.Value) -> float:
        """Return the count for one thread. `source` is the operand of a reduction, or else `value`."""
        if source is not value:
            thread_count = min(self.target.warp_size, prod(source.shape) // prod(value.shape))
            return self.count_elements(source) + 2 * log2(thread_count) * self.count_elements(value)
        if value.op in ("add", "sub") and any(arg.op == "mul" for arg in value.args):
            return 0  # It is fused with the multiplication.
        if value.op == "add" and value.kind == "index" and value.args[1].op == "constant":
            return 0  # It becomes an immediate offset.
        is_wide = value.kind == "real" and self.target.double
        return self.count_elements(value) * _INSTRUCTIONS.get(value.op, 1) * (1 + is_wide)

    def count_access(self, buffer: ir.Buffer, block: ir.Value, trip_count: int) -> None:
        self.accesses[buffer] += trip_count * prod(block.shape)
        thread_bytes = self.count_elements(block) * get_element_bytes(buffer.element, self.target.dtype)
        self.count_instructions(-(-thread_bytes // VECTOR_BYTES), trip_count)

    def count_dot(self, dot: ir.Value, trip_count: int, seen: set[object]) -> None:
        size = prod(dot.shape) * dot.args[0].shape[1]
        self.totals["flops"] += 2 * size * trip_count / (3 if dot.data else 1)
        if self.target.precision == "ieee":
            self.totals["instructions"] += trip_count * size / self.target.warp_size
        else:
            is_half = dot.args[0].kind == "half" or self.target.precision == "half"
            self.totals["tensor_flops"] += 2 * size * trip_count / (1 + is_half)
            if dot.shape[0] < _WGMMA_ROWS or self.warp_count < 4:
                self.totals["instructions"] += trip_count * size / _MMA_SIZE
        for operand in dot.args[:2]:
            if (key := (operand, "staged")) not in seen:
                seen.add(key)
                self.totals["barriers"] += trip_count
                self.count_instructions(self.count_elements(operand), trip_count)

    def count_elements(self, value: ir.Value) -> int:
        """Return how many elements of `value` a thread holds."""
        return -(-prod(value.shape) // (self.warp_count * self.target.warp_size))

    def count_instructions(self, per_thread: float, trip_count: int) -> None:
        self.totals["instructions"] += per_thread * self.warp_count * trip_count
