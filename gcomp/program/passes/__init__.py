"""The passes, in the order in which they run. Each maps a program to an equivalent one."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

from gcomp.program.ir import Program, Value
from gcomp.program.passes.accumulation import fuse_accumulations
from gcomp.program.passes.cleanup import eliminate_common_subexpressions, eliminate_dead_code, remove_aliases
from gcomp.program.passes.complex_products import use_three_products
from gcomp.program.passes.dense import fold_dense_layers, split_concatenations
from gcomp.program.passes.edge_classes import attach_edge_classes
from gcomp.program.passes.environment import move_products_to_nodes, reassociate_environment_sums
from gcomp.program.passes.epilogues import fuse_epilogues
from gcomp.program.passes.folding import fold_linear_maps, fold_scales, hoist_over_gathers
from gcomp.program.passes.ghosts import insert_ghost_exchanges
from gcomp.program.passes.inlining import inline_indexed_ops, inline_rowwise_ops
from gcomp.program.passes.pairing import isolate_radial_networks, list_pairing_flags, pair_edges
from gcomp.program.passes.specialization import resolve_flags
from gcomp.program.passes.species import reassociate_species
from gcomp.program.passes.tabulation import tabulate_radial_networks
from gcomp.program.verifier import InvalidProgramError, verify_program

Pass = Callable[[Program], Program]

# Once for each model, before it is stored. These may add flags.
MODEL_PASSES: tuple[Pass, ...] = (
    eliminate_common_subexpressions,
    tabulate_radial_networks,
    hoist_over_gathers,
    isolate_radial_networks,
    eliminate_dead_code,
    move_products_to_nodes,
    split_concatenations,
    fold_dense_layers,
    reassociate_environment_sums,
    eliminate_dead_code,
    fold_scales,
    reassociate_species,
    attach_edge_classes,
    fold_linear_maps,
    use_three_products,
    eliminate_common_subexpressions,
    eliminate_dead_code,
)
# On each specialisation of a model before it is differentiated, and on each forward or backward program
# before it runs. These keep derivatives too.
FUSION_PASSES: tuple[Pass, ...] = (
    eliminate_common_subexpressions,
    eliminate_dead_code,
    hoist_over_gathers,
    eliminate_dead_code,
    inline_rowwise_ops,
    fuse_epilogues,
    inline_indexed_ops,
    fuse_accumulations,
)


def run_passes(program: Program, passes: Iterable[Pass]) -> Program:
    """With `GCOMP_VERIFY_PASSES=1`, as in the tests, the verifier runs after each pass."""
    for apply_pass in passes:
        program = apply_pass(program)
        if os.environ.get("GCOMP_VERIFY_PASSES"):
            try:
                verify_program(program)
            except InvalidProgramError as error:
                raise InvalidProgramError(f"after {apply_pass}: {error}") from None
    return program


def optimize_model(program: Program) -> Program:
    return run_passes(program, MODEL_PASSES)


def distribute_model(program: Program, flags: Mapping[Value, bool]) -> Program:
    """Return the program for calls with these flags on one domain of a graph."""
    insert = partial(insert_ghost_exchanges, has_pairs=bool(list_pairing_flags(program)))
    return run_passes(program, (partial(resolve_flags, flags=flags), eliminate_dead_code, insert))


def specialize_model(program: Program, flags: Mapping[Value, bool]) -> Program:
    """Return the fused program for calls with these flags. A flag that is not given is false."""
    return run_passes(program, (partial(resolve_flags, flags=flags), *FUSION_PASSES))


def lower_for_execution(program: Program, true_flags: Collection[Value] = ()) -> Program:
    """Return a program with the same results, which is never differentiated."""
    return run_passes(program, (partial(pair_edges, true_flags=true_flags), *FUSION_PASSES, remove_aliases))


def lower_for_inference(program: Program) -> Program:
    """Return what a model runs in eval mode without gradients, in float32 and without edge pairs."""
    return lower_for_execution(specialize_model(program, {}))
