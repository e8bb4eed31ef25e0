"""Tests the symmetry that `gcomp check` reports for a model, and its kernels against the reference."""

import math
import os
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from gcomp import testing
from gcomp.checker.model import CheckedModel
from gcomp.checker.symmetry import find_point_symmetry, find_translations, is_steered
from gcomp.cli.rotations import list_other_elements, measure_rotation_error
from gcomp.layers.framework.values import Feature, Grid, list_approximate_layers
from gcomp.runtime.model import Model as Module
from gcomp.runtime.samples import SampleSizes, draw_sample_inputs
from gcomp.support.diagnostics import format_count
from gcomp.support.torch_internals import pytree
from gcomp.symbolic.groups import lattice_group
from gcomp.symbolic.quadrature import SAMPLE_SYMMETRIES
from gcomp.symbolic.steerable import list_subgroup_elements

_TOLERANCE = testing.TOLERANCES[torch.float64]


class CheckResult(NamedTuple):
    """`tolerance` is None for a symmetry that the checker does not claim."""

    subject: str
    error: float
    tolerance: float | None
    is_approximate: bool = False

    @property
    def has_failed(self) -> bool:
        return self.tolerance is not None and self.error > self.tolerance

    def __str__(self) -> str:
        unclaimed_verdict = "approx" if self.is_approximate else "lost" if self.error > _TOLERANCE else "note"
        verdict = "FAILED" if self.has_failed else "ok" if self.tolerance else unclaimed_verdict
        allowed = f" (allowed: {self.tolerance:.0e})" if self.has_failed else ""
        return f"  {verdict:6} {self.error:7.1e}  {self.subject}{allowed}"


