"""The table in which each file of models enters its own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .machine import Model


class Models:
    """``@models.of(len)`` adds one."""

    def __init__(self) -> None:
        self._table: dict[int, tuple[Any, Model]] = {}

    def of(self, *callees: Any) -> Callable[[Model], Model]:
        def add(model: Model) -> Model:
            self._table.update({id(callee): (callee, model) for callee in callees})
            return model

        return add

    def each(self, *callees: Any) -> Callable[[Model], Model]:
        """For a model that takes the callee before the machine."""

        def add(model: Model) -> Model:
            for callee in callees:
                self.of(callee)(functools.partial(model, callee))
            return model

        return add

    def define(self, definition: Callable[..., Any], *callees: Any) -> None:
        """Run a function of definitions.py in their place."""
        self.of(*callees)(lambda machine, /, *args, **kwargs: machine.call(definition, *args, **kwargs))

    def find(self, callee: Any) -> Model | None:
        return self._table.get(id(callee), (None, None))[1]
