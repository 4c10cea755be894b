"""Reads the Python wrapper that Inductor writes: its C++ kernels, and the statements that call them."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass


class NotNative(Exception):
    """A statement, or a whole wrapper, has no translation to C++."""


@dataclass
class Kernel:
    types: list[str]
    code: str


def called(node: ast.AST) -> str:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""


def names_in(node: ast.AST, context: type = ast.Load) -> list[str]:
    return list(dict.fromkeys(n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context)))


def parse(source: str) -> tuple[dict[str, Kernel], list[str], list[ast.stmt]]:
    """The kernels by name, the names of the inputs, and the statements that follow their unpacking."""
    # Later versions of torch check the dtype too, with a function that would need Inductor imported.
    source = re.sub(r"assert_tensor_metadata\((.*), torch\.\w+(.*)", r"assert_size_stride(\1\2", source)
    module = ast.parse(re.sub(r"= torch\.ops\.aotmod\.(call|effect)\.default\(", r"= sealed.\1(", source))
    kernels = {}
    for node in module.body:
        if isinstance(node, ast.Assign) and called(node.value).startswith("async_compile."):
            if called(node.value) != "async_compile.cpp_pybinding":
                raise NotNative(f"it has a kernel made by {called(node.value)}")
            types, code = map(ast.literal_eval, node.value.args[:2])  # type: ignore[attr-defined]
            kernels[ast.unparse(node.targets[0])] = Kernel(types, code)
    body = next(node.body for node in ast.walk(module) if isinstance(node, ast.FunctionDef) and node.name == "call")
    if ast.unparse(body[0]).endswith("= args"):
        return kernels, names_in(body[0], ast.Store), body[2:]
    return kernels, [], body
