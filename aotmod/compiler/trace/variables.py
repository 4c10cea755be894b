"""Guards the globals, closures and imports that a line uses, just before it runs."""

from __future__ import annotations

import builtins
import importlib.util
import types
from typing import TYPE_CHECKING

import torch

from ...plan.constants import MISSING, is_constant
from ...runtime.call.describe import qualified_name
from ..torch_api import fakes as fakes_api
from ..torch_api import symbolic as symbolic_api
from . import trust
from .bytecode import Use, analyse
from .failure import MOVE_OUT, Restart
from .functions import LRU_CACHE, Functions
from .namespaces import is_namespace

if TYPE_CHECKING:
    from .observer import Observer

_KEEP_ON_MODULE = "Keep it on the module, where writes are replayed."


class Variables:
    def __init__(self, observer: Observer, functions: Functions) -> None:
        self.observer, self.reads, self.functions = observer, observer.reads, functions

    def use(self, frame: types.FrameType, use: Use) -> None:
        for read in self._find(frame, use):
            if use.rebinds:
                self.observer.refuse(f"assigns to the outer variable {use.name}", _KEEP_ON_MODULE)
            if self.reads.values[read] is MISSING and use.scope == "global":
                self._use_builtin(frame, use)
            self._follow(frame, read, use)

    def _find(self, frame: types.FrameType, use: Use) -> list[int]:
        observer, code = self.observer, frame.f_code
        if use.scope == "global":
            return [self.reads.take(scope, "item", use.name) for scope in self.functions.global_reads(code)]
        if use.scope == "free" and (cells := self.functions.cell_reads(code, use.name)):
            return cells
        if use.scope == "import":
            try:
                name = importlib.util.resolve_name(use.name, frame.f_globals.get("__package__"))
                return [self.reads.take(0, "import", name)]
            except ImportError:
                return []
        value = frame.f_locals.get(use.name)
        if type(value) in symbolic_api.SYMBOLIC and use.attributes[:1] == ["__class__"]:
            self._give_up_symbols()
        if use.rebinds or not isinstance(value, (type, types.ModuleType)) or observer.builtins.is_replacement(value):
            return []
        return [read for read in [observer.locate(value, or_fail=False)] if read is not None]

    def _give_up_symbols(self) -> None:
        """The line asks for a number's class in a way that a symbolic one cannot answer."""
        choices = self.observer.choices
        if self.observer.shapes.sources:
            choices.symbolic_ints = choices.symbolic_sizes = False
            raise Restart

    def _use_builtin(self, frame: types.FrameType, use: Use) -> None:
        code, value = frame.f_code, vars(builtins).get(use.name, object)
        owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if use.name != "print" and trust.is_impure(value, qualified_name(value)):
            self.observer.refuse(f"calls {use.name}", MOVE_OUT)
        if use.name in ("int", "float", "bool") and frame.f_lineno in analyse(code).matching:
            self._give_up_symbols()
        if (
            use.name in ("list", "dict")
            and use.attributes[:1] not in ([], ["fromkeys"])
            and not isinstance(owner, value)
        ):
            self.observer.refuse(f"calls {use.name}.{use.attributes[0]} unbound", "Call the container's own method.")
        for base in type(owner).__mro__[1:] if use.name == "super" and id(owner) in self.reads.first else ():
            for attribute in analyse(code).attributes & vars(base).keys():
                if trust.is_users(base.__module__) and not hasattr(vars(base)[attribute], "__get__"):
                    self.observer.see_class_attribute(base, attribute)

    def _follow(self, frame: types.FrameType, read: int, use: Use) -> None:
        """Guard ``torch.nn.functional.relu`` or ``CONFIG["scale"]``, and not all else that they hold."""
        observer, left = self.observer, list(use.attributes)
        while left and is_namespace(self.reads.values[read]):
            read = observer.namespaces.attribute(read, left.pop(0))
        value = self.reads.values[read]
        if use.assigns and not left and is_namespace(value):
            observer.refuse(f"assigns to an attribute of {self.reads.label(read)}", _KEEP_ON_MODULE)
        if left and isinstance(value, torch.Tensor) and left[0] in vars(value):
            observer.see_step(self.reads.take(read, "vars"), "item", left[0], raw=True)
        key = use.key and (use.key[1] if use.key[0] == "LOAD_CONST" else frame.f_locals.get(use.key[1], self))
        if type(value) is LRU_CACHE and use.called and not left and is_constant(key):
            with fakes_api.without_modes(), fakes_api.without_function_modes():  # what it remembers can change
                observer.see_step(read, "call_with" if use.key else "call", key, raw=True)
        if use.key and not (use.called and not left) and left in ([], ["get"]):
            read = observer.raw.entry(read, key, use.indexed) or read
        observer.see(read, raw=True)
