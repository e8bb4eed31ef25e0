"""Runs a translated program, in the variant that suits the species and the edges of each call."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from gcomp.interop.modules.knots import TableBuilder
from gcomp.interop.modules.species import Species, count_mixed_matmuls
from gcomp.interop.modules.translator import EDGES, NODES, WEIGHT_SETS, Feature, Translator
from gcomp.interop.operands import Operand
from gcomp.program.ir import FLAG, IndexType, Program, SizeType, TensorType
from gcomp.program.passes import optimize_model
from gcomp.program.passes.cleanup import eliminate_dead_code
from gcomp.program.passes.specialization import resolve_flags
from gcomp.program.passes.tabulation import split_tables
from gcomp.program.storage import decode_program, encode_program
from gcomp.runtime.driver import Driver
from gcomp.runtime.graph import Graph
from gcomp.symbolic.types import FeatureType

# The names of inputs that are no arguments. The last two flags are formatted with
# `Species.matmul_count`, and `ONE_HOT_FLAG` holds only if that many species are known to be present.
SENDERS, RECEIVERS, SPECIES_ROWS = "senders", "receivers", "species_rows"
TABLE_FLAG, MATMUL_FLAG, ONE_HOT_FLAG = "has_tables", "has_{}_matmuls", "has_{}_species"


class _Function:
    """Runs `program` on inputs that are looked up by name."""

    def __init__(self, program: Program) -> None:
        program = optimize_model(program)
        inputs = [x for x in program.inputs if program.users[x] or x in program.outputs]
        self._driver = Driver(replace(program, inputs=tuple(inputs)))
        self._sizes = [x.name for x in inputs if isinstance(x.type, SizeType)]
        self._values = [(x.name, isinstance(x.type, IndexType)) for x in inputs if x.name not in self._sizes]

    def __call__(self, get_input: Callable[[str], Any]) -> list[torch.Tensor]:
        values: list[Any] = []
        for name, is_index in self._values:
            values += get_input(name) if is_index else [get_input(name)]
        return list(self._driver.run(values, [get_input(name) for name in self._sizes]))


class _Variants:
    """The specialisations of `program` for its input flags. All copies of a model share them."""

    def __init__(self, program: Program, default_matmul_count: int) -> None:
        self.program, self._default_matmul_count = program, default_matmul_count
        self._flag_names = [x.name for x in program.inputs if x.type == FLAG]
        self._functions: dict[tuple[str, ...], list[_Function]] = {}
        # Now, since Dynamo could not trace the passes
        self.get_functions([MATMUL_FLAG.format(default_matmul_count)])

    def get_functions(self, true_flags: list[str], cutoff: float | None = None) -> list[_Function]:
        """Return the function of the program, followed with `TABLE_FLAG` by the one that samples tables."""
        if (key := tuple([name for name in self._flag_names if name in true_flags])) not in self._functions:
            flags = {x: x.name in key for x in self.program.inputs if x.type == FLAG}
            program = eliminate_dead_code(resolve_flags(self.program, flags))
            programs = split_tables(program, cutoff) if TABLE_FLAG in key else [program]
            self._functions[key] = list(map(_Function, programs))
        return self._functions[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return _decode_variants, (encode_program(self.program), self._default_matmul_count)

    def __deepcopy__(self, memo: Any) -> "_Variants":
        return self


def _decode_variants(data: dict[str, Any], default_matmul_count: int) -> _Variants:
    return _Variants(decode_program(data), default_matmul_count)


class CompiledProgram:
    """Takes and returns tensors by name. It converts `outputs` to the `mul_ir` layout."""

    def __init__(self, translator: Translator, name: str, outputs: Mapping[str, Feature]) -> None:
        values = [translator.convert_layout(feature, None) for feature in outputs.values()]
        program = translator.build(name, values)
        self.output_names, self._loaders = list(outputs), translator.loaders
        self.attribute_count = translator.attribute_count
        self.variants = _Variants(program, count_mixed_matmuls(self.attribute_count))
        tensors = [x for x in program.inputs if isinstance(x.type, TensorType)]
        self.argument_shapes = {x.name: x.shape for x in tensors if x.name not in self._loaders}

    def list_operands(self, arguments: Mapping[str, Any], edge_index: Any) -> list[Operand]:
        operands = [Operand(name, arguments[name], shape) for name, shape in self.argument_shapes.items()]
        return [*operands, Operand("edge_index", edge_index, (2, EDGES), is_index=True)]

    def run(
        self,
        arguments: Mapping[str, torch.Tensor],
        graph: Graph | None = None,
        species: Species | None = None,
        tables: tuple[TableBuilder, torch.Tensor, *tuple[Any, ...]] | None = None,
    ) -> dict[str, torch.Tensor]:
        """`tables` holds the tables' builder, the edges' lengths and any function that classifies edges."""
        inputs: dict[str, Any] = {name: arguments[name] for name in self.argument_shapes}
        dtype = next(iter(inputs.values())).dtype
        for name, (rows, _) in self.argument_shapes.items():
            inputs[str(rows)] = inputs[name].shape[0]
        if graph:
            inputs.update({SENDERS: graph.senders, RECEIVERS: graph.receivers})
            inputs.update({NODES: graph.num_nodes, EDGES: graph.num_edges})
        if species:
            inputs.update({SPECIES_ROWS: species.rows, WEIGHT_SETS: species.rows.targets})
        patterns = [MATMUL_FLAG, ONE_HOT_FLAG] if species and species.present is not None else [MATMUL_FLAG]
        flags = [pattern.format(species.matmul_count if species else 0) for pattern in patterns]

        def get_input(name: str, dtype: torch.dtype = dtype) -> Any:
            return inputs[name] if name in inputs else self._loaders[name](dtype, species)  # type: ignore[arg-type]

        def sample_networks(knots: dict[str, Any]) -> list[torch.Tensor]:
            _, sample = self.variants.get_functions([*flags, TABLE_FLAG], builder.constant_length)
            return sample(lambda name: knots[name] if name in knots else get_input(name, torch.float64))

        table_inputs = None
        if tables:
            builder, lengths, *classifiers = tables
            inputs.update(table_inputs := builder.build_tables(lengths, sample_networks, *classifiers))
        function = self.variants.get_functions([*flags, TABLE_FLAG] if table_inputs else flags)[0]
        return dict(zip(self.output_names, function(get_input)))


def compile_node_function(
    translate: Callable[[Translator, Any, Feature], Feature],
    module: Any,
    width: int,
    input_type: FeatureType | None = None,
    keeps_layout: bool = False,
) -> CompiledProgram:
    """Compile the translation of `module`, from the argument `x` to the output `y`. `x` has the `ir_mul`
    layout of `input_type`, if that is given. With `keeps_layout`, `y` stays in `ir_mul` too."""
    translator = Translator()
    y = translate(translator, module, Feature(translator.read_entry("x", NODES, width).value, input_type))
    return CompiledProgram(translator, type(module).__name__, {"y": Feature(y.value) if keeps_layout else y})
