"""Translates Inductor's Python wrapper to C++.

Each *run* of statements that has a translation becomes one native call, whose temporaries are scratch memory rather
than tensors. Any other statement, such as a call of a custom operator, stays Python, between two runs. Mostly the
whole wrapper is one run.
"""

from __future__ import annotations

import ast
import builtins
import itertools
from dataclasses import dataclass, field
from typing import Any

import torch

from ..plan.model import Graph
from ..runtime.kernels import EXTERN_KERNELS, wrapper_namespace
from ..runtime.layout import span
from ..runtime.source import as_tuple
from . import wrapper
from .wrapper import NotNative, called, names_in

MAX_RANK = 8  # kMaxRank in cpp/api.h
STACK_BYTES = 1 << 16

# By c10::ScalarType.
_DTYPES = (
    "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool - - - bfloat16".split()
)
_OPERATORS = {
    ast.Add: "({} + {})",
    ast.Sub: "({} - {})",
    ast.Mult: "({} * {})",
    ast.FloorDiv: "floor_div({}, {})",
    ast.Mod: "floor_mod({}, {})",
}
_MATMULS = {f"extern_kernels.{name}": name.endswith(("addmm", "baddbmm")) for name in ("mm", "bmm", "addmm", "baddbmm")}
_ATTENTION = "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default"
_ATTENTION_BACKWARD = _ATTENTION.replace(".default", "_backward.default")


@dataclass
class _Buffer:
    """Memory that a run allocates."""

    size: str
    stride: str
    dtype: str
    bytes: int | None


@dataclass
class _Statement:
    """``lines`` is its C++, where a (name, _Buffer) pair stands for an allocation. None if it stays Python."""

    node: ast.stmt
    lines: list[Any] | None = None
    reads: list[str] = field(default_factory=list)
    defines: dict[str, Any] = field(default_factory=dict)  # name -> a new _Buffer, the name it is a view of, or None


