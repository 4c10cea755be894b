"""Rewrites a code object, so that each instruction that can look at or change an object calls one hook.

The hook is the global ``HOOK``. It takes one tuple: the instruction's operands, then the name of a method of
``Instructions``. CPython runs all the rest, so control flow, generators and tracebacks stay native.
"""

import dis
import functools
import inspect
import itertools
import sys
import types
from typing import Any

from bytecode import UNSET, Bytecode, FreeVar, Instr, Label
from bytecode.instr import InstrLocation

HOOK = "<hook>"
NULL = object()  # in place of the C null beside a callee, which a tuple cannot hold

_VERSION = sys.version_info[:2]
_Code = list[tuple[Any, ...]]  # each item is an opcode's name, then its argument if it has one

# These touch nothing but the frame and what it has just made.
_HARMLESS = frozenset(
    """BUILD_CONST_KEY_MAP BUILD_LIST BUILD_SLICE BUILD_TUPLE CHECK_EXC_MATCH CLEANUP_THROW COPY
    COPY_FREE_VARS DELETE_FAST DUP_TOP DUP_TOP_TWO END_FOR END_SEND FOR_ITER GEN_START INTRINSIC_LIST_TO_TUPLE
    INTRINSIC_STOPITERATION_ERROR JUMP_ABSOLUTE JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD
    JUMP_IF_NOT_EXC_MATCH LIST_TO_TUPLE LOAD_ASSERTION_ERROR LOAD_CLOSURE LOAD_CONST LOAD_FAST
    LOAD_FAST_AND_CLEAR LOAD_FAST_CHECK LOAD_FAST_LOAD_FAST MAKE_CELL MAKE_FUNCTION MATCH_MAPPING MATCH_SEQUENCE NOP
    POP_BLOCK POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE POP_JUMP_FORWARD_IF_NONE
    POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE POP_TOP PUSH_EXC_INFO RERAISE RESUME
    RETURN_CONST RETURN_GENERATOR RETURN_VALUE ROT_FOUR ROT_N ROT_THREE ROT_TWO SEND SETUP_FINALLY
    SET_FUNCTION_ATTRIBUTE STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST SWAP WITH_EXCEPT_START YIELD_FROM
    YIELD_VALUE LOAD_COMMON_CONSTANT LOAD_FAST_BORROW LOAD_FAST_BORROW_LOAD_FAST_BORROW LOAD_SMALL_INT NOT_TAKEN
    POP_ITER""".split()
)
# These stay, after the named hook has made the top of the stack safe for native code.
_PREPARED = {
    **dict.fromkeys("GET_YIELD_FROM_ITER LIST_EXTEND UNPACK_EX UNPACK_SEQUENCE".split(), "iterate"),
    **dict.fromkeys(("BEFORE_WITH", "SETUP_WITH"), "manager"),
    **{f"POP_JUMP_{way}IF_{case}": "truth" for way in ("", "FORWARD_", "BACKWARD_") for case in ("TRUE", "FALSE")},
    **{"GET_ITER": "loop", "UNARY_NOT": "truth", "DICT_MERGE": "mapping"},
}
# These become a hook: its name, how many operands it takes, and whether it leaves a result.
# It also gets the instruction's argument, if there is one.
_REPLACED = {
    "STORE_SUBSCR": ("setitem", 3, False),
    "DELETE_SUBSCR": ("delitem", 2, False),
    "TO_BOOL": ("truth", 1, True),
    "FORMAT_SIMPLE": ("format", 1, True),
    "FORMAT_WITH_SPEC": ("format", 2, True),
    "STORE_ATTR": ("setattr", 2, False),
    "DELETE_ATTR": ("delattr", 1, False),
    "STORE_GLOBAL": ("store_global", 1, False),
    "DELETE_GLOBAL": ("delete_global", 0, False),
    "IMPORT_NAME": ("import_name", 2, True),
    "IS_OP": ("identical", 2, True),
    "CONTAINS_OP": ("contains", 2, True),
    "CONVERT_VALUE": ("convert", 1, True),
}
_OPERATORS = {
    **dict(ADD="add", AND="and", FLOOR_DIVIDE="floordiv", LSHIFT="lshift", MATRIX_MULTIPLY="matmul", MODULO="mod"),
    **dict(MULTIPLY="mul", OR="or", POWER="pow", REMAINDER="mod", RSHIFT="rshift", SUBTRACT="sub", XOR="xor"),
    **dict(TRUE_DIVIDE="truediv", NEGATIVE="neg", POSITIVE="pos", INVERT="invert", SUBSCR="getitem"),
}
_SWAP = ("ROT_TWO",) if _VERSION == (3, 10) else ("SWAP", 2)
_DUPLICATE = ("DUP_TOP",) if _VERSION == (3, 10) else ("COPY", 1)
_CALL = {(3, 10): [("CALL_FUNCTION", 1)], (3, 11): [("PRECALL", 0), ("CALL", 0)]}.get(_VERSION, [("CALL", 0)])
_EXTRA_STACK = 8


