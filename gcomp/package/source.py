"""The package's `__init__.py`: one `nn.Module` class for each model, whose `forward` runs the stored program.

Of the spec's text only names and types reach it. The names are identifiers, and none starts with an
underscore, as all that this module adds do.
"""

import keyword
from collections.abc import Collection, Sequence

from gcomp.algebra.sampling import get_axis_names
from gcomp.checker.inputs import Input
from gcomp.checker.model import CheckedModel
from gcomp.layers.framework.values import GraphInput, Grid, IndexInput

# The version is checked before anything else is imported, since another version may lack it.
_HEADER = '''\
"""Equivariant models, built by gcomp. To change them, edit the spec and build it again."""

from gcomp.runtime.stored import load_stored as _load_stored

_models = _load_stored(__spec__, {algebra_file!r})

import torch as _torch

from gcomp.runtime.graph import Graph as _Graph
from gcomp.runtime.model import Model as _Model

__all__ = {names!r}
'''


def print_models_module(models: Sequence[CheckedModel], algebra_file: str) -> str:
    header = _HEADER.format(algebra_file=algebra_file, names=[model.name for model in models])
    return "\n\n".join([header, *map(_print_class, models)])


def _get_parameter_name(name: str, all_names: Collection[str]) -> str:
    if not (keyword.iskeyword(name) or name == "self"):
        return name
    while (name := f"{name}_") in all_names:
        pass
    return name


def _print_class(model: CheckedModel) -> str:
    inputs = {_get_parameter_name(name, model.inputs): value for name, value in model.inputs.items()}
    parameters = (
        f"{name}: {'_Graph | ' * isinstance(x, GraphInput)}_torch.Tensor" for name, x in inputs.items()
    )
    tensors = ", ".join(["_torch.Tensor"] * len(model.outputs))
    # Quoted, since a model may be called `tuple`.
    results = tensors if len(model.outputs) == 1 else f'"tuple[{tensors}]"'
    lines = [
        f"class {model.name}(_Model, description=_models[{model.name!r}]):",
        f'    """A network for {model.builder.group.name}, with {model.parameter_count:,} parameters."""',
        "",
        f"    def forward(self, {', '.join(parameters)}) -> {results}:",
        '        """Takes:',
        *(f"            {name}: {_describe_shape(value)}" for name, value in inputs.items()),
        "",
        "        Returns:",
        *(f"            {_describe_shape(output)}" for output in model.outputs),
        '        """',
        f"        return self._run({', '.join(inputs)})",
    ]
    return "\n".join(lines) + "\n"


def _describe_shape(value: Input) -> str:
    if isinstance(value, GraphInput):
        return "a gcomp.Graph, or [2, edges] integers with the senders in row 0"
    if isinstance(value, IndexInput):
        return f"[{value.domain}] integers from 0 to {value.count - 1}"
    domain = value.domain
    if isinstance(domain, Grid):
        sides = ", ".join(map(str, domain.shape or get_axis_names(len(domain.sides))))
        return f"[batch, {value.type.dim}, {sides}], {value.type}"
    return f"[{domain}, {value.type.dim}], {value.type}"
