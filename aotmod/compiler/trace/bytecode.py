"""Which variables each line of a function uses, and what it does with them."""

from __future__ import annotations

import collections
import dis
import functools
import types
from dataclasses import dataclass, field
from typing import Any

_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_MUTATORS = frozenset(
    """append appendleft extend extendleft insert pop popleft popitem remove clear sort reverse rotate add discard
    update setdefault move_to_end difference_update intersection_update symmetric_difference_update __setitem__
    __delitem__""".split()
)
_SCOPES = {"GLOBAL": "global", "NAME": "global", "DEREF": "free", "CLASSDEREF": "free", "FAST": "local"}


@dataclass
class Use:
    """``name.a.b`` has the attributes a and b. ``key`` is the constant or the local that it is then indexed by."""

    scope: str
    name: str
    attributes: list[str] = field(default_factory=list)
    key: tuple[str, Any] | None = None
    indexed: bool = False
    called: bool = False  # with the key as its only argument, or with none
    rebinds: bool = False  # name = ...
    assigns: bool = False  # name.a.b.c = ...


@dataclass
class Analysis:
    uses: dict[int, list[Use]]
    loops: set[int]
    attributes: set[str]
    assigned: set[str]  # the attributes that it may set or delete
    mutating: set[int]  # the lines that may change a container
    matching: set[int]  # the lines with a class pattern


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
            if name == "BINARY_OP":
                name = (
                    "BINARY_SUBSCR"
                    if instruction.argrepr == "[]"
                    else "INPLACE"
                    if "=" in instruction.argrepr
                    else name
                )
            found.append((name, argument, line))
    return found


@functools.lru_cache(maxsize=4096)
def _analyse(code: types.CodeType, first_line: int) -> Analysis:
    instructions: list[tuple[str, Any, int]] = [*_instructions(code), *[("END", None, 0)] * 4]
    rebound = {(argument, line) for name, argument, line in instructions if name.startswith("STORE_")}

    def key_at(index: int) -> tuple[str, Any] | None:
        name, argument, line = instructions[index]
        usable = name == "LOAD_CONST" or (name == "LOAD_FAST" and (argument, line) not in rebound)
        return (name, argument) if usable else None

    uses = collections.defaultdict(list)
    module = ""
    for index, (name, argument, line) in enumerate(instructions):
        if name == "IMPORT_NAME":
            module = "." * instructions[index - 2][1] + argument
            uses[line].append(Use("import", module, ["__name__"]))
        elif name == "IMPORT_FROM":
            uses[line].append(Use("import", module, [argument]))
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
        use.called = after.startswith("CALL") or (second.startswith("CALL") and bool(key_at(end)))
        use.called &= instructions[end + (not after.startswith("CALL"))][1] == int(not after.startswith("CALL"))
        use.indexed = second == "BINARY_SUBSCR"
        if use.indexed or gets or use.called:
            use.key = key_at(end)
        elif after == "CONTAINS_OP" and index and not instructions[index - 2][0].startswith("JUMP"):
            use.key = key_at(index - 1)
        if use.scope != "local" or use.attributes or use.assigns:
            uses[line].append(use)

    def lines(*prefixes: str) -> set[int]:
        return {line for name, _, line in instructions if name.startswith(prefixes)}

    def arguments(*names: str) -> set[str]:
        return {argument for name, argument, _ in instructions if name in names}

    mutating = lines("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE", "INPLACE", "STORE_ATTR", "DELETE_ATTR")
    mutating |= {line for name, argument, line in instructions if name in _ATTRIBUTE and argument in _MUTATORS}
    loaded, assigned = arguments(*_ATTRIBUTE), arguments("STORE_ATTR", "DELETE_ATTR")
    if "attrgetter" in code.co_names:
        loaded |= {name for text in code.co_consts if type(text) is str for name in text.split(".")}
    return Analysis(dict(uses), lines("GET_ITER", "FOR_ITER"), loaded, assigned, mutating, lines("MATCH_CLASS"))


def analyse(code: types.CodeType) -> Analysis:
    return _analyse(code, hash(tuple(code.co_lines())))  # code objects on different lines can compare equal
