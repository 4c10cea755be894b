"""Adapts the C++ of Inductor's kernels to the driver: their threads, some slow functions, and their errors."""

from __future__ import annotations

import itertools
import re

import torch

_LOOP = re.compile(r"( *)for ?\(int64_t (x\d+)=.*?; \2<(.*); \2\+=")
_SHARED = re.compile(r" *#pragma omp (?:for|single)(?:.*collapse\((\d+)\))?")


def adapt(code: str) -> str:
    """The source of a function ``kernel(call, ...)`` that can share a library with others."""
    code = re.sub(
        r'extern "C"\s+void\s+kernel\(\s*(\)?)', lambda m: f"static void kernel(aotmod::Call& call{m[1] or ', '}", code
    )
    # Its own note of a zero divisor is global, which does not do for kernels that run side by side. Now they throw.
    code = re.sub(r".*(<torch/csrc/inductor/cpp_prefix.h>|inductor_cpu_integer_div_error).*\n", "", code)
    code = re.sub(r"\b(tmp\d+)\.(tanh|erf)\(\)", r"aotmod::\2(\1)", code)
    # With AVX2, Inductor's helper misses ATen's vector code for a whole tile.
    code = re.sub(
        r"transpose_mxn<float(,static_cast<int64_t>\(8\)){2},false>", "at::vec::transpose_mxn<float, 8, 8>", code
    )
    code = re.sub(r"std::make_unique<(.*?)>", r"failure.allocate<\1>", code)
    lines = re.sub(r"(#pragma omp for.*) simd simdlen\(\d+\)", r"\1", code).split("\n")
    # After a failure, the loops that follow must not use what is missing.
    opening = " if (!failure) try {" if re.search(r"_CHECK\(|throw |failure\.", code) else " try {"
    for index, line in enumerate(lines):
        if line.lstrip().startswith("#pragma omp parallel"):
            start, end = _block(lines, index)
            team = f"aotmod::team(call, {_elements(lines[start:end])}, {torch.get_num_threads()})"
            lines[index] = f"#pragma omp parallel num_threads({team})"
            lines[end] += " failure.raise();"
        elif pragma := _SHARED.match(line):
            start, end = _block(lines, index, int(pragma[1] or 1))
            lines[start] += opening
            lines[end] = lines[end].replace("}", "} catch (...) { failure.keep(); } }")
        elif "failure.allocate" in line and not _in_team(lines[:index]):
            lines[index] += " failure.raise();"
    operations = f"{_elements(lines)} * {1 + code.count('auto tmp')}"
    lines[lines.index("{")] += f" aotmod::Failure failure; call.expect({operations});"
    return "\n".join(lines)


def is_elementwise(code: str) -> bool:
    """Whether it is one loop whose every step uses the same element of each tensor. Inductor loads before it stores."""
    body = code[code.index("{") :]
    others = re.sub(r"ptr\d+(?: \+ |\[)static_cast<int64_t>\(x0\)[\],)]", "", body)
    return len(re.findall(r"\bfor ?\(", body)) == 1 and not re.search(r"ptr\d", others)


def _block(lines: list[str], index: int, depth: int = 1) -> tuple[int, int]:
    """Where a block after a line opens and closes."""
    openings = (i for i in range(index, len(lines)) if lines[i].strip() == "{")
    start = next(itertools.islice(openings, depth - 1, None))
    return start, lines.index(lines[start].replace("{", "}"), start)


def _in_team(before: list[str]) -> bool:
    marks = [text for text in before if text.startswith("#pragma omp parallel") or text.endswith("} failure.raise();")]
    return bool(marks) and marks[-1].startswith("#pragma")


def _elements(lines: list[str]) -> str:
    """C++ for the number of elements that the largest nest of loops goes over."""
    nests = {"1.0": None}
    enclosing: dict[int, str] = {}  # the bounds of the open loops, by their indent
    for loop in filter(None, map(_LOOP.match, lines)):
        enclosing = {indent: bound for indent, bound in enclosing.items() if indent < len(loop[1])}
        enclosing[len(loop[1])] = loop[3]
        nests[" * ".join(["1.0", *enclosing.values()])] = None
    return f"std::max({{{', '.join(nests)}}})"