class Driver:
    def __init__(self, source: str, graph: Graph, constants: dict[str, torch.Tensor]) -> None:
        if (
            any(spec.device != "cpu" or len(spec.size) > MAX_RANK for spec in graph.inputs)
            or "_cuda" in source.partition("def call")[2].partition("def get_args")[0]
        ):
            raise NotNative("it is not all on the CPU")
        self._kernels, self._inputs, body = wrapper.parse(source)
        self._integers = set(self._inputs[: len(graph.hints)])
        self._dtypes = dict(zip(self._inputs[len(graph.hints) :], (spec.dtype for spec in graph.inputs)))
        self._dtypes |= {name: str(tensor.dtype) for name, tensor in constants.items()}
        self._given = {*self._inputs, *constants}
        self._body, self._results = self._with_named_results(body)
        self._absorbed: set[int] = set()
        self._python: list[str] = []
        self._runs: list[str] = []
        self._assemble([self._translate(index) for index in range(len(self._body))])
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

    def _translate(self, index: int) -> _Statement:
        node = self._body[index]
        statement = _Statement(node, [], names_in(node), dict.fromkeys(names_in(node, ast.Store)))
        call: Any = getattr(node, "value", None)
        checks_input = called(call).startswith("assert_") and set(names_in(call.args[0])) <= self._given
        if index in self._absorbed or checks_input or isinstance(node, ast.Delete):
            return _Statement(node, [])
        try:
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                self._assignment(statement, index, node.targets[0].id, call)
            elif called(call) in self._kernels:
                self._kernel_call(statement, called(call), call.args)
            elif called(call) in _MATMULS:
                self._matmul(statement, call)
            else:
                raise NotNative(ast.unparse(node))
        except NotNative:
            if self._kernels.keys() & set(statement.reads):
                raise
            statement.lines, statement.defines = None, dict.fromkeys(names_in(node, ast.Store))
            self._note_python_result(node)
        return statement

    def _note_python_result(self, node: Any) -> None:
        """Learn the type of what a Python statement defines, where its text tells."""
        for name in names_in(node, ast.Store):
            sources = [n for n in names_in(node.value) if n in self._dtypes or n in self._given or n.startswith("buf")]
            if set(sources) <= self._integers and not called(node.value).startswith(
                ("aten", "torch.ops", "empty", "extern")
            ):
                self._integers.add(name)
            elif isinstance(node.value, ast.Name) and node.value.id in self._dtypes:
                self._dtypes[name] = self._dtypes[node.value.id]

    def _integer(self, node: Any) -> str:
        if isinstance(node, ast.Constant) and type(node.value) is int:
            return str(node.value)
        if isinstance(node, ast.Name) and node.id in self._integers:
            return node.id
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return f"(-{self._integer(node.operand)})"
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)].format(self._integer(node.left), self._integer(node.right))
        if called(node) in ("max", "min"):
            return f"std::{called(node)}<int64_t>({{{', '.join(map(self._integer, node.args))}}})"
        raise NotNative(ast.unparse(node))

    def _sizes(self, node: Any) -> str:
        if len(node.elts) > MAX_RANK:
            raise NotNative("a tensor has too many dimensions")
        return f"{{{', '.join(map(self._integer, node.elts))}}}"

    def _view(self, node: Any) -> tuple[str, str]:
        """The C++ for a tensor, and the name that it is a view of."""
        if isinstance(node, ast.Name) and node.id not in self._integers:
            return node.id, node.id
        if called(node) != "reinterpret_tensor":
            raise NotNative(ast.unparse(node))
        (base, name), size, stride = self._view(node.args[0]), *map(self._sizes, node.args[1:3])
        return f"reinterpret({base}, {size}, {stride}, {self._integer(node.args[3])})", name

    def _allocate(self, statement: _Statement, name: str, size: Any, stride: Any, dtype: str) -> None:
        if dtype.removeprefix("torch.") not in _DTYPES:
            raise NotNative(dtype)
        static = not names_in(size) and not names_in(stride)
        count = span(ast.literal_eval(size), ast.literal_eval(stride)) * _itemsize(dtype) if static else None
        statement.defines[name] = buffer = _Buffer(self._sizes(size), self._sizes(stride), dtype, count)
        statement.lines.append((name, buffer))  # type: ignore[union-attr]
        self._dtypes[name] = dtype

    def _assignment(self, statement: _Statement, index: int, name: str, value: Any) -> None:
        assert statement.lines is not None
        if called(value) == "empty_strided_cpu":
            self._allocate(statement, name, value.args[0], value.args[1], ast.unparse(value.args[2]))
        elif called(value) in (_ATTENTION, _ATTENTION_BACKWARD):
            self._attention(statement, index, name, value)
        elif set(names_in(value)) - {"max", "min"} <= self._integers:
            statement.lines.append(f"int64_t {name} = {self._integer(value)};")
            self._integers.add(name)
        else:
            text, base = self._view(value)
            if base not in self._dtypes and isinstance(value, ast.Name):
                raise NotNative("it may not be a tensor")
            statement.lines.append(f"View {name} = {text};")
            statement.defines[name] = base
            self._dtypes[name] = self._dtypes.get(base, "")

    def _kernel_call(self, statement: _Statement, name: str, args: list[Any]) -> None:
        parts = []
        for kind, arg in zip(self._kernels[name].types, args):
            if "*" not in kind and "int" not in kind:
                raise NotNative(f"a kernel takes a {kind}")
            parts.append(f"({kind}){self._view(arg)[0]}.data" if "*" in kind else self._integer(arg))
        statement.lines = [f"{name}::kernel({', '.join(parts)});", "raise_failure();"]

    def _matmul(self, statement: _Statement, call: Any) -> None:
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        if "out" not in keywords or keywords.keys() - {"out", "alpha", "beta"}:
            raise NotNative(ast.unparse(call))
        (out, name), *operands = map(self._view, [keywords["out"], *call.args])
        if self._dtypes.get(name) != "torch.float32":
            raise NotNative("only float32 products are native")
        alpha, beta = (_number(keywords.get(key), 1) for key in ("alpha", "beta"))
        bias = f"View bias = {operands[0][0]}; " if _MATMULS[called(call)] else ""
        arguments = [out, operands[-2][0], operands[-1][0], "&bias" if bias else "nullptr", alpha, beta]
        statement.lines = [f"{{ {bias}call.matmul({', '.join(arguments)}); }}"]

    def _attention(self, statement: _Statement, index: int, name: str, call: Any) -> None:
        """Its results are picked from a tuple by the next statements, which also say how they are laid out."""
        backward = called(call) == _ATTENTION_BACKWARD
        order = (
            ["grad_out"] * backward
            + ["query", "key", "value"]
            + ["out", "logsumexp"] * backward
            + ["dropout_p", "is_causal"]
        )
        given = dict(zip(order, call.args)) | {keyword.arg: keyword.value for keyword in call.keywords}
        views = {
            key: self._view(node) for key, node in given.items() if not isinstance(node, (ast.Constant, ast.UnaryOp))
        }
        if any(self._dtypes.get(base) != "torch.float32" for _, base in views.values()) or float(
            _number(given.get("dropout_p"), 0)
        ):
            raise NotNative("only float32 attention is native")
        picks: dict[str, int] = {}
        layouts, absorbed = {}, set()
        for later, node in enumerate(self._body[index + 1 :], index + 1):
            value: Any = getattr(node, "value", None)
            if isinstance(value, ast.Subscript) and ast.unparse(value.value) == name:
                picks[names_in(node, ast.Store)[0]] = ast.literal_eval(value.slice)
                absorbed.add(later)
            elif called(value) == "assert_size_stride" and ast.unparse(value.args[0]) in picks:
                layouts[ast.unparse(value.args[0])] = value.args[1:3]
                absorbed.add(later)
        results = {position: picked for picked, position in picks.items()}
        if picks.keys() != layouts.keys() or len(results) < len(picks) or not (backward or 0 in results):
            raise NotNative("the layout of its results is unknown")
        statement.defines = {}
        for picked, (size, stride) in layouts.items():
            self._allocate(statement, picked, size, stride, "torch.float32")
            statement.reads += names_in(size) + names_in(stride)
        scale = _number(given.get("scale"), "1 / std::sqrt(double(query.size[3]))")
        mask, causal = "&attn_mask" if "attn_mask" in views else "nullptr", _number(given.get("is_causal"), 0)
        pointers = [f"&{results[i]}" if i in results else "nullptr" for i in range(3)]
        rest = ["out", "logsumexp", "grad_out", *pointers] if backward else [results[0], pointers[1]]
        statement.lines += [  # type: ignore[operator]
            "{",
            *(f"  View {key} = {text};" for key, (text, _) in views.items()),
            f"  Attention problem{{query, key, value, {mask}, {causal} != 0, {scale}}};",
            f"  call.attention{'_backward' * backward}(problem, {', '.join(rest)});",
            "}",
        ]
        self._absorbed |= absorbed

    def _assemble(self, statements: list[_Statement]) -> None:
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

    def _add_run(self, run: list[_Statement], inputs: list[str], outputs: list[str], droppable: list[str]) -> None:
        roots: dict[str, str] = {name: name for name in inputs}
        buffers: dict[str, _Buffer] = {}
        last_use: dict[str, int] = {}
        for index, statement in enumerate(run):
            for name, origin in statement.defines.items():
                roots[name] = roots[origin] if isinstance(origin, str) else name
                buffers |= {name: origin} if isinstance(origin, _Buffer) else {}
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
                layout, itemsize = f"{buffer.size}, {buffer.stride}", _itemsize(buffer.dtype)
                if name in escaping:
                    lines.append(f"View {name} = call.tensor({layout}, {itemsize}, {_DTYPES.index(buffer.dtype[6:])});")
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


def _itemsize(dtype: str) -> int:
    return getattr(torch, dtype.removeprefix("torch.")).itemsize


def _number(node: Any, default: Any) -> str:
    try:
        value = None if node is None else ast.literal_eval(node)
    except ValueError:
        raise NotNative(ast.unparse(node)) from None
    return str(default) if value is None else repr(float(value))
