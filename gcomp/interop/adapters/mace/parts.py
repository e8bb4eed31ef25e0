"""The adapters of MACE's blocks, for a model that does not run as one program."""

from collections.abc import Callable
from typing import Any

import torch

from gcomp.interop.adapter import Adapter, Random
from gcomp.interop.adapters.mace import blocks, lora
from gcomp.interop.adapters.mace.blocks import is_residual
from gcomp.interop.adapters.mace.edges import EdgeFeatures, read_edge_features
from gcomp.interop.modules.compiled import CompiledProgram, compile_node_function
from gcomp.interop.modules.contraction import CONTRACTION_TOLERANCE, translate_contraction
from gcomp.interop.modules.convolution import CHECK_NODE_COUNT, create_graph, draw_check_arguments
from gcomp.interop.modules.species import create_check_attributes, find_species
from gcomp.interop.modules.translator import EDGES, NODES, Feature, Translator
from gcomp.interop.operands import Operand
from gcomp.nn.base import parse_feature_type
from gcomp.support.torch_internals import has_module_hooks

_TENSOR_ARGUMENT_COUNT = 6


class BlockAdapter(Adapter):
    variable_attributes = ("avg_num_neighbors", *lora.VARIABLE_ATTRIBUTES)
    wrapper_paths = lora.WRAPPERS


