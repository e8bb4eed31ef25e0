"""Checks the arguments of a model's call, and measures them."""

from typing import Any

import torch

from gcomp.algebra.sampling import describe_violation, get_axis_names
from gcomp.runtime.checks import check_dtype, check_integers, check_tensor
from gcomp.runtime.graph import Graph, as_graph
from gcomp.runtime.index import PreparedIndex
from gcomp.runtime.ports import IndexSpec, TensorSpec, is_odd_square

_EXPECTED_SIZES = {
    "grid": "grids of one batch and size",
    "rows": "the same number of rows, with equal leading dimensions",
    "batch": "one batch shape",
}


def check_rows(model: Any, name: str, x: Any, reference: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Returns `x` and its row count."""
    _check_feature(spec := model.inputs[name], x, reference)
    if x.dim() != 2 or x.shape[1] != spec.width:
        raise ValueError(_describe_shape_error(spec, f"rows, {spec.width}", x))
    return x, x.shape[0]


def check_leading_dimensions(
    model: Any, name: str, x: Any, reference: torch.Tensor
) -> tuple[torch.Tensor, int]:
    """For a plain feature or index. Returns `x` with its leading dimensions flattened, and its row count."""
    spec = model.inputs[name]
    if isinstance(spec, IndexSpec):
        _check_tensor(spec, x, reference)
        return check_index(model, name, x if x.dim() == 1 else x.flatten(), reference)
    _check_feature(spec, x, reference)
    if x.dim() == 0 or x.shape[-1] != spec.width:
        raise ValueError(_describe_shape_error(spec, f"..., {spec.width}", x))
    x = x if x.dim() == 2 else x.reshape(-1, spec.width)
    return x, x.shape[0]


def get_leading_shape(x: torch.Tensor, is_index: bool) -> torch.Size:
    return x.shape if is_index else x.shape[:-1]


def restore_leading_dimensions(x: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return x if len(shape) == 1 else x.reshape(*shape, x.shape[1])


def check_grid(model: Any, name: str, x: Any, reference: torch.Tensor) -> tuple[Any, ...]:
    """Returns `x`, the pixel count of the whole batch, the batch size and the sides."""
    _check_feature(spec := model.inputs[name], x, reference)
    names = get_axis_names(len(spec.windows))
    fits = x.dim() == 2 + len(names) and x.shape[1] == spec.width
    if not fits or (spec.shapes and not any(x.shape[2:] == shape for shape in spec.shapes)):
        sides = ", ".join([str(side) for side in (spec.shapes[0] if spec.shapes else names)])
        raise ValueError(_describe_shape_error(spec, f"batch, {spec.width}, {sides}", x))
    if spec.hexagonal and not is_odd_square(x.shape[2:]):
        message = _describe_shape_error(spec, f"batch, {spec.width}, n, n", x)
        raise ValueError(f"{message}: a hexagon needs an odd n")
    pixels = x.shape[0]
    for axis, windows, length in zip(names, spec.windows, x.shape[2:]):
        for window in windows:
            if not window.fits(length):
                raise ValueError("; ".join(describe_violation(windows, length, axis, name)))
        pixels = pixels * length
    return (x, pixels, x.shape[0], *x.shape[2:])


def check_index(model: Any, name: str, x: Any, reference: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Returns `x` and its row count. The layers that read the entries check their range."""
    _check_tensor(spec := model.inputs[name], x, reference)
    check_integers(name, x)
    if x.dim() != 1:
        raise ValueError(_describe_shape_error(spec, "rows", x))
    return x, x.shape[0]


def check_same_size(layer: str, kind: str, first: str, second: str, size: Any, other: Any) -> None:
    """Each size is a row count or a shape."""
    if size != other:
        expected = _EXPECTED_SIZES.get(kind, f"the same number of {kind}")
        size, other = (list(x) if isinstance(x, tuple) else x for x in (size, other))
        raise ValueError(
            f"`{layer}` needs {expected}, but gets {size} from {first} and {other} from {second}"
        )


def prepare_graph(
    value: Any, name: str, reference: torch.Tensor, node_count: int | None, is_exact: bool
) -> tuple[PreparedIndex, PreparedIndex, int, int, int]:
    """Return the prepared senders and receivers, and the counts of edges, senders and receivers. Unless it
    `is_exact`, `node_count` applies only to a bare edge index."""
    is_checked = is_exact or not isinstance(value, Graph)
    graph = as_graph(value, node_count if is_checked else None, None, name, reference.device)
    return graph.senders, graph.receivers, graph.num_edges, graph.num_nodes, graph.num_receivers


def prepare_batch(
    value: Any, name: str, reference: torch.Tensor, node_count: int | None
) -> tuple[PreparedIndex, int, int]:
    """Return the prepared index from nodes to graphs, and the counts of both."""
    if not isinstance(value, Graph) or value.batch is None:
        raise TypeError(
            f"the model pools nodes, so {name} should be a gcomp.Graph(edge_index, num_nodes, batch=batch); "
            f"got {'one with no batch' if isinstance(value, Graph) else 'a ' + type(value).__name__}"
        )
    as_graph(value, None, None, name, reference.device)
    if node_count is not None and value.num_receivers != node_count:
        raise ValueError(f"the batch of {name} should have {node_count} nodes, got {value.num_receivers}")
    return value.batch, value.num_receivers, value.batch.targets


def _check_tensor(spec: TensorSpec, x: Any, reference: torch.Tensor) -> None:
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit cannot trace a gcomp model; use torch.export, or gcomp.export")
    check_tensor(spec.name, x, reference, "the model")


def _check_feature(spec: TensorSpec, x: Any, reference: torch.Tensor) -> None:
    _check_tensor(spec, x, reference)
    check_dtype(spec.name, x, reference, "the model")


def _describe_shape_error(spec: TensorSpec, expected: str, x: torch.Tensor) -> str:
    return f"{spec.name} is `{spec.text}`, so it should have the shape [{expected}]; got {list(x.shape)}"