def verify_model(model: CheckedModel, module: Module, side: int) -> Iterator[CheckResult]:
    """Modifies the weights of `module`, and runs on torch's default device."""
    shift_symmetry = find_translations(model)
    # Cyclic shifts need a whole number of periods.
    period = math.lcm(*shift_symmetry.period) if shift_symmetry and shift_symmetry.cyclic else 1
    sizes = SampleSizes(batch=3, side=-(-side // period) * period, nodes=12, edges=60)
    arguments = draw_sample_inputs(module, sizes, torch.float64)
    _perturb_weights(module.double())
    # Dropout draws a new mask at each call.
    modes = (
        (False,) if any(f.site.layer in ("dropout", "drop_path") for f in model.features) else (True, False)
    )
    with torch.no_grad():
        if not all(result.any() for result in pytree.tree_leaves(module.eval()(*arguments))):
            yield CheckResult("a result is zero on the sample inputs, so it is not tested", 0.0, None)
        by_mode = (_check_symmetries(model, deepcopy(module).train(mode), arguments) for mode in modes)
        yield from (max(results, key=lambda result: result.error) for results in zip(*by_mode))
    yield from _check_kernels(module, arguments)


@torch.no_grad()
def _perturb_weights(module: Module) -> None:
    """Perturb constant weights: a bias of zero or a scale of one would hide an error."""
    for weight in module.parameters():
        if weight.numel() and (weight == weight.flatten()[0]).all():
            weight.add_(0.3 * torch.randn_like(weight))


def _check_symmetries(model: CheckedModel, module: Module, arguments: Sequence[Any]) -> Iterator[CheckResult]:
    group, preserved = model.builder.group, find_point_symmetry(model.builder.group, model.features)
    results, actions = pytree.tree_leaves(module(*arguments)), testing.get_port_actions(module)

    def measure_error(elements: Sequence[Any], actions: Sequence[Any]) -> float:
        compute_error = partial(testing.compute_equivariance_error, module, arguments, results)
        return max(compute_error(element, *actions) for element in elements)

    elements, lost = testing.sample_elements(group.name, group.finite), []
    if preserved.group and (is_steered(group, model.features) or not group.finite):
        candidates = list_subgroup_elements(group.abstract, preserved.group)
        elements = [candidates[index] for index in preserved.element_indices]
        if not preserved.approximate:
            acting_elements = (np.asarray(e).tolist() for e in testing.list_common_elements(module.outputs))
            lost = [element for element in acting_elements if element not in elements]
    elif preserved.group and group.finite:
        claimed = [preserved.group.elements[index] for index in preserved.element_indices]
        acting = [g for output in model.outputs if (g := output.group.finite) and g.is_listed]
        common = (m for m in preserved.group.elements if all(m in g.index_by_matrix for g in acting))
        elements = [testing.as_element(group.finite, matrix) for matrix in claimed]
        lost = [testing.as_element(group.finite, matrix) for matrix in common if matrix not in claimed]
    name = preserved.name
    if (approximate_layers := list_approximate_layers(model.features)) and not preserved.group:
        subject = f"{name}, at {len(elements)} elements, through {', '.join(approximate_layers)}"
        yield CheckResult(subject, measure_error(elements, actions), None, is_approximate=True)
        name = SAMPLE_SYMMETRIES[group.name]
        elements = list(lattice_group(name).definition.matrices)
    subject = f"{name}, at {format_count(len(elements), 'element')}"
    yield CheckResult(subject, measure_error(elements, actions), _TOLERANCE)
    if lost:
        layers = ", ".join(dict.fromkeys(".".join(f.site.path) for f in model.features if f.site.broken))
        subject = f"the other {format_count(len(lost), 'element')} of {group.name}"
        yield CheckResult(f"{subject}, through {layers or 'a subgroup'}", measure_error(lost, actions), None)
    if approximate := preserved.approximate:
        others = list_other_elements(group.abstract, approximate, elements)
        subject = f"{approximate}, at {format_count(len(others), 'other element')}"
        subject += ", on smooth inputs" * group.is_steerable
        yield CheckResult(
            subject, measure_rotation_error(module, arguments, others), None, is_approximate=True
        )
    if (translations := find_translations(model)) and translations.cyclic:
        shifts = [[partial(_shift_feature, x) for x in xs] for xs in (model.inputs.values(), model.outputs)]
        error = measure_error(torch.tensor(translations.period).diag().tolist(), shifts)
        yield CheckResult(f"cyclic shifts by {translations.period}", error, _TOLERANCE)


def _shift_feature(declared: object, shift: Sequence[int], x: Any) -> Any:
    """Roll `x` if `declared` is a grid feature. `shift` is in pixels of the model's input."""
    if not (isinstance(declared, Feature) and isinstance(declared.domain, Grid)):
        return x
    local_shift = [int(n / side.spacing) for n, side in zip(shift, declared.domain.sides)]
    return x.roll(local_shift, list(range(2, x.dim())))


def _check_kernels(module: Module, arguments: Sequence[Any]) -> Iterator[CheckResult]:
    """Gradients are compared in float64 alone: float32's rounding flips a `relu` now and then."""
    with mock.patch.dict(os.environ, GCOMP_BACKEND="reference"):
        inference, (results, gradients) = _run_inference(module, arguments), _run_training(module, arguments)
    float32_arguments = [x.float() if _is_feature(x) else x for x in arguments]
    actual_results, actual_gradients = _run_training(module, arguments)
    for subject, actual, expected, dtype in (
        ("results", _run_inference(module, arguments) + actual_results, inference + results, "float64"),
        ("gradients", actual_gradients, gradients, "float64"),
        ("results", _run_inference(deepcopy(module).float(), float32_arguments), inference, "float32"),
    ):
        error = max(map(testing.compute_relative_error, actual, expected), default=0.0)
        tolerance = testing.TOLERANCES[getattr(torch, dtype)]
        yield CheckResult(f"kernels against the reference: {subject} in {dtype}", error, tolerance)


@torch.no_grad()
def _run_inference(module: Module, arguments: Sequence[Any]) -> list[torch.Tensor]:
    return pytree.tree_leaves(module.eval()(*arguments))


def _run_training(module: Module, arguments: Sequence[Any]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Return the results and the gradients. Those of the weights are concatenated, as some are near zero."""
    module = deepcopy(module).train()
    arguments = [x.detach().requires_grad_() if _is_feature(x) else x for x in arguments]
    features = list(filter(_is_feature, arguments))
    torch.manual_seed(0)
    results = pytree.tree_leaves(module(*arguments))
    loss = torch.stack([(x * torch.randn(x.shape, dtype=x.dtype)).sum() for x in results]).sum()
    if not loss.requires_grad:
        return results, []
    gradients = torch.autograd.grad(loss, [*features, *module.parameters()], materialize_grads=True)
    weights = [gradient.flatten() for gradient in gradients[len(features) :]]
    return results, [*gradients[: len(features)], *([torch.cat(weights)] if weights else [])]


def _is_feature(argument: object) -> bool:
    return isinstance(argument, torch.Tensor) and argument.is_floating_point()