class UnknownCode(Exception):
    """The code holds an instruction that has no rule here."""


@functools.lru_cache(maxsize=4096)
def _rewrite(code: types.CodeType, filename: str) -> types.CodeType:
    if not (3, 10) <= _VERSION <= (3, 15) or sys.implementation.name != "cpython":
        raise UnknownCode(f"Python {sys.version.split()[0]}")
    # No rule changes the stack's depth between two of the original instructions, so `except` blocks keep theirs.
    program = Bytecode.from_code(code, conserve_exception_block_stackdepth=True)
    _drop_wide_columns(program)
    items: list[Any] = []
    keywords: tuple[str, ...] = ()
    heads = () if code.co_flags & inspect.CO_GENERATOR else _loop_heads(list(program))
    for position, item in enumerate(original := list(program)):
        if isinstance(item, Instr) and position in heads:
            hook = _hook("begin_round", 0, item.name != "FOR_ITER", result=False)
            items += (Instr(*parts, location=item.location) for parts in hook)
        if not isinstance(item, Instr):
            items.append(item)
        elif item.name == "GET_ITER" and (body := _statement_body(code, original[position + 1 :])):
            items += [*(Instr(*parts, location=item.location) for parts in _hook("repeat", 1, _can_break(body))), item]
        elif item.name == "PUSH_NULL" and _first_instruction(original[position + 1 : position + 8]) == "FOR_ITER":
            items.append(item)  # from 3.15 a loop keeps an index or a null beside its iterator
        elif item.name == "KW_NAMES":
            keywords = item.arg  # type: ignore[assignment]
        elif item.name != "PRECALL":
            items += (Instr(*parts, location=item.location) for parts in _rule(item.name, item.arg, keywords))
            keywords = ()
    program[:] = items
    return program.to_code(stacksize=code.co_stacksize + _EXTRA_STACK, compute_exception_stack_depths=False)


def _drop_wide_columns(program: Bytecode) -> None:
    """Keep only the line where a column is past 127, which ``bytecode`` encodes as a further entry of the line table.

    Later lines would be wrong, and under a profiler or a debugger Python 3.11 would write past its array of lines.
    """
    for item in program:
        if isinstance(item, Instr) and item.location and (item.location.end_col_offset or 0) > 127:
            item.location = InstrLocation(item.location.lineno, None, None, None)


def _first_instruction(items: list[Any]) -> str:
    return next((item.name for item in items if isinstance(item, Instr)), "")


def _loop_heads(items: list[Any]) -> set[int]:
    """Return the positions of the instructions that a backward jump leads to."""
    labels, heads = {}, set()
    for position, item in enumerate(items):
        if isinstance(item, Label):
            labels[item] = position
        elif isinstance(item, Instr) and isinstance(item.arg, Label) and item.arg in labels:
            heads.add(next(at for at in range(labels[item.arg], position + 1) if isinstance(items[at], Instr)))
    return heads


def _can_break(body: list[Any]) -> bool:
    """Tell whether a ``for`` statement's body returns, or jumps out of it."""
    inside = {item for item in body if isinstance(item, Label)}
    leaves = lambda item: item.name.startswith("RETURN") or (item.has_jump() and item.arg not in inside)
    return any(map(leaves, [item for item in body if isinstance(item, Instr)][1:]))


