"""Translates Inductor's Python wrapper to C++.

Each *run* of statements that has a translation becomes one native call, whose temporaries are scratch memory rather
than tensors. Any other statement, such as a call of a custom operator, stays Python, between two runs. Mostly the
whole wrapper is one run.
"""

from __future__ import annotations

import ast
import builtins
import itertools
from typing import Any

from ...plan.model import Graph
from ...runtime.run.executable import EXTERN_KERNELS, wrapper_namespace
from ...runtime.source import as_tuple
from ..torch_api.codegen import Generated
from . import kernels, wrapper
from .runs import Run
from .statements import MAX_RANK, Statement, Translator
from .wrapper import NotNative, called, names_in


class Driver:
    def __init__(self, generated: Generated, graph: Graph, convolves: bool) -> None:
        self._kernels, self._inputs, body = wrapper.parse(generated.source)
        if any(len(spec.size) > MAX_RANK for spec in graph.inputs):
            raise NotNative("an input has too many dimensions")
        self._symbols = symbols = self._inputs[: len(graph.hints)]
        specs = dict(zip(self._inputs[len(symbols) :], graph.inputs))
        dtypes = generated.dtypes | {name: str(value.dtype) for name, value in (generated.constants | specs).items()}
        self._given = {*self._inputs, *generated.constants}
        body, self._results = self._with_named_results(body)
        self._translator = translator = Translator(body, self._kernels, dtypes, set(symbols), self._given, convolves)
        self._layouts = {name: translator.layout(spec, symbols) for name, spec in specs.items()}
        self._python: list[str] = []
        self._runs: list[str] = []
        self._assemble(list(map(translator.translate, range(len(body)))))
        self._check_names(generated.constants)

    def cpp(self) -> str:
        """It follows runtime/native/driver.h."""
        adapted = (f"namespace {name} {{\n{kernels.adapt(kernel.code)}\n}}" for name, kernel in self._kernels.items())
        return "\n".join([*adapted, "using namespace aotmod;", *self._runs])

    def python(self) -> str:
        return "\n".join([*(f'run{i} = load_run("run{i}")' for i in range(len(self._runs))), *self._python]) + "\n"

    def _with_named_results(self, body: list[ast.stmt]) -> tuple[list[ast.stmt], list[str]]:
        *statements, last = body
        if not isinstance(last, ast.Return) or not isinstance(last.value, ast.Tuple):
            raise NotNative("its wrapper does not end in a tuple")
        results = []
        for index, value in enumerate(last.value.elts):
            results.append(ast.unparse(value) if isinstance(value, (ast.Name, ast.Constant)) else f"result{index}")
            statements += (
                ast.parse(f"result{index} = {ast.unparse(value)}").body if results[-1] == f"result{index}" else []
            )
        return statements, results

    def _assemble(self, statements: list[Statement]) -> None:
        statements = [statement for statement in statements if statement.lines != []]
        known = self._given | {name for statement in statements for name in statement.defines}
        last_use = {
            name: index for index, statement in enumerate(statements) for name in statement.reads if name in known
        }
        last_use |= dict.fromkeys(self._results, len(statements))
        if all(statement.lines is not None for statement in statements) and last_use.keys() & self._given <= set(
            self._inputs
        ):
            self._add_run(statements, self._inputs, self._results, self._inputs)
            self._python = ["call = run0"]
            return
        permanent = self._given.difference(self._inputs).union(self._symbols)
        lines = [f"{as_tuple(self._inputs)} = args", "args.clear()"]
        for is_python, group in itertools.groupby(enumerate(statements), lambda item: item[1].lines is None):
            for part in ([item] for item in group) if is_python else [list(group)]:
                end, run = part[-1][0], [statement for _, statement in part]
                defined = [name for statement in run for name in statement.defines]
                inputs = list(dict.fromkeys(n for s in run for n in s.reads if n in known and n not in defined))
                if not is_python and any(map(self._layouts.get, inputs)):  # their layouts are in terms of these
                    inputs = list(dict.fromkeys([*self._symbols, *inputs]))
                outputs = [name for name in defined if last_use.get(name, 0) > end]
                done = [name for name in inputs if name not in permanent and last_use[name] <= end]
                release = [f"del {', '.join(done)}"] if done else []
                if is_python:
                    lines += [*ast.unparse(run[0].node).splitlines(), *release]
                else:  # the list alone owns what is done with, so that the run can free it early
                    lines += [
                        f"args = [{', '.join(inputs)}]",
                        *release,
                        f"{as_tuple(outputs)} = run{len(self._runs)}(args)",
                    ]
                    self._add_run(run, inputs, outputs, done)
        self._python = ["def call(args):", *(f"    {line}" for line in lines), f"    return {as_tuple(self._results)}"]

    def _add_run(self, statements: list[Statement], inputs: list[str], outputs: list[str], done: list[str]) -> None:
        run = Run(statements, outputs, self._translator)
        run.take(inputs, done, self._layouts)
        self._runs.append(run.source(f"run{len(self._runs)}"))

    def _check_names(self, constants: dict[str, Any]) -> None:
        """The Python that is left must run with none of Inductor imported."""
        tree = ast.parse(self.python())
        defined = {*names_in(tree, ast.Store), *constants, *wrapper_namespace(), *vars(builtins), "args", "load_run"}
        allowed = {f"extern_kernels.{name}" for name in EXTERN_KERNELS}
        externs = {
            called(node)
            for node in ast.walk(tree)
            if called(node).startswith(("extern_kernels.", "torch.ops.inductor"))
        }
        if unknown := (set(names_in(tree)) - defined) | (externs - allowed):
            raise NotNative(f"it needs {', '.join(sorted(unknown))}")
