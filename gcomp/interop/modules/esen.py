"""Translates the modules of fairchem's eSEN. Its features, `[nodes, components, channels]`, are `ir_mul`.

The weights' `Species` has a set for each system. Its attributes are the coefficients that mix the experts.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F

from gcomp.algebra.expression import Expr, MatmulAccess, StridedAccess, add_all, apply, combine, read
from gcomp.algebra.rowwise import OperandSpec, make_loop
from gcomp.interop.adapter import UnsupportedError, get_class_path, require_class
from gcomp.interop.modules.compiled import RECEIVERS, SENDERS, SPECIES_ROWS
from gcomp.interop.modules.e3nn import read_activation
from gcomp.interop.modules.radial import compute_polynomial_envelope, translate_norm
from gcomp.interop.modules.radial_mlp import translate_radial_mlp
from gcomp.interop.modules.species import Species
from gcomp.interop.modules.translator import EDGES, NODES, WEIGHT_SETS, Translator
from gcomp.lowering.edge_frames import lower_edge_rotation, lower_from_edge_frame, lower_to_edge_frame
from gcomp.lowering.gate import GateField, lower_gate
from gcomp.lowering.geometry import compute_flushed_exp
from gcomp.lowering.indexed import lower_gather, lower_scatter
from gcomp.lowering.layout import access_ir_mul
from gcomp.lowering.linear import WeightMatrix, get_basis_maps, lower_matrices
from gcomp.lowering.operations import create_op
from gcomp.program.ir import Value
from gcomp.symbolic.edge_frames import list_frame_summands, locate_frame_components
from gcomp.symbolic.o3 import Irrep
from gcomp.symbolic.planar import PlanarIrrep
from gcomp.symbolic.types import FeatureType, Summand

PACKAGE = "fairchem.core.models.uma"
LINEAR, EXPERTS = "torch.nn.modules.linear.Linear", f"{PACKAGE}.nn.mole.MOLE"
_NORM_NAMES = ("LayerNormArray", "LayerNormArraySphericalHarmonics", "RMSNormArraySphericalHarmonicsV2")
_NORMS = [f"{PACKAGE}.nn.layer_norm.Equivariant{name}" for name in _NORM_NAMES]


class BackboneTranslator(Translator):
    """Its arguments are the edge vectors, and these rows of each node: `features` and `system`, which are
    zero above degree 0; the embeddings `source` and `target`; and `balance`, if channels are balanced."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.lmax, self.mmax, self.channels = backbone.lmax, backbone.mmax, backbone.sphere_channels
        self.type = self._create_type(self.channels)
        self.senders, self.receivers = self.get_index(SENDERS), self.get_index(RECEIVERS)
        self.vectors = self.read_entry("vectors", EDGES, 3).value
        length, smearing = translate_norm(self, self.vectors), backbone.distance_expansion
        require_class(smearing, f"{PACKAGE}.nn.radial.GaussianSmearing")
        require_class(backbone.envelope, f"{PACKAGE}.nn.radial.PolynomialEnvelope")

        def compute_gaussian(length: Expr, offset: Expr) -> Expr:
            return compute_flushed_exp(smearing.coeff * ((length - offset) * (length - offset)))

        self.basis = self.map_columns(
            "gaussian", compute_gaussian, length, self.add_weight(smearing, "offset")
        )
        power, cutoff = backbone.envelope.p, backbone.cutoff
        self.envelope = self.map_columns(
            "envelope", lambda d: compute_polynomial_envelope(d / cutoff, power), length
        )
        self.embeddings = tuple(
            self._read_nodes(name, backbone.edge_channels) for name in ("source", "target")
        )

    def translate_backbone(self, backbone: Any) -> Value:
        x, system = (self._read_nodes(name, self.type.dim) for name in ("features", "system"))
        require_class(
            embedding := backbone.edge_degree_embedding, f"{PACKAGE}.nn.embedding.EdgeDegreeEmbedding"
        )
        degrees = self._aggregate(self._translate_radial(embedding.rad_func), 0)
        x = self.map_columns("add", lambda x, y: x + y / embedding.rescale_factor, x, degrees)
        for block in list(backbone.blocks)[: backbone.num_layers]:
            require_class(block, f"{PACKAGE}.escn_md_block.eSCNMD_Block")
            y = self._add_rows(self._translate_norm(block.norm_1, x), system)
            x = self._add_rows(x, self._translate_messages(block.edge_wise, y))
            x = self._add_rows(
                x, self._translate_atomwise(block.atom_wise, self._translate_norm(block.norm_2, x))
            )
            x = self._balance_channels(x, backbone.charge_channel_start, backbone.charge_channel_end, 1)
            x = self._balance_channels(x, backbone.spin_channel_start, backbone.spin_channel_end, 2)
        return self._translate_norm(backbone.norm, x)

    def _read_nodes(self, name: str, width: int) -> Value:
        return self.read_entry(name, NODES, width).value

    def _create_type(self, channels: int, copy_count: int = 1) -> FeatureType:
        degrees = range(self.lmax + 1)
        return FeatureType(tuple(Summand(channels, Irrep(n, 1)) for n in degrees for _ in range(copy_count)))

    def _create_frame_type(self, type: FeatureType) -> FeatureType:
        summands = list_frame_summands(type, self.mmax, False)
        return FeatureType.of(
            (count, PlanarIrrep("SO2", m) if m else Irrep(0, 1)) for count, m, _ in summands
        )

    def _add_rows(self, first: Value, second: Value) -> Value:
        return self.map_columns("add", Expr.__add__, first, second)

    def _add_parameters(
        self, function: Callable[..., Sequence[torch.Tensor]], module: Any, width: int
    ) -> Value:
        return self.add_loaded_input(partial(_concatenate_parameters, function, module, width), width)

    def _apply_loops(self, name: str, operands: Sequence[Value], width: int, loops: Any) -> Value:
        """`loops` yields a lane count and the writes, each of a column of the output and a value."""
        specs = [OperandSpec(int(x.shape[-1]), "row" if x.shape[1:] else "shared") for x in operands]
        built = [
            make_loop(lanes, [(StridedAccess(len(specs), *column), value) for *column, value in writes])
            for lanes, writes in loops
        ]
        return self.apply(create_op(name, specs, width, built), *operands, name=name)

    def _translate_radial(self, network: Any) -> Value:
        require_class(network, f"{PACKAGE}.nn.radial.RadialMLP")
        for linear in network.net[::3]:
            require_class(linear, LINEAR)
        hidden, last = translate_radial_mlp(self, network.net, _get_parameters, self.basis, self.embeddings)  # type: ignore[arg-type]
        width, depth = network.net[-1].weight.shape
        value = read(MatmulAccess(0, 0, depth, 1, 0, width)) + _read(1, depth * width)
        return self._apply_loops(
            "radial", [hidden, self.add_weight(last.module)], width, [(width, [(0, value)])]
        )

    def _aggregate(self, message: Value, mmax: int) -> Value:
        rotation = self.apply(lower_edge_rotation(self.type, mmax), self.vectors)
        message = self.map_columns("scale", Expr.__mul__, message, self.envelope)
        message = self.apply(lower_from_edge_frame(self.type, mmax, False), message, rotation)
        return self.apply(lower_scatter(self.type.dim), message, indices=[self.receivers])

    def _translate_messages(self, module: Any, x: Value) -> Value:
        require_class(module, f"{PACKAGE}.escn_md_block.Edgewise")
        if module.act_type != "gate":
            raise UnsupportedError("its activation on a grid depends on a random rotation about each edge")
        ends = [
            self.apply(lower_gather(self.type.dim), x, indices=[n]) for n in (self.senders, self.receivers)
        ]
        pair_type = self._create_type(self.channels, 2)
        copies = [
            (summand.dim, [(offset, _read(n % 2, self.type.offsets[n // 2]))])
            for n, (offset, summand) in enumerate(zip(pair_type.offsets, pair_type.summands))
        ]
        pair = self._apply_loops("concat", ends, pair_type.dim, copies)
        rotation = self.apply(lower_edge_rotation(self.type, self.mmax), self.vectors)
        z = self.apply(lower_to_edge_frame(pair_type, self.mmax, False), pair, rotation)
        source, radial = (
            self._create_frame_type(pair_type),
            self._translate_radial(module.so2_conv_1.rad_func),
        )
        counts = [summand.multiplicity for summand in source.summands]
        products = [
            (count, [(x.offset, read(x) * _read(1, start)) for x in access_ir_mul(0, source, m)])
            for m, (count, start) in enumerate(zip(counts, accumulate(counts, initial=0)))
        ]
        z = self._apply_loops("scale", [z, radial], source.dim, products)
        hidden_type = self._create_type(module.hidden_channels)
        hidden, columns = (
            self._create_frame_type(hidden_type),
            locate_frame_components(hidden_type, self.mmax, False),
        )
        z = self._translate_convolution(module.so2_conv_1, z, source, self._add_gates(module.act, hidden))
        z = self._translate_gate(
            module.act, z, [[x.column for x in degree] for degree in columns], lambda x: x
        )
        z = self._translate_convolution(module.so2_conv_2, z, hidden, self._create_frame_type(self.type))
        return self._aggregate(z, self.mmax)

    def _translate_convolution(
        self, module: Any, x: Value, source: FeatureType, target: FeatureType
    ) -> Value:
        require_class(module, f"{PACKAGE}.nn.so2_layers.SO2_Convolution")
        for order in module.so2_m_conv:
            require_class(order, f"{PACKAGE}.nn.so2_layers.SO2_m_Conv")
        for linear in (module.fc_m0, *(order.fc for order in module.so2_m_conv)):
            require_class(linear, LINEAR, EXPERTS)
        return self._translate_linear(x, source, target, module, _list_so2_matrices, _list_so2_biases)

    def _translate_linear(
        self, x: Value, source: FeatureType, target: FeatureType, module: Any, *list_parameters: Any
    ) -> Value:
        """`list_parameters` are two functions of `module`: for the matrices, and for the first biases."""
        matrices, width = [], 0
        for n, ((depth, irrep), (lanes, _)) in enumerate(zip(source.summands, target.summands)):
            # The second basis map multiplies by -i.
            for entries, sign in zip(get_basis_maps(irrep, irrep), (1, -1)):
                matrices.append(WeightMatrix(n, n, entries, width, sign))
                width += depth * lanes
        op = lower_matrices(source, target, matrices, OperandSpec(width, "shared"))
        weight, bias = map(self._add_parameters, list_parameters, (module, module), (width, target.dim))
        return self.map_columns("bias", Expr.__add__, self.apply(op, x, weight), bias)

    def _add_gates(self, gate: Any, type: FeatureType) -> FeatureType:
        return FeatureType.of([(self.lmax * gate.num_channels, Irrep(0, 1)), *type.summands])

    def _translate_gate(self, module: Any, x: Value, columns: list[list[int]], prepare_gate: Any) -> Value:
        """`x` starts with the gates. After those, each degree has its components at `columns`."""
        require_class(module, f"{PACKAGE}.nn.activation.GateActivation")
        channels, width = module.num_channels, int(x.shape[1])
        scalar_activation, gate_activation = (
            read_activation(module.scalar_act),
            read_activation(module.gate_act),
        )

        def compute_gate(x: Expr) -> Expr:
            return gate_activation(prepare_gate(x))

        gate_count = self.lmax * channels
        fields = [
            GateField(
                degree,
                [StridedAccess(0, gate_count + column + channel) for column in columns[degree]],
                [StridedAccess(1, column + channel) for column in columns[degree]],
                compute_gate if degree else scalar_activation,
                (degree - 1) * channels + channel if degree else None,
            )
            for degree in range(self.lmax + 1)
            for channel in range(channels)
        ]
        return self.apply(lower_gate(width, width - gate_count, fields), x)

    def _translate_atomwise(self, module: Any, x: Value) -> Value:
        require_class(module, *(f"{PACKAGE}.escn_md_block.{name}Atomwise" for name in ("Spectral", "Grid")))
        if hasattr(module, "grid_mlp"):
            return self._translate_grid(module, x)
        linear, activation = module.scalar_mlp
        require_class(linear, LINEAR)
        for layer in (module.so3_linear_1, module.so3_linear_2):
            require_class(layer, f"{PACKAGE}.nn.so3_layers.SO3_Linear")
        hidden = self._create_type(module.hidden_channels)
        gated = self._add_gates(module.act, hidden)
        x = self._translate_linear(x, self.type, gated, module, _list_gated_matrices, _list_gated_biases)
        columns = [[x.offset for x in access_ir_mul(0, hidden, n)] for n in range(self.lmax + 1)]
        x = self._translate_gate(module.act, x, columns, read_activation(activation))
        return self._translate_linear(x, hidden, self.type, module.so3_linear_2, _list_matrices, _list_biases)

    def _translate_grid(self, module: Any, x: Value) -> Value:
        """The first and the last layer commute with the transforms, so one layer runs on the grid."""
        first, first_activation, middle, second_activation, last = module.grid_mlp
        require_class(grid := module.SO3_grid["lmax_lmax"], f"{PACKAGE}.common.so3.SO3_Grid")

        def multiply_channels(linear: Any, x: Value) -> Value:
            require_class(linear, LINEAR)
            width, depth = linear.weight.shape
            count, weight = (
                int(x.shape[1]) // depth,
                self._add_parameters(_list_matrices, linear, width * depth),
            )
            products = (read(MatmulAccess(0, n * depth, depth, 1, 0, width)) for n in range(count))
            loops = [(width, [(n * width, product)]) for n, product in enumerate(products)]
            return self._apply_loops("linear", [x, weight], count * width, loops)

        def transform(matrix: torch.Tensor, x: Value) -> Value:
            lanes = module.hidden_channels
            sums = (combine((c, _read(0, k * lanes)) for k, c in enumerate(row)) for row in matrix.tolist())
            loops = [(lanes, [(n * lanes, total)]) for n, total in enumerate(sums)]
            return self._apply_loops("transform", [x], len(matrix) * lanes, loops)

        x = transform(grid.to_grid_mat.flatten(0, 1), multiply_channels(first, x))
        x = multiply_channels(
            middle, self.map_columns("activation", read_activation(first_activation).__call__, x)
        )
        x = self.map_columns("activation", read_activation(second_activation).__call__, x)
        return multiply_channels(last, transform(grid.from_grid_mat.flatten(0, 1).T, x))

    def _translate_norm(self, module: Any, x: Value) -> Value:
        """The scalars are centered. Each group of degrees is divided by its weighted root mean square."""
        require_class(module, *_NORMS)
        degrees, lanes, kind = range(self.lmax + 1), self.channels, _NORMS.index(get_class_path(type(module)))
        groups = [(degree, min(degree, 1), 0)[kind] for degree in degrees]
        starts = [[x.offset for x in access_ir_mul(0, self.type, degree)] for degree in degrees]
        factors = [1 / len(columns) for columns in starts for _ in columns]
        if kind:
            factors = [1.0] * (kind == 1) + module.balance_degree_weight.flatten().tolist()
        mean = self._apply_loops("mean", [x], 1, [(lanes, [(0, 0, _read(0, 0) / lanes)])])
        values = [[_read(0, start) for start in columns] for columns in starts]
        values[0][0] -= read(StridedAccess(1, 0, 0))
        squares = [
            add_all(factors[degree**2 + n] / lanes * (y * y) for n, y in enumerate(values[degree]))
            for degree in degrees
        ]
        loops: Any = [(lanes, [(group, 0, square)]) for group, square in zip(groups, squares)]
        variances = self._apply_loops("variance", [x, mean], groups[-1] + 1, loops)
        parameters = self._add_parameters(_list_norm_parameters, module, (self.lmax + 2) * lanes)
        loops = []
        for degree in degrees:
            eps = getattr(module, "norm_l0", module).eps if degree == 0 else module.eps
            scale = _read(3, (1 + degree) * lanes) / apply(
                "sqrt", read(StridedAccess(2, groups[degree], 0)) + eps
            )
            bias = 0 if degree else _read(3, 0)
            loops.append(
                (lanes, [(start, y * scale + bias) for start, y in zip(starts[degree], values[degree])])
            )
        return self._apply_loops("normalize", [x, mean, variances, parameters], self.type.dim, loops)

    def _balance_channels(self, x: Value, start: int, stop: int, column: int) -> Value:
        """Shift these channels so that each sums to a target in each system. A row of `balance` has one over
        the atom count of its system, and at `column` the target."""
        if stop <= start:
            return x
        lanes, systems = stop - start, [self.get_index(SPECIES_ROWS, NODES, WEIGHT_SETS)]
        sums = self._apply_loops("select", [x], lanes, [(lanes, [(0, _read(0, start))])])
        for lower in (lower_scatter, lower_gather):
            sums = self.apply(lower(lanes), sums, indices=systems)
        shift = (read(StridedAccess(2, column, 0)) - _read(1, 0)) * read(StridedAccess(2, 0, 0))
        loops = [(self.type.dim, [(0, _read(0, 0))]), (lanes, [(start, shift)])]
        return self._apply_loops("balance", [x, sums, self._read_nodes("balance", 3)], self.type.dim, loops)


def _read(operand: int, column: int) -> Expr:
    return read(StridedAccess(operand, column))


def _concatenate_parameters(
    list_parameters: Any, module: Any, width: int, dtype: torch.dtype, systems: Species
) -> torch.Tensor:
    """The result is padded with zeros to `width`."""
    flat = torch.cat([tensor.flatten() for tensor in list_parameters(module, systems)])
    return flat if flat.shape[0] == width else F.pad(flat, (0, width - flat.shape[0]))


def _get_parameters(linear: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return linear.weight, linear.bias


def _list_matrices(linear: Any, _: Species) -> list[torch.Tensor]:
    return [linear.weight.mT]


def _list_biases(linear: Any, _: Species) -> list[torch.Tensor]:
    return [linear.bias]


def _list_so2_matrices(module: Any, systems: Species) -> list[torch.Tensor]:
    """Above order 0, a weight holds the real part and then the imaginary part."""
    first, *others = (
        systems.compute_weight_sets(linear.weights, 0)[0] if hasattr(linear, "weights") else linear.weight
        for linear in (module.fc_m0, *(order.fc for order in module.so2_m_conv))
    )
    return [first.T, *(weight.unflatten(0, (2, -1)).mT for weight in others)]


def _list_so2_biases(module: Any, _: Species) -> list[torch.Tensor]:
    return [module.fc_m0.bias]


def _list_gated_matrices(module: Any, _: Species) -> list[torch.Tensor]:
    weight = module.so3_linear_1.weight
    return [torch.cat([module.scalar_mlp[0].weight, weight[0]]).T, weight[1:].mT]


def _list_gated_biases(module: Any, _: Species) -> list[torch.Tensor]:
    return [module.scalar_mlp[0].bias, module.so3_linear_1.bias]


def _list_norm_parameters(module: Any, _: Species) -> list[torch.Tensor]:
    """The bias, and the weights of each degree."""
    if hasattr(module, "norm_l0"):
        return [module.norm_l0.bias, module.norm_l0.weight, module.affine_weight]
    return [module.affine_bias, module.affine_weight]
