"""Translates the statements of Inductor's wrapper to C++, one by one."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from typing import Any

import torch

from ...plan.model import TensorSpec
from ...runtime.run.chain import renumbered
from ...runtime.run.layout import span
from ...runtime.source import as_tuple
from ..torch_api import codegen
from .kernels import is_elementwise
from .wrapper import Kernel, NotNative, called, names_in

MAX_RANK = 8  # kMaxRank in runtime/native/api.h

# By c10::ScalarType.
_DTYPES = """uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool - - - bfloat16
    - - - - - - - float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz uint16 uint32 uint64""".split()
_OPERATORS = {
    ast.Add: "add({}, {})",
    ast.Sub: "add({}, multiply({}, -1))",
    ast.Mult: "multiply({}, {})",
    ast.FloorDiv: "floor_div({}, {})",
    ast.Mod: "floor_mod({}, {})",
}
_FLOATS = "torch.float32", "torch.bfloat16", "torch.float16"
_MATMULS = {f"extern_kernels.{name}": name.endswith(("addmm", "baddbmm")) for name in ("mm", "bmm", "addmm", "baddbmm")}
_ATTENTION_BACKWARD = codegen.ATTENTION.replace(".default", "_backward.default")


@dataclass
class Buffer:
    """Memory that a run allocates."""

    size: str
    stride: str
    dtype: str
    bytes: int | None


@dataclass
class Statement:
    """``lines`` is its C++, or None if it stays Python. A pair defines a name, as a new Buffer or as an expression."""

    node: ast.stmt
    lines: list[Any] | None = None
    reads: list[str] = field(default_factory=list)
    defines: dict[str, Any] = field(default_factory=dict)  # name -> a new Buffer, the name it is a view of, or None
    # What a kernel writes, if it goes element by element from the start of each tensor's memory.
    writes_in_step: list[str] = field(default_factory=list)


class Translator:
    """Statements must be translated in order, since it learns which names are ints and which dtype the rest have."""

    def __init__(
        self,
        body: list[ast.stmt],
        kernels: dict[str, Kernel],
        dtypes: dict[str, str],
        integers: set[str],
        given: set[str],
        convolves: bool,
    ) -> None:
        self._body, self._kernels, self.dtypes, self.integers = body, kernels, dtypes, integers
        self._given, self._convolves = given, convolves
        self._absorbed: set[int] = set()
        self._shifted: set[str] = set()  # the views that may not start where their memory does

    def translate(self, index: int) -> Statement:
        node = self._body[index]
        statement = Statement(node, [], names_in(node), dict.fromkeys(names_in(node, ast.Store)))
        call: Any = getattr(node, "value", None)
        checks_input = called(call).startswith("assert_") and set(names_in(call.args[0])) <= self._given
        if index in self._absorbed or checks_input or isinstance(node, ast.Delete):
            return Statement(node, [])
        try:
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                self._assignment(statement, index, node.targets[0].id, call)
            elif called(call) in self._kernels:
                self._kernel_call(statement, called(call), call.args)
            elif called(call) in _MATMULS:
                self._matmul(statement, call)
            elif called(call) == "assert_size_stride":
                return self._promise(*call.args[:3])
            else:
                raise NotNative(ast.unparse(node))
        except NotNative:
            if self._kernels.keys() & set(statement.reads):
                raise
            statement.lines, statement.defines = None, dict.fromkeys(names_in(node, ast.Store))
            self._note_python_result(node)
        return statement

    def _promise(self, result: Any, size: Any, stride: Any) -> Statement:
        """In place of Inductor's assertion on what an operator gave."""
        name, layout = ast.unparse(result), f"{ast.unparse(size)}, {ast.unparse(stride)}"
        node = ast.parse(f"{name} = as_promised({name}, {layout}, {self.dtypes[name]})").body[0]
        return Statement(node, None, names_in(node))

    def layout(self, spec: TensorSpec, symbols: list[str]) -> str | None:
        """C++ for the sizes and strides of a graph's input, if it can compute them."""
        named = (renumbered(as_tuple(n), symbols) for n in (spec.size, spec.stride))
        try:
            return ", ".join(self._sizes(ast.parse(text, mode="eval").body) for text in named)
        except NotNative:
            return None

    def _note_python_result(self, node: Any) -> None:
        """Learn the type of what a Python statement defines, where its text tells."""
        for name in names_in(node, ast.Store):
            sources = [n for n in names_in(node.value) if n in self.dtypes or n in self._given or n.startswith("buf")]
            if set(sources) <= self.integers and not called(node.value).startswith(
                ("aten", "torch.ops", "empty", "extern", "sealed")
            ):
                self.integers.add(name)
            elif isinstance(node.value, ast.Name) and node.value.id in self.dtypes:
                self.dtypes[name] = self.dtypes[node.value.id]

    def _integer(self, node: Any) -> str:
        if isinstance(node, ast.Constant) and type(node.value) is int and node.value < 2**63:
            return str(node.value)
        if isinstance(node, ast.Name) and node.id in self.integers:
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
        if isinstance(node, ast.Name) and node.id not in self.integers:
            return node.id, node.id
        if called(node) != "reinterpret_tensor":
            raise NotNative(ast.unparse(node))
        (base, name), size, stride = self._view(node.args[0]), *map(self._sizes, node.args[1:3])
        return f"reinterpret({base}, {size}, {stride}, {self._integer(node.args[3])})", name

    def _is_shifted(self, view: Any) -> bool:
        if isinstance(view, ast.Name):
            return view.id in self._shifted
        return ast.unparse(view.args[3]) != "0" or self._is_shifted(view.args[0])

    def _allocate(self, statement: Statement, name: str, size: Any, stride: Any, dtype: str) -> None:
        dtype_code(dtype)
        static = not names_in(size) and not names_in(stride)
        count = span(ast.literal_eval(size), ast.literal_eval(stride)) * item_size(dtype) if static else None
        statement.defines[name] = buffer = Buffer(self._sizes(size), self._sizes(stride), dtype, count)
        statement.lines.append((name, buffer))  # type: ignore[union-attr]
        self.dtypes[name] = dtype

    def _assignment(self, statement: Statement, index: int, name: str, value: Any) -> None:
        assert statement.lines is not None
        if called(value) == "empty_strided_cpu":
            self._allocate(statement, name, value.args[0], value.args[1], ast.unparse(value.args[2]))
        elif called(value) in (codegen.ATTENTION, _ATTENTION_BACKWARD):
            self._attention(statement, index, name, value)
        elif called(value) == "extern_kernels.convolution" and self._convolves:
            self._convolution(statement, index, name, value)
        elif set(names_in(value)) - {"max", "min"} <= self.integers:
            statement.lines.append((name, self._integer(value)))
            self.integers.add(name)
        else:
            text, base = self._view(value)
            if base not in self.dtypes and isinstance(value, ast.Name):
                raise NotNative("it may not be a tensor")
            statement.lines.append((name, text))
            statement.defines[name] = base
            self._shifted.update([name] * self._is_shifted(value))
            self.dtypes[name] = self.dtypes.get(base, "")

    def _kernel_call(self, statement: Statement, name: str, args: list[Any]) -> None:
        parts = []
        for kind, arg in zip(self._kernels[name].types, args):
            if "*" not in kind and "int" not in kind:
                raise NotNative(f"a kernel takes a {kind}")
            parts.append(f"({kind}){self._view(arg)[0]}.data" if "*" in kind else self._integer(arg))
        statement.lines = [f"{name}::kernel({', '.join(['call', *parts])});"]
        views = {arg: kind for kind, arg in zip(self._kernels[name].types, args) if "*" in kind}
        if is_elementwise(self._kernels[name].code) and not any(map(self._is_shifted, views)):
            statement.writes_in_step = [self._view(arg)[1] for arg, kind in views.items() if "const" not in kind]

    def _matmul(self, statement: Statement, call: Any) -> None:
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        if "out" not in keywords or keywords.keys() - {"out", "alpha", "beta"}:
            raise NotNative(ast.unparse(call))
        (out, name), *operands = map(self._view, [keywords["out"], *call.args])
        if (dtype := self.dtypes.get(name, "")) not in _FLOATS:
            raise NotNative(f"products of {dtype} are not native")
        alpha, beta = (_number(keywords.get(key), 1) for key in ("alpha", "beta"))
        bias = f"View bias = {operands[0][0]}; " if _MATMULS[called(call)] else ""
        arguments = [out, operands[-2][0], operands[-1][0], "&bias" if bias else "nullptr", alpha, beta]
        arguments.insert(0, str(dtype_code(dtype)))
        statement.lines = [f"{{ {bias}call.matmul({', '.join(arguments)}); }}"]

    def _convolution(self, statement: Statement, index: int, name: str, call: Any) -> None:
        """The next statement says how its result is laid out."""
        given = dict(zip(("image", "weight", "bias"), call.args)) | {word.arg: word.value for word in call.keywords}
        promise: Any = getattr(self._body[index + 1], "value", None)
        if called(promise) != "assert_size_stride" or ast.unparse(promise.args[0]) != name:
            raise NotNative("the layout of its result is unknown")
        (size, stride), dtype = promise.args[1:3], self.dtypes.get(name, "")
        is_plain = (ast.unparse(given["transposed"]), ast.unparse(given["groups"])) == ("False", "1")
        if not is_plain or dtype not in _FLOATS or len(size.elts) > 4 or ast.unparse(stride.elts[-1]) != "1":
            raise NotNative("this kind of convolution is oneDNN's")
        pairs = []
        for key, unit in (("stride", "1"), ("padding", "0"), ("dilation", "1")):
            numbers = list(map(self._integer, given[key].elts))
            pairs.append(f"{{{unit if len(size.elts) == 3 else numbers[0]}, {numbers[-1]}}}")
        image, weight = (self._view(given[key])[0] for key in ("image", "weight"))
        bias = "" if isinstance(given["bias"], ast.Constant) else f"View bias = {self._view(given['bias'])[0]}; "
        self._allocate(statement, name, size, stride, dtype)
        statement.reads += names_in(size) + names_in(stride)
        arguments = [
            f"{{{dtype_code(dtype)}, {', '.join(pairs)}}}",
            name,
            image,
            weight,
            "&bias" if bias else "nullptr",
        ]
        statement.lines.append(f"{{ {bias}call.convolution({', '.join(arguments)}); }}")  # type: ignore[union-attr]
        self._absorbed.add(index + 1)

    def _attention(self, statement: Statement, index: int, name: str, call: Any) -> None:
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
        dtype = self.dtypes.get(views["query"][1], "")
        if dtype not in _FLOATS or float(_number(given.get("dropout_p"), 0)):
            raise NotNative("attention of this dtype, or with dropout, is not native")
        if dtype != "torch.float32" and backward:
            raise NotNative("gradients are summed in place, which 16 bits are too few for")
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
        is_decoding = not backward and ast.unparse(layouts[results[0]][0].elts[2]) == "1"
        if dtype != "torch.float32" and not is_decoding and codegen.multiplies_natively(dtype):
            raise NotNative("ATen has faster instructions for this dtype")
        statement.defines = {}
        for picked, (size, stride) in layouts.items():
            self._allocate(statement, picked, size, stride, "torch.float32" if picks[picked] else dtype)
            statement.reads += names_in(size) + names_in(stride)
        scale = _number(given.get("scale"), "1 / std::sqrt(double(query.size[3]))")
        mask, causal = "&attn_mask" if "attn_mask" in views else "nullptr", _number(given.get("is_causal"), 0)
        pointers = [f"&{results[i]}" if i in results else "nullptr" for i in range(3)]
        rest = ["out", "logsumexp", "grad_out", *pointers] if backward else [results[0], pointers[1]]
        block = [
            *(f"View {key} = {text};" for key, (text, _) in views.items()),
            f"Attention problem{{{dtype_code(dtype)}, query, key, value, {mask}, {causal} != 0, {scale}}};",
            f"call.attention{'_backward' * backward}(problem, {', '.join(rest)});",
        ]
        statement.lines.append(f"{{ {' '.join(block)} }}")  # type: ignore[union-attr]
        self._absorbed |= absorbed


def dtype_code(dtype: str) -> int:
    if (name := dtype.removeprefix("torch.")) not in _DTYPES:
        raise NotNative(f"it has a tensor of {dtype or 'an unknown dtype'}")
    return _DTYPES.index(name)


def item_size(dtype: str) -> int:
    return getattr(torch, dtype.removeprefix("torch.")).itemsize


def _number(node: Any, default: Any) -> str:
    try:
        value = None if node is None else ast.literal_eval(node)
    except ValueError:
        raise NotNative(ast.unparse(node)) from None
    return str(default) if value is None else repr(float(value))
