"""The base class of built models."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from gcomp.runtime.driver import Driver
from gcomp.runtime.ports import FeatureSpec, TensorSpec
from gcomp.runtime.schema import Schema, SchemaModule
from gcomp.runtime.scopes import BatchNorm, Entry, Scope, ScopeContainer, connect_scopes


class Description(NamedTuple):
    inputs: dict[str, TensorSpec]
    outputs: tuple[FeatureSpec, ...]
    state: list[Entry]
    schema: Schema
    driver: Driver


class Model(ScopeContainer, SchemaModule):
    """`inputs` maps the name of each argument to its type; `outputs` holds the type of each result."""

    inputs: ClassVar[dict[str, TensorSpec]]
    outputs: ClassVar[tuple[FeatureSpec, ...]]
    _state: ClassVar[list[Entry]]
    _schema: ClassVar[Schema]
    _driver: ClassVar[Driver]
    # Creates an uninitialised instance in any process. Set only on classes whose package is in the cache.
    _blank: ClassVar[Callable[[], Any]]

    def __init_subclass__(cls, description: Description | None = None) -> None:
        super().__init_subclass__()
        if description:
            cls.inputs, cls.outputs, cls._state, cls._schema, cls._driver = description

    def __init__(self) -> None:
        super().__init__()
        norms = {tuple(entry.path[:-1]) for entry in self._state if entry.path[-1] == "running_var"}
        for entry in self._state:
            owner: Any = self
            for depth, name in enumerate(entry.path[:-1], 1):
                if not hasattr(owner, name):
                    owner.add_module(name, BatchNorm() if tuple(entry.path[:depth]) in norms else Scope())
                owner = getattr(owner, name)
            owner.register_entry(entry)
        connect_scopes(self)

    def _run(self, *arguments: Any) -> Any:
        results = self._driver.run([self, *arguments], ())
        return results[0] if len(results) == 1 else tuple(results)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        connect_scopes(self)

    def _get_schema(self) -> Schema:
        return self._schema

    def reset_parameters(self) -> None:
        """Reinitialise the weights and the running statistics."""
        for path in dict.fromkeys(".".join(entry.path[:-1]) for entry in self._state):
            self.get_submodule(path).reset_parameters()  # type: ignore[operator]

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A subclass is the user's, and pickles by its name.
        blank = vars(type(self)).get("_blank")
        return (blank, (), self.__getstate__()) if blank else super().__reduce_ex__(protocol)