def _statement_body(code: types.CodeType, rest: list[Any]) -> list[Any]:
    """Return the ``for`` statement that follows, if any. Its iterations can change only variables and objects.

    A comprehension also fills a container on the stack, and a generator yields to another frame.
    """
    labels = list(itertools.takewhile(lambda item: not isinstance(item, Instr), rest))
    first = rest[len(labels)]
    if first.name != "FOR_ITER" or code.co_flags & inspect.CO_GENERATOR or code.co_name.startswith("<"):
        return []
    body = list(itertools.takewhile(lambda item: item is not first.arg, rest))
    pairs = itertools.pairwise(item for item in body if isinstance(item, Instr))
    fills = (pair for pair in pairs if pair[0].name in ("LIST_APPEND", "SET_ADD", "MAP_ADD"))
    depth = 3 if _VERSION >= (3, 15) else 2  # of the container that a comprehension with one loop fills
    is_filling = any(fill.arg > depth or any(after.arg is label for label in labels) for fill, after in fills)  # type: ignore[operator]
    return [] if is_filling else body


def rewrite(code: types.CodeType) -> types.CodeType:
    """Return the rewritten code. Nested functions keep their own code until they are called."""
    return _rewrite(code, code.co_filename)  # equal code objects may come from different files


@functools.lru_cache(maxsize=256)
def loop_lines(code: types.CodeType) -> frozenset[int]:
    """Return the numbers of the lines that start a loop."""
    starts = [instruction.offset for instruction in dis.get_instructions(code) if instruction.opname == "GET_ITER"]
    return frozenset(line for start, end, line in code.co_lines() if line and any(start <= at < end for at in starts))


def _hook(name: str, count: int, *constants: Any, result: bool = True) -> _Code:
    loads = [("LOAD_CONST", constant) for constant in (*constants, name)]
    hook = "LOAD_GLOBAL", HOOK if _VERSION == (3, 10) else (False, HOOK)
    call = [*loads, ("BUILD_TUPLE", count + len(loads)), hook, _SWAP, *_CALL]
    return call if result else [*call, ("POP_TOP",)]


def _rule(name: str, arg: Any, keywords: tuple[str, ...]) -> _Code:
    itself = (name,) if arg is UNSET else (name, arg)
    if name.startswith("CALL_INTRINSIC"):
        name = arg.name.replace("INTRINSIC_UNARY", "UNARY")
    if name == "BINARY_OP":
        name = dis._nb_ops[arg][0].replace("NB_INPLACE", "INPLACE").replace("NB_", "BINARY_")  # type: ignore[attr-defined]
    if name == "IMPORT_NAME" and type(arg) is tuple:  # 3.15 adds whether it is lazy, which none in a function is
        arg = arg[-1]
    if name in _HARMLESS or (name.endswith("_DEREF") and not isinstance(arg, FreeVar)):
        return [itself]
    if name in _PREPARED:
        return [*_hook(_PREPARED[name], 1), itself]
    if name in _REPLACED:
        hook, count, result = _REPLACED[name]
        return _hook(hook, count, result=result) if arg is UNSET else _hook(hook, count, arg, result=result)
    for rules in (_load_rule, _operator_rule, _display_rule, _control_rule):
        if found := rules(name, arg):
            return found
    return _call_rule(name, arg, keywords)


def _load_rule(name: str, arg: Any) -> _Code | None:
    null = [("LOAD_CONST", NULL)]
    match name:
        case "PUSH_NULL":
            return null
        case "LOAD_GLOBAL" | "LOAD_ATTR" | "LOAD_METHOD":
            to_call, word = arg if type(arg) is tuple else (name == "LOAD_METHOD", arg)
            if name == "LOAD_GLOBAL":  # attributes of the value may be taken before it is called
                return (null if to_call else []) + _hook("load_global", 0, word)
            return _hook("getattr", 1, word) + (null if to_call else [])
        case "LOAD_SUPER_ATTR":
            return _hook("call", 3, ()) + _hook("getattr", 1, arg[2]) + (null if arg[0] else [])
        case "LOAD_DEREF" | "STORE_DEREF" | "DELETE_DEREF":
            cell = "LOAD_CLOSURE" if _VERSION < (3, 13) else "LOAD_FAST", arg
            hook = name.lower().replace("deref", "cell")
            return [cell, *_hook(hook, 2 if hook == "store_cell" else 1, arg.name, result=hook == "load_cell")]
        case "LOAD_SPECIAL" if arg.name in ("ENTER", "EXIT"):
            return [*_hook("manager_method", 1, f"__{arg.name.lower()}__"), ("LOAD_CONST", None)]
        case "IMPORT_FROM":
            return [_DUPLICATE, *_hook("import_from", 1, arg)]
    return None


