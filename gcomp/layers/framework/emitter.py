"""Builds a model's program from its layers, and gives each domain its sizes."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import fields, replace
from typing import Any

from gcomp.algebra.rowwise import RowwiseOp
from gcomp.algebra.sampling import SizeExpression, get_axis_names
from gcomp.layers.framework.values import Domain, Feature, GraphInput, Grid, Rows, Weight
from gcomp.lowering.layout import Layout, access_ir_mul, access_mul_ir
from gcomp.program.builder import ProgramBuilder
from gcomp.program.ir import FLAG, OBJECT, ExternKind, IndexType, Program, SizeType, TensorType, Type, Value

Operand = Feature | Value | Weight


class Emitter(ProgramBuilder):
    """The program's inputs are the model's module and then its arguments."""

    # The tensor whose dtype and device all others must have
    reference: Value

    def __init__(self, argument_names: Iterable[str], mul_ir_features: set[Feature]) -> None:
        super().__init__()
        self.model = self.add_input("model", OBJECT)
        self.arguments = {name: self.add_input(name, OBJECT) for name in argument_names}
        # The features that keep the caller's layout
        self.mul_ir_features = mul_ir_features
        self._values: dict[Feature, Value] = {}
        # The row count, and for a grid then its batch size and its sides
        self._domain_sizes: dict[Domain, tuple[Value, ...]] = {}
        # The leading dimensions of each plain argument
        self.leading_shapes: dict[Domain, Value] = {}
        self._symbols: dict[Hashable, str] = {}
        self._domains: dict[str, Domain] = {}
        self._symbol_counts: Counter[str] = Counter()
        # A forest of the symbols that the program has checked to be equal
        self._parents: dict[str, str] = {}
        self._results: dict[Hashable, Any] = {}

    def compute_once[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._results:
            self._results[key] = compute()
        return self._results[key]

    def lower(self, feature: Feature) -> None:
        self.layers = (".".join(feature.site.path),)
        self._values[feature] = self.set_domain(feature.lower(self), feature.domain, feature.type.dim)

    def get_value(self, operand: Operand) -> Value:
        if isinstance(operand, Weight):
            return self.get_attribute(*operand.path, type=TensorType(operand.shape))
        return self._values[operand] if isinstance(operand, Feature) else operand

    def get_attribute(self, *path: str, type: Type = OBJECT) -> Value:
        return self.query("get_attribute", self.model, *path, type=type, name=path[-1])

    def get_layout(self, feature: Feature) -> Layout:
        return access_mul_ir if feature in self.mul_ir_features else access_ir_mul

    def call(
        self,
        function: str,
        *arguments: Any,
        type: Type = OBJECT,
        kind: ExternKind = "autograd",
        name: str = "h",
    ) -> Value:
        """Call a function of `gcomp.runtime.extern_ops`, which torch differentiates. The result of a layer
        needs no `type`."""
        values = (self.get_value(x) if isinstance(x, Feature | Weight) else x for x in arguments)
        return self.add_extern(function, *values, outputs={name: type}, kind=kind)[0]

    def query(self, function: str, *arguments: Any, type: Type = FLAG, name: str = "") -> Value:
        """Call a pure function, by default for a flag."""
        return self.call(function, *arguments, type=type, kind="pure", name=name or function)

    def map(self, op: RowwiseOp, *operands: Operand, indices: Sequence[Value] = (), name: str = "h") -> Value:
        """Apply `op`, after a check that the row counts of `operands` and `indices` agree."""
        values = [self.get_value(operand) for operand in operands]
        index_types: list[Any] = [index.type for index in indices]
        row_counts = [type.row_count for type in index_types]
        for value, spec in zip(values, op.inputs, strict=True):
            if spec.access == "row":
                row_counts.append(value.shape[0])
            elif spec.indices:
                self._check_equal(index_types[spec.indices[0]].segment_count, value.shape[0])
        for row_count in row_counts[1:]:
            self._check_equal(row_counts[0], row_count)
        return self.apply(op, *values, indices=indices, name=name)

    def upcast(self, operand: Operand) -> Value:
        """Return it in float32 if the model is in half precision, which holds no variance or long sum."""
        x = self.get_value(operand)
        wide = self.call("upcast_to_float32", x, type=x.type, name=x.name)
        return self.select(self.query("is_half_precision", self.reference), wide, x)

    def downcast(self, x: Value) -> Value:
        narrow = self.call("cast_like", x, self.reference, type=x.type, name=x.name)
        return self.select(self.query("is_half_precision", self.reference), narrow, x)

    def get_symbol(self, key: Hashable, hint: str = "") -> str:
        """Return the symbol of a domain's row count, or with a `hint` that of any other size."""
        if key not in self._symbols:
            if isinstance(key, Rows | Grid):
                hint = "pixels" if isinstance(key, Grid) else key.kind
            count = self._symbol_counts[hint] = self._symbol_counts[hint] + 1
            self._symbols[key] = hint + str(count) * (count > 1)
            if isinstance(key, Rows | Grid):
                self._domains[self._symbols[key]] = key
        return self._symbols[key]

    def get_type(self, domain: Domain, width: int) -> TensorType:
        if domain.kind == "shared":
            return TensorType((width,))
        self.get_row_count(domain)
        return TensorType((self.get_symbol(domain), width))

    def set_domain(self, x: Value, domain: Domain, width: int) -> Value:
        x.type = self.get_type(domain, width)
        return x

    def measure(
        self, domain: Domain, function: str, *arguments: Any, checked_type: Type | None = None
    ) -> Value:
        """Call a function that returns the sizes of `domain`. A check first returns its argument, with
        `checked_type`. Returns the first result."""
        symbols = {"pixels" if isinstance(domain, Grid) else domain.kind: self.get_symbol(domain)}
        if isinstance(domain, Grid):
            symbols["batch"] = self.get_symbol(Rows("rows", domain.origin))
            for axis in get_axis_names(len(domain.sides)):
                symbols[axis] = self.get_symbol((domain, axis), axis)
        types: dict[str, Type] = {"checked": checked_type} if checked_type else {}
        types |= {name: SizeType(symbol) for name, symbol in symbols.items()}
        values = self.add_extern(
            function, *arguments, outputs=types, kind="effect" if checked_type else "pure"
        )
        sizes = self._domain_sizes[domain] = values[-len(symbols) :]
        if isinstance(domain, Grid):
            self._domain_sizes.setdefault(Rows("rows", domain.origin), sizes[1:2])
        return values[0]

    def get_row_count(self, domain: Domain) -> Value:
        if domain not in self._domain_sizes and isinstance(domain, Grid) and domain.hexagonal:
            self.measure(domain, "measure_hexagon", self.get_shape(domain.array))
        elif domain not in self._domain_sizes and isinstance(domain, Grid):
            origin = Grid(domain.origin, (SizeExpression(),) * len(domain.sides), domain.declared)
            self.measure(domain, "measure_grid", self.get_shape(origin), *zip(*domain.sides))
        return self._domain_sizes[domain][0]

    def get_shape(self, grid: Grid) -> tuple[Value, ...]:
        """Return the batch size, and then the sides."""
        self.get_row_count(grid)
        return self._domain_sizes[grid][1:]

    def get_leading_shape(self, domain: Domain) -> Value | tuple[Value, ...]:
        """Return the shape whose product is the row count."""
        if isinstance(domain, Grid):
            return self.get_shape(domain)
        return self.leading_shapes.get(domain) or (self.get_row_count(domain),)

    def check_same_size(self, first: Domain, second: Domain) -> None:
        if self._unify(first, second):
            has_shape = any(isinstance(d, Grid) or d.has_leading_dimensions for d in (first, second))
            sizes = map(self.get_leading_shape if has_shape else self.get_row_count, (first, second))
            arguments = *self.layers, first.kind, first.origin, second.origin, *sizes
            self.add_extern("check_same_size", *arguments, outputs={}, kind="effect")

    def _check_equal(self, first: Any, second: Any) -> None:
        if first != second:
            self.check_same_size(self._domains[first], self._domains[second])

    def _unify(self, first: Domain, second: Domain) -> bool:
        """Record that the row counts are equal. Returns False if that was known."""
        root, other = (self._find_root(self.get_symbol(domain)) for domain in (first, second))
        if root != other:
            self._parents[max(root, other)] = min(root, other)
        return root != other

    def _find_root(self, extent: Any) -> Any:
        if isinstance(extent, tuple):
            return tuple(map(self._find_root, extent))
        return self._find_root(self._parents[extent]) if extent in self._parents else extent

    def prepare_graph(
        self, graph: GraphInput, nodes: Domain | None, is_exact: bool = True
    ) -> tuple[Value, ...]:
        """Return the prepared senders and receivers. A bare edge index has as many nodes as the first call's
        `nodes`, and if that `is_exact`, a `Graph` must have as many senders."""

        def add_check() -> tuple[Value, ...]:
            domains = graph.edges, graph.senders, graph.receivers
            edges, *ends = symbols = list(map(self.get_symbol, domains))
            types: dict[str, Type] = {
                n: IndexType(edges, end) for n, end in zip(("senders", "receivers"), ends)
            }
            types |= {symbol: SizeType(symbol) for symbol in symbols}
            node_count = self.get_row_count(nodes) if nodes else None
            arguments = self.arguments[graph.name], graph.name, self.reference, node_count, is_exact
            senders, receivers, *sizes = self.add_extern(
                "prepare_graph", *arguments, outputs=types, kind="effect"
            )
            self._domain_sizes |= {domain: (size,) for domain, size in zip(domains, sizes)}
            if nodes and is_exact:
                self._unify(nodes, graph.senders)
            return senders, receivers

        return self.compute_once(graph, add_check)

    def prepare_batch(self, graph: GraphInput, nodes: Domain | None) -> Value:
        """Return the prepared index from the receivers, which must be as many as `nodes`, to their graphs."""

        def add_check() -> Value:
            domains = graph.receivers, graph.graphs
            symbols = list(map(self.get_symbol, domains))
            types: dict[str, Type] = {"batch": IndexType(*symbols), **{s: SizeType(s) for s in symbols}}
            arguments = (
                self.arguments[graph.name],
                graph.name,
                self.reference,
                self.get_row_count(nodes) if nodes else None,
            )
            batch, *sizes = self.add_extern("prepare_batch", *arguments, outputs=types, kind="effect")
            self._domain_sizes |= {domain: (size,) for domain, size in zip(domains, sizes)}
            self._unify(nodes or graph.receivers, graph.receivers)
            return batch

        return self.compute_once((graph, nodes), add_check)

    def build(self, name: str, outputs: Iterable[Value]) -> Program:
        program = super().build(name, outputs)
        for value in program.producers:
            roots = {f.name: self._find_root(getattr(value.type, f.name)) for f in fields(value.type)}
            value.type = replace(value.type, **roots)
        return program
