"""The filter and its gradient as the matrices of a layout, with one copy for each slice and pass."""

from gcomp.kernel.ir import Value
from gcomp.schedule.cpu.builder import CpuKernelBuilder, Scratch, count_programs
from gcomp.schedule.cpu.convolution.grids import GridBuilder
from gcomp.schedule.cpu.convolution.layout import Layout
from gcomp.schedule.cpu.matmul import get_folded_shape, get_packed_pitch, pack_folded
from gcomp.schedule.filters import LaunchConfig, TileLayout, pack_filter

# The instructions that the filter transform takes for each vector of weights.
_TRANSFORM_WORK = 32
_MAX_UNROLL = 8


def get_filter_launch(layout: Layout) -> LaunchConfig:
    conv, target = layout.conv, layout.target
    work = conv.weights * conv.source.fields * target.count_vectors(conv.group_fields[1]) * _TRANSFORM_WORK
    # Several vectors share the lookup of each term.
    vector_count = target.count_vectors(conv.group_fields[0 if conv.swapped_filter else 1])
    unroll = max(n for n in range(1, _MAX_UNROLL + 1) if vector_count % n == 0)
    return LaunchConfig(unroll * target.lanes, count_programs(work))


def allocate_matrices(
    builder: GridBuilder, transposed: bool, zeroed: bool, programs: Value | None = None
) -> tuple[Scratch, TileLayout]:
    """Allocate each product's `[depth, width]` matrix, or its transpose, padded to full vectors on both axes.
    Also return the positions of the form's blocks in them."""

    def orient(row: int, column: int) -> tuple[int, int]:
        return (column, row) if transposed else (row, column)

    def get_group_start(group: Value, pitch: Value) -> Value:
        diagonal = group % groups_per_slice * (group_rows * pitch + group_columns)
        return group // groups_per_slice * (layout.pass_count * scratch.size) + diagonal

    layout, target = builder.layout, builder.target
    groups_per_slice = layout.conv.groups // layout.slice_count
    group_rows, group_columns = orient(*layout.conv.group_fields)
    sides = {index: orient(depth, width) for index, (_, depth, width) in layout.shapes.items()}
    shapes = {n: (target.pad(rows), get_packed_pitch(target, width)) for n, (rows, width) in sides.items()}
    copies = layout.slice_count * layout.pass_count
    scratch = Scratch(builder.module, shapes, programs, zeroed=zeroed, copies=copies)
    matrices, offsets, pitches = scratch.get_matrices(), [], []
    for pass_index, product, patch_slot, target_slot in layout.locate_blocks():
        origin = matrices[product].at(*orient(patch_slot * layout.fields[0], target_slot * layout.fields[1]))
        offsets.append(pass_index * scratch.size + origin.data)
        pitches.append(matrices[product].row_stride)
    tiles = TileLayout(scratch.buffer, offsets, pitches, transposed, get_group_start)
    if programs is not None:
        tiles = tiles._replace(partial_count=programs, partial_stride=scratch.stride)
    return scratch, tiles


def pack_weights(builder: GridBuilder) -> Scratch:
    """Add the kernels that compute the right operands of the matmuls that produce a grid."""
    layout, conv, target, shapes = builder.layout, builder.conv, builder.target, builder.layout.weight_shapes
    is_padded = any(side % target.lanes for shape in shapes.values() for side in shape[:2])
    is_block_diagonal = layout.slice_count < conv.groups
    # Blocks are computed in the filter's orientation, because transposing whole matrices is much cheaper.
    plain, tiles = allocate_matrices(builder, conv.swapped_filter, zeroed=is_padded or is_block_diagonal)
    pack_filter(builder.operands, conv, layout.form, tiles, get_filter_launch(layout))
    needs_transpose = conv.swapped_filter != ("source" in layout.outputs)
    if not needs_transpose and all(fold == 1 for _, _, fold in shapes.values()):
        return plain
    copies = layout.slice_count * layout.pass_count
    folded_shapes = {index: get_folded_shape(target, *shape) for index, shape in shapes.items()}
    folded = Scratch(builder.module, folded_shapes, copies=copies)
    packer = CpuKernelBuilder(builder.module, target, "fold", copies)
    for index, matrix in plain.get_matrices(copy=packer.program).items():
        source = matrix.transpose() if needs_transpose else matrix
        pack_folded(packer, source, folded.get_matrices(copy=packer.program)[index], *shapes[index])
    return folded
