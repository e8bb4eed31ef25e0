"""Translates a traced graph into a C function. What depends only on the weights is computed here."""

import operator
from itertools import zip_longest
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from gcomp.export.native import aten
from gcomp.export.native.function import (
    C_TYPES,
    FunctionBuilder,
    Tensor,
    UnsupportedExportError,
    get_expression,
)
from gcomp.export.native.interface import Interface
from gcomp.support.torch_internals import get_size_guards, pytree

# Sizes are below this, so that a product of two fits 64 bits.
_SIZE_LIMIT = 2**31
_SCALAR_TYPES = torch.SymInt, torch.SymFloat, torch.SymBool, int, float


class Array(NamedTuple):
    """A pointer parameter."""

    name: str
    dtype: torch.dtype
    is_output: bool
    shape_text: str
    description: str

    def declare(self, library_name: str, name: str | None = None) -> str:
        element_type = f"{library_name}_real" if self.dtype.is_floating_point else C_TYPES[self.dtype]
        return f"{'const ' * (not self.is_output)}{element_type} *{name or self.name}"


class Translation(FunctionBuilder):
    """In C the sizes are `s0`, `s1`, ..., and the arrays `a0`, `a1`, ..., so no name of a user can clash."""

    def __init__(self, module: fx.GraphModule, interface: Interface) -> None:
        module.graph.eliminate_dead_code()
        self._module, self._nodes = module, list(module.graph.nodes)
        examples = [node.meta["val"] for node in self._nodes if node.op == "placeholder"]
        symbols, fixed_symbols = _name_symbols(interface, examples)
        super().__init__({symbol: f"s{number}" for number, symbol in enumerate(symbols)}, fixed_symbols)
        self._public_names, self.size_names, self.arrays = symbols, list(symbols.values()), list[Array]()
        self.size_conditions = [f"0 <= {s} && {s} < {_SIZE_LIMIT}" for s in self.symbol_names.values()]
        row_counts = [get_expression(example.shape[0]) for example in examples]
        guards = (x for x in get_size_guards(examples[0]) if not _only_excludes_one(x, row_counts))
        self.size_conditions += dict.fromkeys(map(self.print_scalar, guards))
        # Each node has a real tensor, if it is constant, or a `Tensor` or a SymPy expression.
        self._constants: dict[fx.Node, Any] = {}
        self._values: dict[fx.Node, Any] = {}
        for node, argument in zip(self._nodes, interface.arguments):
            self._values[node] = x = Tensor.from_example(f"a{len(self.arrays)}", node.meta["val"])
            if argument.name:
                self.require(f"{x.buffer} || !{self.print_scalar(sympy.Mul(*x.shape))}", "NULL_POINTER")
                self._add_array(argument.name, x, False, argument.description)
        self._translate_nodes()
        outputs = [self._get_value(node) for node in self._nodes[-1].args[0]]
        self.output_counts = [self.print_scalar(sympy.Mul(*x.shape)) for x in outputs]
        for (name, description), x in zip(interface.outputs.items(), outputs, strict=True):
            target = x.make_contiguous(f"a{len(self.arrays)}")
            self.lines.append(f"if ({target.buffer})")
            self.assign(target._replace(dtype=interface.dtype), x)
            self._add_array(name, x, True, description)

    def _add_array(self, name: str, x: Tensor, is_output: bool, description: str) -> None:
        shape = ", ".join(self.print_scalar(extent, self._public_names) for extent in x.shape) or "1"
        self.arrays.append(Array(name, x.dtype, is_output, f"[{shape}]", description))

    def _translate_nodes(self) -> None:
        owners: dict[fx.Node, fx.Node] = {}
        for node in self._nodes:
            owners[node] = owners[node.args[0]] if _is_alias(node) else node
        variables = _find_variable_nodes(self._nodes, owners)
        last_uses = {owners[x]: node for node in self._nodes for x in node.all_input_nodes}
        for node in (node for node in self._nodes[:-1] if node.op != "placeholder"):
            if isinstance(example := node.meta.get("val"), _SCALAR_TYPES):
                self._values[node] = get_expression(example)
                self._constants[node] = example if isinstance(example, int | float) else example.node.hint
            elif node.op == "get_attr":
                if node in variables:
                    raise UnsupportedExportError("a write to a buffer")
                self._constants[node] = operator.attrgetter(node.target)(self._module)
            elif node not in variables:
                arguments, options = fx.map_arg((node.args, node.kwargs), self._constants.__getitem__)
                self._constants[node] = node.target(*arguments, **options)
                if aten.is_in_place(node.target):
                    self._values.pop(owners[node], None)
            elif not _is_alias(node) or aten.is_in_place(node.target):
                self._emit_node(node)
            elif node.target is torch.ops.aten.slice.Tensor:
                self._define_slice_symbols(node.meta["val"], *fx.map_arg(node.args, self._get_value))
            for owner in [owner for owner, user in last_uses.items() if user is node]:
                for x in pytree.tree_leaves(self._values.get(owner), lambda x: isinstance(x, Tensor)):
                    if isinstance(x, Tensor) and x.buffer.startswith("buffers"):
                        self.release(x.buffer)

    def _define_slice_symbols(
        self,
        example: torch.Tensor,
        x: Tensor,
        dim: int = 0,
        start: Any = None,
        end: Any = None,
        step: Any = 1,
    ) -> None:
        """The tracer gives a slice new symbols where it cannot decide whether the bounds are clamped."""
        extent, result = x.shape[dim], Tensor.from_example("", example)
        bounds = sympy.S(start or 0), extent if end is None else sympy.S(end)
        start, end = (sympy.Max(0, sympy.Min(n + (extent if n.is_negative else 0), extent)) for n in bounds)
        length = sympy.Function("FloorDiv")(sympy.Max(end - start, 0) + step - 1, step)
        for symbol, value in (
            (result.shape[dim], length),
            (result.offset, x.offset + start * x.strides[dim]),
        ):
            if symbol.is_Symbol and symbol not in self.symbol_names and not value.has(symbol):
                self.symbol_values.setdefault(symbol, value)

    def _emit_node(self, node: fx.Node) -> None:
        def allocate(example: torch.Tensor) -> Tensor:
            return self.allocate(Tensor.from_example("", example))

        arguments: Any = fx.map_arg(node.args, self._get_value)
        options = fx.map_arg(node.kwargs, self._get_value)
        if aten.is_in_place(node.target):
            result = self.allocate(arguments[0].make_contiguous(""))
            aten.emit_operation(self, node.target, result, arguments, options)
            self.assign(arguments[0], result)
            return self.release(result.buffer)
        self._values[node] = result = pytree.tree_map_only(torch.Tensor, allocate, node.meta.get("val"))
        aten.emit_operation(self, node.target, result, arguments, options)

    def _get_value(self, node: Any) -> Any:
        if node in self._values:
            return self._values[node]
        if node.target is operator.getitem and not _is_view(node.args[0]):
            if node not in self._constants:
                return self._get_value(node.args[0])[node.args[1]]
        elif _is_alias(node):
            # A view has the buffer of its source, and the layout that the tracer has computed.
            source = node.args[0].args[0] if node.target is operator.getitem else node.args[0]
            return Tensor.from_example(self._get_value(source).buffer, node.meta["val"])
        x = self._constants[node]
        example = node.meta.get("val", x)
        if x.stride() != example.stride():
            x = torch.empty_strided(x.shape, example.stride(), dtype=x.dtype).copy_(x)
        return self._values.setdefault(node, Tensor.from_example(self.add_constant(x), example))


