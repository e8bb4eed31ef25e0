"""Estimates the registers and the shared memory of a tiling. The constants are fitted to compiled kernels."""

from typing import NamedTuple

from gcomp.algebra.convolution import Operand
from gcomp.schedule.cost import get_element_bytes
from gcomp.schedule.gpu.convolution.config import Tiling
from gcomp.schedule.gpu.convolution.form import GemmForm, OrbitClass
from gcomp.schedule.gpu.splits import count_parts
from gcomp.schedule.gpu.target import GpuTarget

# How many of a thread's 255 registers its tiles may take, and how many each further loop takes.
_TILE_REGISTERS = 216
_REGISTERS_PER_LOOP = 8
# A pipelined load keeps its address and the next.
_ADDRESS_BYTES = 16
# The filter kernel's pipelined table of patch rows.
_INDEX_BUFFER_BYTES = 1024
# Blackwell keeps a dot's accumulator and left operand in 512 columns of tensor memory, each 128 rows high.
_TENSOR_MEMORY_ELEMENTS = 512 * 128
_TENSOR_MEMORY_CHIPS = ("100", "101", "103", "110")


class ResourceUsage(NamedTuple):
    """A tiling with negative `spare_registers` may spill. One that does not fit the chip cannot run."""

    spare_registers: float
    fits_chip: bool


class _LoopTiles(NamedTuple):
    """The tiles of one iteration of a kernel's main loop. Sizes are in elements."""

    accumulator_count: int
    accumulator_size: int
    matmul_count: int
    members_size: int
    transformed_size: int
    right_operands_size: int


def estimate_resources(form: GemmForm, operand: Operand, tiling: Tiling, target: GpuTarget) -> ResourceUsage:
    loops = [_count_tiles(form, c, operand, tiling) for c in form.list_classes(tiling.pass_count)]
    live_bytes = max(_count_register_bytes(loop, form, operand, tiling, target) for loop in loops)
    spare_registers = _TILE_REGISTERS - live_bytes / 4 / (tiling.warps * target.warp_size)
    if operand == "target":
        spare_registers -= _REGISTERS_PER_LOOP * (len(loops) - 1)
    fits_chip = all(_count_shared_bytes(loop, tiling, target) <= target.shared_memory for loop in loops)
    if target.arch in _TENSOR_MEMORY_CHIPS:
        fits_chip &= all(_count_tensor_memory(loop, target) <= _TENSOR_MEMORY_ELEMENTS for loop in loops)
    return ResourceUsage(spare_registers, fits_chip)


def _count_tiles(form: GemmForm, orbit_class: OrbitClass, operand: Operand, tiling: Tiling) -> _LoopTiles:
    matmuls, matrix_count = form.list_matmuls(orbit_class), len(form.list_matrices(orbit_class))
    patch_size, matrix_size = tiling.pixels * tiling.columns, tiling.columns * tiling.fields
    grid_size = tiling.pixels * tiling.fields
    if operand == "target":
        accumulators, right_size = (len(form.target_modes), grid_size), matrix_count * matrix_size
    else:
        accumulators, right_size = (matrix_count, matrix_size), len({o for _, _, o in matmuls}) * grid_size
    members_size, transformed_size = (len(n) * patch_size for n in (orbit_class.orbits[0], orbit_class.modes))
    return _LoopTiles(*accumulators, len(matmuls), members_size, transformed_size, right_size)


def _reads_shared_operands(tiling: Tiling, target: GpuTarget) -> bool:
    """Whether tensor cores read the right operands from shared memory, and not from each warp's registers."""
    is_capable = target.arch in ("90", *_TENSOR_MEMORY_CHIPS) and target.precision != "ieee"
    return is_capable and not tiling.transposed


def _count_register_bytes(
    loop: _LoopTiles, form: GemmForm, operand: Operand, tiling: Tiling, target: GpuTarget
) -> int:
    part_count = count_parts(target.precision)
    # Split products are summed in an accumulator of their own first.
    live_size = (loop.accumulator_count + part_count - 1) * loop.accumulator_size + loop.members_size
    if target.precision == "ieee":
        live_size += loop.members_size + loop.right_operands_size
    elif not _reads_shared_operands(tiling, target):
        # Each warp holds all of the right operand that it uses, and of the next.
        depth = tiling.columns if operand == "target" else tiling.pixels
        live_size += min(loop.matmul_count, 2) * part_count * depth * tiling.fields * tiling.warps
    if form.conv.epilogue:
        live_size = max(live_size, (loop.accumulator_count + 2) * loop.accumulator_size)
    # With a single field, each element is loaded from a separate address.
    address_bytes = loop.members_size * _ADDRESS_BYTES if operand == "filter" and form.pitch == 1 else 0
    return live_size * get_element_bytes("real", target.dtype) + address_bytes


def _count_shared_bytes(loop: _LoopTiles, tiling: Tiling, target: GpuTarget) -> int:
    buffer_count = max(tiling.stages - 1, 1)
    # An operand that tensor cores are reading occupies one more buffer.
    right_buffer_count = tiling.stages if _reads_shared_operands(tiling, target) else buffer_count
    right_size = right_buffer_count * count_parts(target.precision) * loop.right_operands_size
    size = buffer_count * loop.members_size + right_size
    return size * get_element_bytes("data", target.dtype) + _INDEX_BUFFER_BYTES


def _count_tensor_memory(loop: _LoopTiles, target: GpuTarget) -> int:
    part_count = count_parts(target.precision)
    accumulator_count = max((2 * part_count - 1) * loop.matmul_count, loop.accumulator_count + 1)
    return accumulator_count * loop.accumulator_size + part_count * loop.transformed_size
