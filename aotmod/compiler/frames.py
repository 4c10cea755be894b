"""Follows the running code line by line, to record the globals, closures and class attributes that it uses."""

from __future__ import annotations

import builtins
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ..plan.constants import MISSING, is_constant
from ..plan.paths import FN
from ..runtime import torch_api as runtime_api
from ..runtime.describe import definition, qualified_name
from . import torch_api, trust
from .bytecode import Use, analyse
from .failure import MOVE_OUT
from .functions import Functions

if TYPE_CHECKING:
    from .observer import Observer

Tracer = Callable[[types.FrameType, str, Any], Any]

_UNWATCHED = ("__torch_dispatch__", "_find_and_load", "__del__")  # fake kernels, imports and finalisers


class Frames:
    def __init__(self, observer: Observer) -> None:
        self.observer, self.reads = observer, observer.reads
        self.functions = Functions(observer)
        self.memoised: set[types.CodeType] = set()  # the code behind each lru_cache that has been seen
        self.checkpoints = 0  # how many calls of torch.utils.checkpoint are under way
        self.checkpointed = False
        self.bypasses_hooks = False
        self.place = definition(observer.reads.values[FN])  # the user's line that ran last
        self.native = ""  # a function of an extension that this line names
        self.in_user_code = False
        self.last_loop: tuple[str, int] | None = None
        self._loops = False

    def loop_place(self) -> list[Any] | None:
        return list(self.place) if self._loops else None

    def current_code(self) -> types.CodeType | None:
        frame: Any = sys._getframe()
        while frame and frame.f_trace != self._on_line:
            frame = frame.f_back
        return frame and frame.f_code

    def on_call(self, frame: types.FrameType, event: str, _: Any) -> Tracer | None:
        observer, code = self.observer, frame.f_code
        if observer.muted:
            return None
        module = frame.f_globals.get("__name__")
        if code.co_name in _UNWATCHED or str(module).startswith(torch_api.TRACING_MODULES):
            observer.muted += 1
            return self._until_return(frame, lambda: setattr(observer, "muted", observer.muted - 1))
        with observer.quiet():
            if trust.is_trusted(module):
                return self._enter_trusted(frame, str(module))
            self.functions.enter(frame)
            observer.builtins.install(frame)
            self.bypasses_hooks |= code.co_name != "__setattr__" and not {"__setattr__", "__set__"}.isdisjoint(code.co_names)
        return self._on_line

    @staticmethod
    def _until_return(frame: types.FrameType, finish: Callable[[], None]) -> Tracer:
        def tracer(frame: types.FrameType, event: str, _: Any) -> Tracer:
            if event == "return":
                finish()
            return tracer

        frame.f_trace_lines = False
        return tracer

    def _enter_trusted(self, frame: types.FrameType, module: str) -> Tracer | None:
        observer, name = self.observer, frame.f_code.co_name
        if module in (torch_api.PYTREE_MODULE, "copy"):
            observer.builtins.install(frame)
        elif module == "torch.nn.modules.module" and name == "_call_impl":
            hooks = self.reads.take(observer.locate(sys.modules[module]), "vars")
            for kind in runtime_api.GLOBAL_HOOK_NAMES:
                read = self.reads.take(hooks, "item", kind)
                if self.reads.constant(read, "len"):
                    observer.see(read, raw=True)
        elif module == "torch.utils.hooks" and name == "setup_input_hook":
            observer.refuse("calls a module that has a backward hook", "Put the hook on the compiled layer itself.")
        elif module == "torch.autograd.function" and name == "apply" and "cls" in frame.f_locals:
            # Function.apply never reaches the torch function mode, which would swap real tensors for fakes.
            variables = frame.f_locals
            variables["args"] = observer.tensors.convert(variables["args"])
            for method in ("forward", "setup_context", "backward"):
                observer.see_class_attribute(variables["cls"], method)
        elif module == "torch.utils.checkpoint" and name == "checkpoint":
            return self._enter_checkpoint(frame)
        elif name in trust.IMPURE_IN_TORCH and module.startswith("torch") and not self.checkpoints:
            observer.refuse(f"calls {module}.{name}", MOVE_OUT)
        return None

    def _enter_checkpoint(self, frame: types.FrameType) -> Tracer:
        """Either kind is traced as a plain call whose nodes the partitioner is asked to recompute."""
        variables = frame.f_locals
        if any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in self.observer.tensors.convert(variables["args"])):
            variables["use_reentrant"] = False
        self.checkpoints += 1
        self.checkpointed = True
        return self._until_return(frame, lambda: setattr(self, "checkpoints", self.checkpoints - 1))

    def _on_line(self, frame: types.FrameType, event: str, result: Any) -> Tracer:
        observer, code = self.observer, frame.f_code
        if observer.muted:
            return self._on_line
        with observer.quiet():
            observer.shapes.place_guards(self.loop_place)
            if event == "line":
                self._note_place(frame)
                for use in analyse(code).uses.get(frame.f_lineno, ()):
                    self._use(frame, use)
            elif event == "return":
                if code in self.memoised and not is_constant(result) and observer.tensors.holds_traced(result):
                    observer.refuse("keeps a tensor in an lru_cache", "Keep it in a buffer, or compute it each time.")
                caller = frame.f_back
                if caller and caller.f_trace == self._on_line:
                    self._note_place(caller)
                    if observer.is_namespace(result) and id(result) in self.reads.first:
                        observer.see_attributes(self.reads.first[id(result)], caller.f_code)
        return self._on_line

    def _note_place(self, frame: types.FrameType) -> None:
        """Messages name the user's line. A built-in layer compiled by itself has only torch's lines."""
        users = trust.is_users(frame.f_globals.get("__name__")) and not frame.f_code.co_filename.startswith(trust.STDLIB)
        if (users or not self.in_user_code) and not frame.f_code.co_filename.startswith("<frozen"):
            self.place, self.in_user_code = (frame.f_code.co_filename, frame.f_lineno), users
            self._loops, self.native = frame.f_lineno in analyse(frame.f_code).loops, ""
            self.last_loop = self.place if self._loops and users else self.last_loop

    def _use(self, frame: types.FrameType, use: Use) -> None:
        observer, code = self.observer, frame.f_code
        if use.scope == "global":
            found = [self.reads.take(scope, "item", use.name) for scope in self.functions.global_reads(code)]
        else:
            found = self.functions.cell_reads(code, use.name) if use.scope == "free" else []
        if found and use.rebinds:
            observer.refuse(f"assigns to the outer variable {use.name}", "Keep it on the module, where writes are replayed.")
        if not found and not use.rebinds:
            value = frame.f_locals.get(use.name)
            if isinstance(value, (type, types.ModuleType)) and not observer.builtins.is_replacement(value):
                found = [read for read in [observer.locate(value, or_fail=False)] if read is not None]
        for read in found:
            if observer.builtins.is_replacement(self.reads.values[read]):
                self.reads.values[read] = MISSING
            if self.reads.values[read] is MISSING and use.scope == "global":
                self._use_builtin(frame, use.name)
            self._follow(frame, read, use)

    def _use_builtin(self, frame: types.FrameType, name: str) -> None:
        value = getattr(builtins, name, None)
        if name != "print" and trust.is_impure(value, qualified_name(value)):
            self.observer.refuse(f"calls {name}", MOVE_OUT)
        owner = frame.f_locals.get(frame.f_code.co_varnames[0]) if name == "super" and frame.f_code.co_argcount else None
        for base in type(owner).__mro__[1:] if id(owner) in self.reads.first else ():
            for attribute in analyse(frame.f_code).attributes & vars(base).keys():
                if trust.is_users(base.__module__) and not hasattr(vars(base)[attribute], "__get__"):
                    self.observer.see_class_attribute(base, attribute)

    def _follow(self, frame: types.FrameType, read: int, use: Use) -> None:
        """Guard ``torch.nn.functional.relu`` or ``CONFIG["scale"]``, and not all else that they hold."""
        observer, left = self.observer, list(use.attributes)
        while left and observer.is_namespace(self.reads.values[read]):
            read = observer.attribute(read, left.pop(0))
        value = self.reads.values[read]
        if use.assigns and not left and observer.is_namespace(value):
            observer.refuse(f"assigns to an attribute of {self.reads.label(read)}", "Keep it on the module, where writes are replayed.")
        if use.key and type(value) is dict and left in ([], ["get"]):
            key = use.key[1] if use.key[0] == "LOAD_CONST" else frame.f_locals.get(use.key[1], value)
            if (item := observer.raw.item(read, key)) is not None:
                read = item
        observer.see(read, raw=True)
        if observer.is_namespace(self.reads.values[read]) and (use.key or not isinstance(value, type)):
            observer.see_attributes(read, frame.f_code)
