"""Which variables each line of a function uses, and what it does with them."""

from __future__ import annotations

import collections
import dis
import functools
import types
from dataclasses import dataclass, field
from typing import Any

_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_SCOPES = {"GLOBAL": "global", "NAME": "global", "DEREF": "free", "CLASSDEREF": "free", "FAST": "local"}


@dataclass
class Use:
    """``name.a.b`` has the attributes a and b. ``key`` is the constant or the local that it is then indexed by."""

    scope: str
    name: str
    attributes: list[str] = field(default_factory=list)
    key: tuple[str, Any] | None = None
    rebinds: bool = False  # name = ...
    assigns: bool = False  # name.a.b.c = ...


@dataclass
class Analysis:
    uses: dict[int, list[Use]]
    loops: set[int]
    attributes: set[str]


def _instructions(code: types.CodeType) -> list[tuple[str, Any, int]]:
    """(operation, argument, line), with Python's fused and cosmetic instructions undone."""
    found = []
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    for instruction in dis.get_instructions(code):
        name, argument, line = instruction.opname, instruction.argval, lines.get(instruction.offset) or 0
        name = name.replace("_BORROW", "").replace("_CHECK", "").replace("LOAD_SMALL_INT", "LOAD_CONST")
        if name.count("_FAST") == 2:
            found += [(part + "_FAST", value, line) for part, value in zip(name.split("_")[::2], argument)]
        elif name not in ("EXTENDED_ARG", "PUSH_NULL", "PRECALL", "NOP"):
            found.append(("BINARY_SUBSCR" if instruction.argrepr == "[]" else name, argument, line))
    return found


@functools.lru_cache(maxsize=4096)
def _analyse(code: types.CodeType, first_line: int) -> Analysis:
    instructions = [*_instructions(code), *[("END", None, 0)] * 4]
    rebound = {(argument, line) for name, argument, line in instructions if name.startswith("STORE_")}

    def key_at(index: int) -> tuple[str, Any] | None:
        name, argument, line = instructions[index]
        usable = name == "LOAD_CONST" or (name == "LOAD_FAST" and (argument, line) not in rebound)
        return (name, argument) if usable else None

    uses = collections.defaultdict(list)
    for index, (name, argument, line) in enumerate(instructions):
        action, _, scope = name.partition("_")
        if scope not in _SCOPES or action not in ("LOAD", "STORE", "DELETE"):
            continue
        use = Use(_SCOPES[scope], argument, rebinds=action != "LOAD")
        end = index + 1
        while not use.rebinds and instructions[end][0] in _ATTRIBUTE[:2]:
            use.attributes.append(instructions[end][1])
            end += 1
        after, second, third = (instruction[0] for instruction in instructions[end : end + 3])
        updates = after in ("COPY", "DUP_TOP") and second == "LOAD_ATTR"
        use.assigns = not use.rebinds and (after in ("STORE_ATTR", "DELETE_ATTR") or updates)
        gets = use.attributes[-1:] == ["get"] and "CALL" in (third[:4] if key_at(end + 1) else second[:4])
        if second == "BINARY_SUBSCR" or gets:
            use.key = key_at(end)
        elif after == "CONTAINS_OP" and index and not instructions[index - 2][0].startswith("JUMP"):
            use.key = key_at(index - 1)
        if use.scope != "local" or use.attributes or use.assigns:
            uses[line].append(use)
    loops = {line for name, _, line in instructions if name in ("GET_ITER", "FOR_ITER")}
    return Analysis(dict(uses), loops, {argument for name, argument, _ in instructions if name in _ATTRIBUTE})


def analyse(code: types.CodeType) -> Analysis:
    return _analyse(code, hash(tuple(code.co_lines())))  # code objects on different lines can compare equal