def _operator_rule(name: str, arg: Any) -> _Code | None:
    if name == "COMPARE_OP":
        relation, _, to_bool = arg.name.lower().partition("_")
        return _hook("operate", 2, relation) + (_hook("truth", 1) if to_bool else [])
    if name in ("BINARY_SLICE", "STORE_SLICE"):
        return [("BUILD_SLICE", 2), *_rule(name.replace("SLICE", "SUBSCR"), UNSET, ())]
    form, _, operator = name.partition("_")
    if form in ("BINARY", "INPLACE", "UNARY") and operator in _OPERATORS:
        prefix = "i" if form == "INPLACE" else ""
        return _hook("operate", 1 if form == "UNARY" else 2, prefix + _OPERATORS[operator])
    return None


def _display_rule(name: str, arg: Any) -> _Code | None:
    """Hook dict and set displays, which hash their items, f-strings, which format theirs, and list comprehensions."""
    match name:
        case "BUILD_MAP" | "BUILD_SET" | "BUILD_STRING":
            return _hook(name.lower(), arg * (2 if name == "BUILD_MAP" else 1))
        case "LIST_APPEND" | "MAP_ADD" | "SET_ADD" | "DICT_UPDATE" | "SET_UPDATE":
            count = 2 if name == "MAP_ADD" else 1
            return [*_reach(arg + count), *_hook(name.lower(), count + 1, result=False)]
        case "FORMAT_VALUE":
            convert = _hook("convert", 1, arg & 3)
            return [_SWAP, *convert, _SWAP, *_hook("format", 2)] if arg & 4 else convert + _hook("format", 1)
    return None


def _reach(depth: int) -> _Code:
    """Return code that pushes a copy of the value ``depth`` places down the stack."""
    if _VERSION > (3, 10):
        return [("COPY", depth)]
    return [*[("ROT_N", depth)] * (depth - 1), ("DUP_TOP",), ("ROT_N", depth + 1)]


def _control_rule(name: str, arg: Any) -> _Code | None:
    match name:
        case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP":
            jump = f"POP_JUMP_{'FORWARD_' if _VERSION > (3, 10) else ''}IF_{name.split('_')[2]}"
            return [_DUPLICATE, *_hook("truth", 1), (jump, arg), ("POP_TOP",)]
        case "POP_EXCEPT":
            return [(name,), *_hook("carry_on", 0, result=False)]
        case "RAISE_VARARGS":
            one = _hook("exception", 1)
            by_count: list[_Code] = [[], one, [*one, _SWAP, *one, _SWAP]]  # `raise`, `raise a`, `raise a from b`
            return [*by_count[arg], (name, arg)]
        case "GET_LEN":
            return [_DUPLICATE, *_hook("length", 1)]
        case "MATCH_CLASS" | "MATCH_KEYS":
            found = _hook("match_class", 3, arg) if name == "MATCH_CLASS" else _reach(2) * 2 + _hook("match_keys", 2)
            return [*found, _DUPLICATE, ("LOAD_CONST", None), ("IS_OP", 1)] if _VERSION == (3, 10) else found
    return None


def _call_rule(name: str, arg: Any, keywords: tuple[str, ...]) -> _Code:
    """Hook a call. It gets the callee and arguments, perhaps with a ``NULL`` among the first two, then the keywords."""
    match name:
        case "CALL" | "CALL_METHOD":
            return _hook("call", arg + 2, keywords)
        case "CALL_FUNCTION":
            return _hook("call", arg + 1, ())
        case "CALL_FUNCTION_KW" | "CALL_KW":
            return _hook("call", arg + (3 if name == "CALL_KW" else 2))
        case "CALL_FUNCTION_EX" if _VERSION >= (3, 14):
            return _hook("call_unpacking", 4)
        case "CALL_FUNCTION_EX":
            return _hook("call_unpacking", (3 if _VERSION > (3, 10) else 2) + (arg & 1))
    raise UnknownCode(name)
