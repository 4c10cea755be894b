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

import torch

from ...plan.model import Graph
from ...runtime.run.executable import EXTERN_KERNELS, wrapper_namespace
from ...runtime.source import as_tuple
from . import wrapper
from .statements import DTYPES, MAX_RANK, Buffer, Statement, Translator, item_size
from .wrapper import NotNative, called, names_in

STACK_BYTES = 1 << 16


class Driver:
    def __init__(self, source: str, graph: Graph, constants: dict[str, torch.Tensor]) -> None:
        self._kernels, self._inputs, body = wrapper.parse(source)
        if any(spec.device != "cpu" for spec in graph.inputs) or any(isinstance(node, ast.With) for node in body):
            raise NotNative("it is not all on the CPU")
        if any(len(spec.size) > MAX_RANK for spec in graph.inputs):
            raise NotNative("an input has too many dimensions")
        self._integers = set(self._inputs[: len(graph.hints)])
        dtypes = dict(zip(self._inputs[len(graph.hints) :], (spec.dtype for spec in graph.inputs)))
        dtypes |= {name: str(tensor.dtype) for name, tensor in constants.items()}
        self._given = {*self._inputs, *constants}
        body, self._results = self._with_named_results(body)
        self._python: list[str] = []
        self._runs: list[str] = []
        self._assemble(list(map(Translator(body, self._kernels, dtypes, self._integers).translate, range(len(body)))))
        self._check_names(constants)

    def cpp(self, header: str) -> str:
        kernels = (
            f"namespace {name} {{\n{wrapper.as_private_function(kernel.code)}\n}}"
            for name, kernel in self._kernels.items()
        )
        return "\n".join([header, *kernels, *self._runs])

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
        lines = [f"{as_tuple(self._inputs)} = args", "args.clear()"]
        for is_python, group in itertools.groupby(enumerate(statements), lambda item: item[1].lines is None):
            for part in ([item] for item in group) if is_python else [list(group)]:
                end, run = part[-1][0], [statement for _, statement in part]
                defined = [name for statement in run for name in statement.defines]
                inputs = list(dict.fromkeys(n for s in run for n in s.reads if n in known and n not in defined))
                outputs = [name for name in defined if last_use.get(name, 0) > end]
                done = [
                    name
                    for name in inputs
                    if last_use[name] <= end and (name in self._inputs or name not in self._given)
                ]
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

    def _add_run(self, run: list[Statement], inputs: list[str], outputs: list[str], droppable: list[str]) -> None:
        roots: dict[str, str] = {name: name for name in inputs}
        buffers: dict[str, Buffer] = {}
        last_use: dict[str, int] = {}
        for index, statement in enumerate(run):
            for name, origin in statement.defines.items():
                roots[name] = roots[origin] if isinstance(origin, str) else name
                buffers |= {name: origin} if isinstance(origin, Buffer) else {}
            last_use |= {roots[name]: index for name in (*statement.reads, *statement.defines) if name in roots}
        escaping = {roots[name] for name in outputs if name in roots}
        used = [(i, name) for i, name in enumerate(inputs) if name in last_use or name in escaping]
        lines = [
            f"int64_t {n} = call.integer({i});" if n in self._integers else f"View {n} = call.input({i});"
            for i, n in used
        ]
        cleanup = {name: f"call.drop({i});" for i, name in used if name in droppable and name not in self._integers}
        room = STACK_BYTES
        for index, statement in enumerate(run):
            for line in statement.lines or ():
                if isinstance(line, str):
                    lines.append(line)
                    continue
                name, buffer = line
                layout, itemsize = f"{buffer.size}, {buffer.stride}", item_size(buffer.dtype)
                if name in escaping:
                    lines.append(f"View {name} = call.tensor({layout}, {itemsize}, {DTYPES.index(buffer.dtype[6:])});")
                elif buffer.bytes and buffer.bytes <= room // 2:
                    room -= buffer.bytes
                    lines += [
                        f"alignas(64) char {name}_memory[{buffer.bytes}];",
                        f"View {name} = view({name}_memory, {itemsize}, -1, {layout});",
                    ]
                else:
                    lines.append(f"View {name} = call.scratch({layout}, {itemsize});")
                    cleanup[name] = f"call.release({name});"
            lines += [line for name, line in cleanup.items() if last_use.get(name) == index and name not in escaping]
        for name in outputs:
            if name not in roots and name != "None":
                raise NotNative(f"it returns {name}")
            lines.append(
                "call.output_none();"
                if name == "None"
                else f"call.output{'_integer' * (name in self._integers)}({name});"
            )
        body = "\n  ".join(["using namespace aotmod;", *lines])
        self._runs.append(f'extern "C" void run{len(self._runs)}(aotmod::Call& call) {{\n  {body}\n}}')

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