def _name_symbols(interface: Interface, examples: list[Any]) -> tuple[dict[Any, str], dict[Any, Any]]:
    """Return the name of each size, and the value of the other symbols: those of strides and of extents 1."""
    names: dict[Any, str] = {}
    values: dict[Any, Any] = {}
    for argument, example in zip(interface.arguments, examples):
        layout = Tensor.from_example("", example)
        for axis, (name, extent) in enumerate(zip_longest(argument.size_names, layout.shape)):
            if name and not axis and extent.is_Integer:
                raise ValueError(
                    f"the model's code fixes {name}, as `len(tensor)` does; use `tensor.shape[0]`"
                )
            if extent.is_Symbol and name:
                names.setdefault(extent, name)
            elif extent.is_Symbol:
                values[extent] = argument.example.shape[axis]
        strides = zip(layout.strides, layout.make_contiguous("").strides)
        values |= {
            x: sympy.S(expected).xreplace(values)
            for x, expected in strides
            if x.is_Symbol and x not in layout.shape
        }
    return names, values


def _only_excludes_one(guard: Any, row_counts: list[Any]) -> bool:
    """torch asks whether an extent is 1 to choose layouts. Its choice for larger ones is valid there too."""
    return (isinstance(guard, sympy.Ne) and guard.rhs == 1) or guard in [sympy.Ge(n, 2) for n in row_counts]


def _find_variable_nodes(nodes: list[fx.Node], owners: dict[fx.Node, fx.Node]) -> set[fx.Node]:
    """Return the nodes that depend on an argument, also through a write to their memory."""
    variables, previous_count = {node for node in nodes if node.op == "placeholder"}, 0
    while previous_count < (previous_count := len(variables)):
        for node in nodes:
            if isinstance(example := node.meta.get("val"), _SCALAR_TYPES):
                variables |= {node} if get_expression(example).free_symbols else set()
            elif not variables.isdisjoint(node.all_input_nodes):
                variables |= {node, owners[node]} if aten.is_in_place(node.target) else {node}
    return variables


def _is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False) or str(node.target) == "aten._unsafe_view.default"


def _is_alias(node: Any) -> bool:
    """Whether the memory of the result belongs to the first argument."""
    return _is_view(node) or node.target is operator.getitem or aten.is_in_place(node.target)
