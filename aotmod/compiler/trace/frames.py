"""Follows the running code, call by call and line by line."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ...plan.constants import is_constant
from ...plan.paths import FN
from ...runtime import torch_api as runtime_api
from ...runtime.call.describe import definition
from ..torch_api import fakes as fakes_api
from . import trust
from .bytecode import analyse
from .failure import MOVE_OUT
from .functions import Functions
from .variables import Variables

if TYPE_CHECKING:
    from .observer import Observer

Tracer = Callable[[types.FrameType, str, Any], Any]

_UNWATCHED = ("__torch_dispatch__", "_find_and_load", "__del__")  # fake kernels, imports and finalisers


class Frames:
    def __init__(self, observer: Observer) -> None:
        self.observer, self.reads = observer, observer.reads
        self.functions = Functions(observer)
        self.variables = Variables(observer, self.functions)
        self.may_mutate = False  # some line that ran could change a container
        self.memoised: set[Any] = set()  # the code behind each lru_cache that has been seen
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

    def on_call(self, frame: types.FrameType, event: str, _: Any) -> Tracer | None:
        observer, code = self.observer, frame.f_code
        if observer.muted:
            return None
        module = frame.f_globals.get("__name__")
        if code.co_name in _UNWATCHED or str(module).startswith(fakes_api.TRACING_MODULES):
            observer.muted += 1
            return self._until_return(frame, lambda _: setattr(observer, "muted", observer.muted - 1))
        with observer.quiet():
            if trust.is_trusted(module):
                return self._enter_trusted(frame, str(module))
            self.functions.enter(frame)
            observer.namespaces.enter(code)
            if "__getattribute__" in code.co_names:
                observer.attributes.peek(
                    {text for text in (*code.co_consts, *frame.f_locals.values()) if type(text) is str}
                )
            observer.builtins.install(frame)
            self.bypasses_hooks |= code.co_name != "__setattr__" and not {"__setattr__", "__set__"}.isdisjoint(
                code.co_names
            )
        return self._on_line

    @staticmethod
    def _until_return(frame: types.FrameType, finish: Callable[[Any], None]) -> Tracer:
        def tracer(frame: types.FrameType, event: str, result: Any) -> Tracer:
            if event == "return":
                finish(result)
            return tracer

        frame.f_trace_lines = False
        return tracer

    def _enter_trusted(self, frame: types.FrameType, module: str) -> Tracer | None:
        observer, name = self.observer, frame.f_code.co_name
        if module in (fakes_api.PYTREE_MODULE, "copy", "dataclasses"):
            observer.builtins.install(frame)
        elif module == "torch.nn.modules.module" and name == "_call_impl":
            observer.see_class_attribute(observer.real_type(frame.f_locals["self"]), "__call__")
            hooks = self.reads.take(observer.locate(sys.modules[module]), "vars")
            for kind in runtime_api.GLOBAL_HOOK_NAMES:
                read = self.reads.take(hooks, "item", kind)
                if self.reads.constant(read, "len"):
                    observer.see(read, raw=True)
        elif module == "torch.utils.hooks" and name == "setup_input_hook":
            observer.refuse("calls a module that has a backward hook", "Put the hook on the compiled layer itself.")
        elif module.startswith(("torch.autograd.function", "aotmod")) and name == "apply" and "cls" in frame.f_locals:
            # Function.apply never reaches the torch function mode, which would swap real tensors for fakes.
            variables = frame.f_locals
            variables["args"] = observer.tensors.convert(variables["args"])
            for method in ("forward", "setup_context", "backward"):
                observer.see_class_attribute(variables["cls"], method)
            return self._until_return(frame, functools.partial(observer.regions.add, variables["args"]))
        elif module == "torch.utils.checkpoint" and name == "checkpoint":
            return self._enter_checkpoint(frame)
        elif name in trust.IMPURE_IN_TORCH and module.startswith("torch") and not self.checkpoints:
            observer.refuse(f"calls {module}.{name}", MOVE_OUT)
        return None

    def _enter_checkpoint(self, frame: types.FrameType) -> Tracer:
        """Either kind is traced as a plain call whose nodes the partitioner is asked to recompute."""
        variables = frame.f_locals
        if any(
            isinstance(arg, torch.Tensor) and arg.requires_grad
            for arg in self.observer.tensors.convert(variables["args"])
        ):
            variables["use_reentrant"] = False
        self.checkpoints += 1
        self.checkpointed = True
        return self._until_return(frame, lambda _: setattr(self, "checkpoints", self.checkpoints - 1))

    def _on_line(self, frame: types.FrameType, event: str, result: Any) -> Tracer:
        observer, code = self.observer, frame.f_code
        if observer.muted:
            return self._on_line
        with observer.quiet():
            observer.shapes.place_guards(self.loop_place)
            if event == "line":
                self._note_place(frame)
                self.may_mutate |= frame.f_lineno in analyse(code).mutating
                for use in analyse(code).uses.get(frame.f_lineno, ()):
                    self.variables.use(frame, use)
            elif event == "return":
                if code in self.memoised and not is_constant(result) and observer.tensors.holds_traced(result):
                    observer.refuse("keeps a tensor in an lru_cache", "Keep it in a buffer, or compute it each time.")
                if frame.f_back and frame.f_back.f_trace == self._on_line:
                    self._note_place(frame.f_back)
        return self._on_line

    def _note_place(self, frame: types.FrameType) -> None:
        """Messages name the user's line. A built-in layer compiled by itself has only torch's lines."""
        code = frame.f_code
        users = trust.is_users(frame.f_globals.get("__name__"))
        if (users or not self.in_user_code) and not trust.is_standard_or_generated(code):
            self.place, self.in_user_code = (code.co_filename, frame.f_lineno), users
            self._loops, self.native = frame.f_lineno in analyse(code).loops, ""
            self.last_loop = self.place if self._loops and users else self.last_loop
