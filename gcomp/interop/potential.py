"""The base classes of the adapters that run a whole potential as one program.

The host's own `forward` still runs, on a view of the model in which the program replaces the translated
modules. So the signature, the outputs and the code for forces, stress and batches remain the host's.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from gcomp.interop.adapter import (
    Adapter,
    ChildEntry,
    Random,
    UnsupportedError,
    get_class_path,
    iterate_descendants,
)
from gcomp.interop.intermediates import guard_intermediate
from gcomp.interop.modules.compiled import CompiledProgram
from gcomp.interop.modules.convolution import (
    CHECK_EDGE_COUNT,
    CHECK_NODE_COUNT,
    create_check_edges,
    create_graph,
)
from gcomp.interop.modules.knots import TableBuilder
from gcomp.interop.modules.species import Species
from gcomp.interop.modules.translator import NODES, Translator
from gcomp.interop.operands import Operand, find_operand_mismatch
from gcomp.interop.reports import format_fallbacks
from gcomp.runtime.graph import Graph
from gcomp.support.torch_internals import get_children

# The entry of the host's dictionary that holds a graph whose edges are already sorted
GRAPH_KEY = "gcomp_graph"
# About a tenth of the self-check's edges are longer than the cutoff.
_CHECK_VECTOR_SCALE = 0.7


class ModuleView:
    """Stands for `module` as the `self` of its `forward`, with other `attributes` and other children."""

    def __init__(self, module: Any, steps: Sequence[Any] = (), **attributes: Any) -> None:
        self._module, self._steps, self._attributes = module, steps, attributes

    def __iter__(self) -> Iterator[Any]:
        return iter(self._steps)

    def __getattr__(self, name: str) -> Any:
        return self._attributes[name] if name in self._attributes else getattr(self._module, name)


class PotentialAdapter(Adapter):
    is_potential = True
    program: CompiledProgram
    vectors_key = "vectors"
    tables: TableBuilder | None = None
    # Why `tabulate` has no effect, if the translation has no `length`
    exact_reason = "the radial network's activation is not smooth"

    def set_tables(self, translator: Translator, tabulate: bool, create: Callable[[], TableBuilder]) -> None:
        self.is_tabulation_refused = tabulate and not translator.length
        self.tables = create() if tabulate and translator.length else None
        if self.is_tabulation_refused:
            warnings.warn(f"gcomp makes no tables for this model, since {self.exact_reason}", stacklevel=2)

    def get_lengths(self, arguments: Mapping[str, Any]) -> torch.Tensor:
        """Return the argument of the radial networks."""
        return torch.linalg.vector_norm(arguments[self.vectors_key].detach(), dim=1)

    def get_cutoff(self) -> float:
        raise NotImplementedError

    def list_elements(self) -> list[str]:
        raise NotImplementedError

    def list_heads(self) -> list[str]:
        return []

    def select_head(self, host: nn.Module, index: int) -> Any:
        """Return the `head` of `compute_energies` for that entry of `list_heads`. `host` holds `module`."""
        return index

    def list_input_names(self) -> list[str]:
        """Return the names of the further inputs, such as a total charge, that the model requires."""
        return []

    def compute_energies(self, species: torch.Tensor, vectors: torch.Tensor, graph: Graph, head: Any) -> Any:
        """Return the energy of each atom. `vectors` point from the receivers to the senders. An override
        takes the inputs of `list_input_names` as keywords."""
        raise NotImplementedError

    def draw_structure(self, random: Random) -> tuple[torch.Tensor, torch.Tensor, Graph, int]:
        """Return arguments of `compute_energies` for the self-check."""
        vectors = _CHECK_VECTOR_SCALE * self.get_cutoff() * random(CHECK_EDGE_COUNT, 3).tanh()
        species = torch.arange(CHECK_NODE_COUNT, device=vectors.device) % 2 * (len(self.list_elements()) - 1)
        return species, vectors, Graph(create_check_edges(vectors.device), CHECK_NODE_COUNT), 0

    def run_program(self, arguments: Any, graph: Graph, species: Species | None) -> dict[str, torch.Tensor]:
        if self.tables is None or torch.compiler.is_dynamo_compiling():
            return self.program.run(arguments, graph, species)
        return self.program.run(arguments, graph, species, (self.tables, self.get_lengths(arguments)))

    def format_details(self) -> str:
        refusal = self.is_tabulation_refused and f"no tables, since {self.exact_reason}"
        return "; ".join(map(str, filter(None, ["one program", self.tables, refusal])))


class SequenceAdapter(PotentialAdapter):
    """For a model whose children pass one dictionary along.

    The program replaces the span from the first to the last child that has a translation. The other children
    in that span are hoisted: they do not depend on the program, and run before it.
    """

    # By class path. Each function reads and writes `translator.entries` as its module does the dictionary.
    translations: ClassVar[Mapping[str, Callable[[Translator, Any], None]]]
    # The edge index has the receivers first.
    edge_index_key: str
    attributes_key: str

    def __init__(self, module: Any, tabulate: bool) -> None:
        super().__init__(module, tabulate)
        self.child_names, children = tuple(get_children(module)), list(module)
        self.start, self.stop, hoisted = self.find_span(module)
        self.hoisted = [children[n] for n in hoisted]
        self.translated = [child for child in children[self.start : self.stop] if child not in self.hoisted]
        self.fallback_counts: Counter[str] = Counter()
        translator = Translator()
        for child in self.translated:
            previous = dict(translator.entries)
            self.translations[get_class_path(type(child))](translator, child)
        # What the last module writes. The other outputs are intermediate results.
        self.result_keys = [key for key, x in translator.entries.items() if previous.get(key) is not x]
        self.program = CompiledProgram(translator, type(module).__name__, translator.entries)
        self.set_tables(translator, tabulate, self.create_table_builder)

    @classmethod
    def is_hoisted(cls, children: Sequence[nn.Module], index: int) -> bool:
        raise NotImplementedError

    def create_table_builder(self) -> TableBuilder:
        raise NotImplementedError

    def get_arguments(self, data: Any) -> dict[str, Any]:
        """Return the arguments of the program, and the attributes if it needs them."""
        raise NotImplementedError

    def get_species(self, data: Any, attributes: torch.Tensor) -> Species:
        raise NotImplementedError

    def create_data(self, species: torch.Tensor, vectors: torch.Tensor, head: int) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def find_span(cls, module: Any) -> tuple[int, int, list[int]]:
        """Return the start and the stop of the span, and the indices of its hoisted children."""
        children = list(module)
        hoisted = [n for n in range(len(children)) if cls.is_hoisted(children, n)]
        paths = [get_class_path(type(child)) for child in children]
        known = [n for n, path in enumerate(paths) if path in cls.translations and n not in hoisted]
        if not known:
            raise UnsupportedError("none of its children has a translation")
        span = range(known[0], known[-1] + 1)
        if unknown := [paths[n] for n in span if n not in known + hoisted]:
            raise UnsupportedError(f"it holds a {unknown[0]}, which has no translation")
        return span.start, span.stop, [n for n in hoisted if n in span]

    @classmethod
    def list_covered_modules(cls, module: nn.Module) -> list[ChildEntry]:
        start, stop, hoisted = cls.find_span(module)
        children: list[Any] = list(get_children(module).items())
        translated = [children[n][0] for n in range(start, stop) if n not in hoisted]
        hoisted_entries = [(module, name, child) for name, child in map(children.__getitem__, hoisted)]
        return [*iterate_descendants(module, translated), *hoisted_entries]

    def find_fallback_reason(self, data: Any) -> str | None:
        return (
            None if tuple(get_children(self.module)) == self.child_names else "a child was added or removed"
        )

    def __call__(self, data: Any) -> Any:
        return type(self.module).forward(ModuleView(self.module, self.list_steps()), data)

    def list_steps(self) -> list[Any]:
        children = list(self.module)
        return [*children[: self.start], *self.hoisted, self._run_translated, *children[self.stop :]]

    def _run_translated(self, data: Any) -> Any:
        arguments, edge_index = self.get_arguments(data), data[self.edge_index_key]
        operands = self.program.list_operands(arguments, edge_index)
        if count := self.program.attribute_count:
            operands.append(Operand(self.attributes_key, arguments[self.attributes_key], (NODES, count)))
        if reason := find_operand_mismatch(operands, self.list_weights()):
            if not torch.compiler.is_dynamo_compiling():
                self.fallback_counts[reason] += 1
            return self.run_steps(self.translated, data)
        node_count = next(value.shape[0] for _, value, shape, _ in operands if shape[0] == NODES)
        graph = data[GRAPH_KEY] if GRAPH_KEY in data else create_graph(edge_index, node_count, True)
        species = self.get_species(data, arguments[self.attributes_key]) if count else None
        outputs = self.run_program(arguments, graph, species)
        for key, output in self.reshape_outputs(outputs).items():
            data[key] = output if key in self.result_keys else guard_intermediate(output)
        return data

    def reshape_outputs(self, outputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return outputs

    def run_steps(self, steps: Sequence[Any], data: Any) -> Any:
        for step in steps:
            data = step(data)
        return data

    def run_on_structure(self, steps: Sequence[Any], *structure: Any) -> Any:
        species, vectors, graph, head = structure
        edge_index = torch.stack([graph.receivers.index, graph.senders.index])
        edges = {self.edge_index_key: edge_index, self.vectors_key: vectors, GRAPH_KEY: graph}
        return self.run_steps(steps, self.create_data(species, vectors, head) | edges)

    def run_self_check(self, call: Callable[..., Any], random: Random) -> Any:
        steps = self.list_steps() if call is self else list(self.module)
        steps = steps[: len(steps) - len(self.child_names) + self.stop]
        data = self.run_on_structure(steps, *self.draw_structure(random))
        if self.fallback_counts:
            raise UnsupportedError(next(iter(self.fallback_counts)))
        return [data[key] for key in self.program.output_names]

    def format_details(self) -> str:
        return "; ".join([super().format_details(), *format_fallbacks(self.fallback_counts)])
