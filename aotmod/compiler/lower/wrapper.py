"""Reads the Python wrapper that Inductor writes: its C++ kernels, and the statements that call them."""

from __future__ import annotations

import ast
import itertools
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
    module = ast.parse(re.sub(r"assert_tensor_metadata\((.*), torch\.\w+(.*)", r"assert_size_stride(\1\2", source))
    kernels = {}
    for node in module.body:
        if isinstance(node, ast.Assign) and called(node.value).startswith("async_compile."):
            if called(node.value) != "async_compile.cpp_pybinding":
                raise NotNative(f"it has a kernel made by {called(node.value)}")
            types, code = map(ast.literal_eval, node.value.args[:2])  # type: ignore[attr-defined]
            kernels[ast.unparse(node.targets[0])] = Kernel(types, _catch_in_threads(code))
    body = next(node.body for node in ast.walk(module) if isinstance(node, ast.FunctionDef) and node.name == "call")
    if ast.unparse(body[0]).endswith("= args"):
        return kernels, names_in(body[0], ast.Store), body[2:]
    return kernels, [], body


def _catch_in_threads(code: str) -> str:
    """An exception that leaves an OpenMP block ends the process. Keep a failed index check for the driver to raise."""
    if "TORCH_CHECK(" not in code and "throw " not in code:
        return code
    lines = code.split("\n")
    for index, line in enumerate(lines):
        if pragma := re.match(r"\s*#pragma omp (?:for|single)(?:.*collapse\((\d+)\))?", line):
            blocks = (i for i in range(index, len(lines)) if lines[i].strip() == "{")
            start = next(itertools.islice(blocks, int(pragma[1] or 1) - 1, None))
            end = lines.index(lines[start].replace("{", "}"), start)
            lines[start] += " try {"
            lines[end] = lines[end].replace("}", "} catch (...) { keep_failure(); } }")
    return "\n".join(lines)


def as_private_function(code: str) -> str:
    """A kernel's source, fit to share a library with others."""
    return re.sub(r'extern "C"\s+void', "static void", re.sub(r"#include <torch/csrc/inductor/cpp_prefix.h>", "", code))