class InteractionAdapter(BlockAdapter):
    """The host's ghost exchange runs between its programs."""

    def __init__(self, module: Any, tabulate: bool) -> None:
        super().__init__(module, tabulate)
        self.width = width = module.linear_up.irreps_in.dim
        message_type = parse_feature_type(module.irreps_out)
        self.linear = compile_node_function(lora.translate_linear, module.linear_up, width, keeps_layout=True)
        self.convolutions = [self._compile_convolution(has_envelope) for has_envelope in (False, True)]
        skip = (self.width,) if is_residual(module) else (message_type.dim, message_type, True)
        self.skip = compile_node_function(blocks.translate_skip, module, *skip)
        self.channel_count = message_type.summands[0].multiplicity
        self.attribute_count = module.node_attrs_irreps.dim

    def _compile_convolution(self, has_envelope: bool) -> CompiledProgram:
        translator, block = Translator(), self.module
        hidden_type = parse_feature_type(block.linear_up.irreps_out)
        x = Feature(translator.read_entry("x", NODES, hidden_type.dim).value, hidden_type)
        harmonics = translator.read_entry("edge_attrs", EDGES, block.conv_tp.irreps_in2.dim)
        edges = EdgeFeatures(harmonics, *read_edge_features(translator, block, has_envelope))
        y = blocks.translate_messages(translator, block, x, edges)
        return CompiledProgram(translator, "messages", {"y": Feature(y.value)})

    def list_operands(
        self,
        node_attrs: Any,
        node_feats: Any,
        edge_attrs: Any,
        edge_feats: Any,
        edge_index: Any,
        cutoff: Any = None,
        *positional_options: Any,
        **options: Any,
    ) -> list[Operand]:
        arguments = {"x": None, "edge_attrs": edge_attrs, "edge_feats": edge_feats, "cutoff": cutoff}
        attribute_rows = NODES if options.get("lammps_class") is None else "local nodes"
        return [
            Operand("node_feats", node_feats, (NODES, self.width)),
            Operand("node_attrs", node_attrs, (attribute_rows, self.attribute_count)),
            *self.convolutions[cutoff is not None].list_operands(arguments, edge_index)[1:],
        ]

    def find_fallback_reason(self, *args: Any, **kwargs: Any) -> str | None:
        # Their order differs between the blocks.
        return "its LAMMPS arguments were positional" if len(args) > _TENSOR_ARGUMENT_COUNT else None

    def __call__(
        self,
        node_attrs: torch.Tensor,
        node_feats: torch.Tensor,
        edge_attrs: torch.Tensor,
        edge_feats: torch.Tensor,
        edge_index: torch.Tensor,
        cutoff: Any = None,
        *,
        lammps_class: Any = None,
        lammps_natoms: tuple[int, int] = (0, 0),
        first_layer: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        def select_local(rows: torch.Tensor) -> torch.Tensor:
            return rows if lammps_class is None else rows[: lammps_natoms[0]]

        def exchange_ghosts(rows: torch.Tensor) -> torch.Tensor:
            return module.handle_lammps(rows, lammps_class, lammps_natoms, first_layer)

        module, species = self.module, None
        x = self.linear.run({"x": node_feats})["y"]
        if blocks.is_nonlinear(module):  # one exchange, as in the host
            x, attributes = exchange_ghosts(torch.cat([x, node_attrs], 1)).tensor_split([x.shape[1]], 1)
            species = find_species(attributes)
        else:
            x = exchange_ghosts(x)
        arguments = {"x": x, "edge_attrs": edge_attrs, "edge_feats": edge_feats, "cutoff": cutoff}
        graph = create_graph(edge_index, x.shape[0])
        message = select_local(self.convolutions[cutoff is not None].run(arguments, graph, species)["y"])
        x = select_local(node_feats) if is_residual(module) else message
        skip = self.skip.run({"x": x}, species=find_species(select_local(node_attrs)))["y"]
        # A view with the host's axes, which the product block transposes back without a copy
        message = (message if is_residual(module) else skip).unflatten(1, (-1, self.channel_count)).mT
        return message.contiguous() if has_module_hooks(module) else message, skip if is_residual(
            module
        ) else None

    def run_self_check(self, call: Callable[..., Any], random: Random) -> Any:
        arguments, edge_index = draw_check_arguments(self.convolutions[True], random)
        x = random(CHECK_NODE_COUNT, self.width)
        attributes = create_check_attributes(CHECK_NODE_COUNT, self.attribute_count, x)
        edges = arguments["edge_attrs"], arguments["edge_feats"], edge_index, arguments["cutoff"]
        return call(attributes, x, *edges)


class ContractionAdapter(BlockAdapter):
    """Takes `[nodes, channels, components]`, the transpose of the `ir_mul` layout."""

    tolerance = CONTRACTION_TOLERANCE

    def __init__(self, module: Any, tabulate: bool) -> None:
        super().__init__(module, tabulate)
        is_block = hasattr(module, "symmetric_contractions")
        source = parse_feature_type((module.symmetric_contractions if is_block else module).irreps_in)
        translate = blocks.translate_product if is_block else translate_contraction
        self.program = compile_node_function(translate, module, source.dim, source)
        self.row_shape = (count := source.summands[0].multiplicity), source.dim // count

    def list_operands(self, x: Any, y: Any) -> list[Operand]:
        attributes = [Operand("y", y, (NODES, count))] if (count := self.program.attribute_count) else []
        return [Operand("x", x, (NODES, *self.row_shape)), *attributes]

    def __call__(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        species = find_species(y) if self.program.attribute_count else None
        return self.program.run({"x": x.mT.flatten(1)}, species=species)["y"]

    def draw_arguments(self, random: Random) -> tuple[torch.Tensor, torch.Tensor]:
        x = random(CHECK_NODE_COUNT, *self.row_shape)
        return x, create_check_attributes(CHECK_NODE_COUNT, self.program.attribute_count or 1, x)

    def run_self_check(self, call: Callable[..., Any], random: Random) -> Any:
        return call(*self.draw_arguments(random))


class ProductBasisAdapter(ContractionAdapter):
    def list_operands(self, node_feats: Any, sc: Any, node_attrs: Any) -> list[Operand]:  # type: ignore[override]
        return super().list_operands(node_feats, node_attrs)

    def __call__(self, node_feats: Any, sc: Any, node_attrs: Any) -> torch.Tensor:  # type: ignore[override]
        x = super().__call__(node_feats, node_attrs)
        return x + sc if self.module.use_sc and sc is not None else x

    def run_self_check(self, call: Callable[..., Any], random: Random) -> Any:
        x, attributes = self.draw_arguments(random)
        return call(x, random(CHECK_NODE_COUNT, self.module.linear.irreps_out.dim), attributes)
