"""The registry of layers. A layer's Python signature is its signature in the language."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, Literal, get_args, get_origin

import gcomp.layers

# The value of `padding=same`. It is in no `Literal` annotation, so a variable of this name takes precedence.
SAME = "same"


@dataclass(frozen=True)
class LayerDefinition:
    """`rule` takes a `Site` and then `parameters`. `aliases` are other libraries' names for the layer."""

    rule: Callable[..., Any]
    parameters: tuple[inspect.Parameter, ...]
    aliases: tuple[str, ...]


_layers: dict[str, LayerDefinition] = {}


def layer[Rule: Callable[..., Any]](name: str, aliases: tuple[str, ...] = ()) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _layers[name] = LayerDefinition(rule, tuple(inspect.signature(rule).parameters.values())[1:], aliases)
        return rule

    return register


@cache
def load_layers() -> dict[str, LayerDefinition]:
    for module in pkgutil.iter_modules(gcomp.layers.__path__):
        import_module(f"gcomp.layers.{module.name}")
    return _layers


def get_enum_values(annotation: Any) -> tuple[str, ...]:
    return get_args(annotation) if get_origin(annotation) is Literal else ()


@cache
def list_enum_values() -> frozenset[str]:
    """Return the enum values of all layers' parameters, such as `max`."""
    parameters = (parameter for layer in load_layers().values() for parameter in layer.parameters)
    values = (value for parameter in parameters for value in get_enum_values(parameter.annotation))
    return frozenset((*values, SAME))
