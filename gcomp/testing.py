"""Measures equivariance, for `gcomp verify` and for your own tests."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from gcomp.action import act
from gcomp.compiler import check_text
from gcomp.support.torch_internals import pytree
from gcomp.symbolic.groups import FiniteGroup, generate_group

# Relative to the largest entry of a result. They allow for the rounding errors of a deep model.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}

Action = Callable[[Any, Any], Any]

_SAMPLE_COUNT = 4


def assert_equivariant(
    model: Callable[..., Any],
    *arguments: Any,
    group: str | None = None,
    inputs: Sequence[str | None] | None = None,
    outputs: Sequence[str | None] | None = None,
    elements: Iterable[Any] | None = None,
    tolerance: float | None = None,
) -> float:
    """Raises an AssertionError unless acting on the arguments does the same as acting on the results.

    A built model knows its types. For any other function give the `group`, and a type as a spec writes it
    for each of its `inputs` and `outputs`, with None for an invariant value. The default `elements` are all
    elements of a small finite group, or else a few fixed ones. Returns the largest relative error.
    """
    actions, default_elements = _resolve_actions(model, group, inputs, outputs)
    results = pytree.tree_leaves(model(*arguments))
    for name, typed, values in zip(("arguments", "results"), actions, (arguments, results)):
        if len(typed) != len(values):
            raise TypeError(f"there are {len(values)} {name}, but types for {len(typed)}")
    if not any(result.any() for result in results):
        raise AssertionError("all results are zero, so these arguments show nothing about equivariance")
    if tolerance is None:
        tolerance = max(TOLERANCES.get(result.dtype, 0.0) for result in results)
    errors = []
    for element in default_elements if elements is None else elements:
        errors.append(compute_equivariance_error(model, arguments, results, element, *actions))
        if errors[-1] > tolerance:
            description = element.tolist() if hasattr(element, "tolist") else element
            raise AssertionError(
                f"not equivariant under the element {description}: the error is {errors[-1]:.1e} of the "
                f"largest result, and {tolerance:.0e} is allowed"
            )
    if not errors:
        raise ValueError("there are no elements to test")
    return max(errors)


def _resolve_actions(
    model: Any, group: str | None, inputs: Sequence[str | None] | None, outputs: Sequence[str | None] | None
) -> tuple[tuple[list[Action], list[Action]], list[Any]]:
    """Return the actions on the arguments, the actions on the results, and the default elements."""
    if group is None and inputs is None and outputs is None and hasattr(model, "outputs"):
        return get_port_actions(model), list_common_elements(model.outputs)
    if group is None or inputs is None or outputs is None:
        raise TypeError("give `group`, `inputs` and `outputs` together; a built model needs none of them")
    (checked,) = check_text(f"group {group}\nmodel M(x: trivial) {{ return x }}", name="group").models

    def get_actions(types: Sequence[str | None]) -> list[Action]:
        return [partial(act, group, type) if type else lambda _, x: x for type in types]

    return (get_actions(inputs), get_actions(outputs)), sample_elements(group, checked.builder.group.finite)


def get_port_actions(model: Any) -> tuple[list[Action], list[Action]]:
    return [port.act for port in model.inputs.values()], [port.act for port in model.outputs]


def list_common_elements(ports: Sequence[Any]) -> list[Any]:
    """Return the elements that act on every output port, since `restrict` may have narrowed some."""
    if exact := [port.exact_elements for port in ports if port.exact_elements]:
        return [element for element in exact[0] if all(element in elements for elements in exact)]
    if not ports[0].generators:
        return sample_elements(ports[0].group, None)
    declared_group = generate_group(ports[0].generators[0])
    subgroups = [group for port in ports if (group := generate_group(port.generators[1])).is_listed]
    if not subgroups:
        return sample_elements(declared_group.name, declared_group)
    common = [m for m in subgroups[0].elements if all(m in group.index_by_matrix for group in subgroups)]
    return [as_element(declared_group, matrix) for matrix in common]


def as_element(group: FiniteGroup, matrix: Any) -> int | list[int]:
    """Convert a matrix of `group` to the element argument of `act`."""
    return group.index_by_matrix[matrix] if group.is_listed else torch.tensor(matrix).argmax(0).tolist()


def sample_elements(name: str, finite: FiniteGroup | None) -> list[Any]:
    """Return all elements, the generators of a group too large to enumerate, or a few matrices."""
    if finite:
        return [as_element(finite, matrix) for matrix in finite.elements]
    generator, size = torch.Generator().manual_seed(0), int(name[-1])
    skews = torch.randn(_SAMPLE_COUNT, size, size, generator=generator, dtype=torch.float64, device="cpu")
    rotations = torch.linalg.matrix_exp(skews - skews.mT)
    reflection = rotations.new_tensor([1, -1] if size == 2 else [-1, -1, -1])
    return [matrix * reflection if name[0] == "O" and n % 2 else matrix for n, matrix in enumerate(rotations)]


def compute_equivariance_error(
    model: Callable[..., Any],
    arguments: Sequence[Any],
    results: Sequence[torch.Tensor],
    element: Any,
    input_actions: Sequence[Action],
    output_actions: Sequence[Action],
) -> float:
    """Return the relative error under `element`. `results` is the output of `model` on `arguments`."""
    actual = pytree.tree_leaves(model(*(action(element, x) for action, x in zip(input_actions, arguments))))
    expected = (action(element, result) for action, result in zip(output_actions, results))
    return max(map(compute_relative_error, actual, expected))


def compute_relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the largest error over the largest expected entry, or infinity for a shape mismatch or a NaN."""
    if actual.shape != expected.shape:
        return math.inf
    if actual.equal(expected.to(actual)):
        return 0.0
    error = ((actual - expected).abs().max() / expected.abs().max()).item()
    return math.inf if math.isnan(error) else error
