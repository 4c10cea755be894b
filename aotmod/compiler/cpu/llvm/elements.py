"""Writes the loads, stores and casts of tensors' elements, and each operation of an expression.

In a register, a 16-bit float is held as the float32 of the same value, and a bool as one bit.
"""

import functools
from collections.abc import Callable

import torch

from ..expressions import BYTES, DTYPES, HALVES, Expr
from . import maths, values
from .control import target
from .values import FLOAT_KINDS, Int, Value, binary, compare, constant, convert, instruction, select, shuffle, vector

QUADS = {torch.uint8: torch.uint32, torch.int8: torch.qint32}  # dtypes that stand for four neighbouring bytes
# LLVM's type in memory, where bfloat16 is an int.
_STORED = {dtype: f"i{8 * dtype.itemsize}" for dtype in (*DTYPES, *QUADS.values())}
_STORED |= {torch.float32: "float", torch.float64: "double", torch.float16: "half"}
_UNSIGNED = torch.uint8, torch.bool


def kind_of(dtype: torch.dtype) -> str:
    return "float" if dtype in HALVES else "i1" if dtype is torch.bool else _STORED[dtype]


def first_lanes(count: Int, lanes: int) -> Value | None:
    """Return the mask of the first ``count`` lanes, or None for all. The count must not be far below zero."""
    if isinstance(count, int):
        return None if count >= lanes else vector([index < count for index in range(lanes)], "i1")
    return vector(range(lanes)) < convert("trunc", values.smaller(count, lanes), "i32")


def _pointers(pointer: Value, dtype: torch.dtype, lanes: int, stride: Int, offsets: Value | None) -> Value:
    if isinstance(stride, int) and offsets is None and abs(stride) * lanes < 2**31:
        places = vector([index * stride for index in range(lanes)])
    else:
        places = vector(range(lanes), "i64") * stride + (0 if offsets is None else offsets)
    return instruction(f"getelementptr {_STORED[dtype]}, {{0}}, {{1}}", "ptr", lanes, pointer, places)


def load(
    pointer: Value,
    dtype: torch.dtype,
    lanes: int = 0,
    count: Int = None,
    stride: Int = 1,
    offsets: Value | None = None,
    is_pure: bool = False,
) -> Value:
    """Load ``count`` elements that are ``stride`` apart, with zeros in the other lanes. A stride of 0 gives a scalar.

    The load is pure if nothing writes to that memory while the function runs.
    """
    kind, count = _STORED[dtype], lanes if count is None else count
    lanes = 0 if offsets is None and stride == 0 else lanes
    narrowest = 2 if target.get().has_masks else 4  # of the elements that have a masked load
    if is_paired := bool(lanes) and offsets is None and stride == 2 and dtype.itemsize >= narrowest:
        lanes, count, stride = 2 * lanes, 2 * values.smaller(count, lanes) - 1, 1
    mask, alignment = first_lanes(count, lanes) if lanes else None, constant(1, "i32")
    form = "load" if offsets is None and stride == 1 else "gather"
    if not lanes or (mask is None and form == "load"):
        raw = instruction(f"load {values.type_of(kind, lanes)}, {{0}}, align 1", kind, lanes, pointer, is_pure=is_pure)
    else:
        if form == "gather":
            pointer, alignment = _pointers(pointer, dtype, lanes, stride, offsets), constant(dtype.itemsize, "i32")
        mask, zeros = constant(1, "i1", lanes) if mask is None else mask, Value("zeroinitializer", kind, lanes)
        name = f"llvm.masked.{form}.{values.suffix(kind, lanes)}.{values.suffix('ptr', pointer.lanes)}"
        raw = values.call(name, kind, lanes, pointer, alignment, mask, zeros, is_pure=is_pure)
    if is_paired:
        raw = shuffle(raw, raw, range(0, lanes, 2))
    if dtype is torch.bfloat16:
        return convert("bitcast", convert("zext", raw, "i32") << 16, "float")
    return convert("fpext", raw, "float") if kind == "half" else compare("ne", raw, 0) if dtype is torch.bool else raw


def store(pointer: Value, dtype: torch.dtype, value: Value, lanes: int = 0, count: Int = None, stride: Int = 1) -> None:
    """Store a value that the dtype can hold exactly."""
    if dtype is torch.bfloat16:
        value = convert("trunc", convert("bitcast", value, "i32") >> 16, "i16")
    elif dtype in (torch.float16, torch.bool):
        value = convert("zext" if dtype is torch.bool else "fptrunc", value, _STORED[dtype])
    if count == 1:  # LLVM 22 would write too many bytes for one lane of a narrowed vector
        value, lanes = values.lane(value, 0), 0
    value, mask = values.splat(value, lanes), first_lanes(count, lanes) if lanes and count is not None else None
    if lanes and stride == 2 and dtype.itemsize >= 4 and target.get().has_masks:  # every other lane of a wider vector
        mask, places = constant(1, "i1", lanes) if mask is None else mask, range(2 * lanes)
        mask = shuffle(mask, constant(0, "i1", lanes), [i // 2 + i % 2 * lanes for i in places])
        value, stride = shuffle(value, value, [i // 2 for i in places]), 1
        lanes *= 2
    if not lanes or (mask is None and stride == 1):
        return values.statement("store {1}, {0}, align 1", pointer, value)
    form = "store" if stride == 1 else "scatter"
    pointer = pointer if form == "store" else _pointers(pointer, dtype, lanes, stride, None)
    name = f"llvm.masked.{form}.{values.suffix(value.kind, lanes)}.{values.suffix('ptr', pointer.lanes)}"
    alignment = constant(1 if form == "store" else dtype.itemsize, "i32")
    values.call(name, "void", 0, value, pointer, alignment, constant(1, "i1", lanes) if mask is None else mask)


def prefetch(pointer: Value, locality: int) -> None:
    values.call("llvm.prefetch.p0", "void", 0, pointer, *(constant(each, "i32") for each in (0, locality, 1)))


def rounded(value: Value, dtype: torch.dtype) -> Value:
    """Round a float32 to the nearest value of a 16-bit dtype. Any other dtype leaves it as it is."""
    if dtype is torch.bfloat16:
        bits = convert("bitcast", value, "i32")
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000
        return convert("bitcast", select(compare("uno", value, value), 0x7FC00000, nearest), "float")
    return convert("fpext", convert("fptrunc", value, "half"), "float") if dtype is torch.float16 else value


def cast(value: Value, source: torch.dtype, dtype: torch.dtype) -> Value:
    kind, is_float = kind_of(dtype), value.kind in FLOAT_KINDS
    if dtype is torch.bool:
        return compare("une" if is_float else "ne", value, 0)
    if kind in FLOAT_KINDS:
        op = ("fpext" if kind == "double" else "fptrunc") if is_float else "uitofp" if source in _UNSIGNED else "sitofp"
        return rounded(value if value.kind == kind else convert(op, value, kind), dtype)
    if is_float:  # a value that is out of range converts as it does in ATen's C++
        whole = convert("fptosi", value, "i64" if dtype in (torch.int64, torch.uint8) else "i32")
        value = instruction("freeze {0}", whole.kind, whole.lanes, whole)
    if value.kind == kind:
        return value
    is_narrower = int(kind[1:]) < int(value.kind[1:])
    return convert("trunc" if is_narrower else "zext" if source in _UNSIGNED else "sext", value, kind)


def _less(dtype: torch.dtype, a: Value, b: Value, relation: str = "lt") -> Value:
    return compare(("o" if dtype.is_floating_point else "u" if dtype in _UNSIGNED else "s") + relation, a, b)


def _extreme(is_max: bool, dtype: torch.dtype, a: Value, b: Value) -> Value:
    """Return the larger or the smaller, or NaN if either is NaN."""
    takes_b = _less(dtype, a, b) if is_max else _less(dtype, b, a)
    return select(takes_b | compare("uno", b, b) if dtype.is_floating_point else takes_b, b, a)


def _divided(op: str, dtype: torch.dtype, a: Value, b: Value) -> Value:
    """Divide toward zero without ever trapping. A separate check refuses a zero divisor."""
    if dtype in _UNSIGNED:
        return binary(f"u{op}", a, select(compare("eq", b, 0), 1, b))
    negates = compare("eq", b, -1)
    result = binary(f"s{op}", a, select(negates | compare("eq", b, 0), 1, b))
    return select(negates, -a, result) if op == "div" else result


def _magnitude(dtype: torch.dtype, a: Value) -> Value:
    return values.intrinsic("fabs", a) if dtype.is_floating_point else a if dtype in _UNSIGNED else select(a < 0, -a, a)


def _untyped(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda _, *args: function(*args)


_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": lambda dtype, a, b: a | b if dtype is torch.bool else a + b,
    "mul": lambda dtype, a, b: a & b if dtype is torch.bool else a * b,
    "fma": lambda dtype, a, b, c: values.fma(a, b, c) if dtype.is_floating_point else a * b + c,
    "lt": _less,
    "le": functools.partial(_less, relation="le"),
    "eq": lambda dtype, a, b: compare("oeq" if dtype.is_floating_point else "eq", a, b),
    "ne": lambda dtype, a, b: compare("une" if dtype.is_floating_point else "ne", a, b),
    "max": functools.partial(_extreme, True),
    "min": functools.partial(_extreme, False),
    "quotient": functools.partial(_divided, "div"),
    "remainder": functools.partial(_divided, "rem"),
    "abs": _magnitude,
    "round": _untyped(functools.partial(values.intrinsic, "nearbyint")),
    **{name: _untyped(functools.partial(values.intrinsic, name)) for name in ("sqrt", "floor", "ceil", "trunc")},
    **{name: _untyped(functools.partial(binary, name)) for name in ("and", "or", "xor")},
    "div": lambda _, a, b: values.intrinsic("arithmetic.fence", a) / b,  # or LLVM can lose the NaN of a known 0 / 0
    **{"sub": _untyped(Value.__sub__), "neg": _untyped(Value.__neg__)},
    **{"where": _untyped(select), "exp": _untyped(maths.exp), "tanh": _untyped(maths.tanh), "erf": _untyped(maths.erf)},
}


def operate(op: str, dtype: torch.dtype, *args: Value) -> Value:
    """Apply an operation to operands of ``dtype``. One that is not in the table is a function of Sleef's."""
    return _OPERATIONS[op](dtype, *args) if op in _OPERATIONS else maths.library(op, *args)


def compute(node: Expr, args: list[Value]) -> Value:
    """Return the value of a constant or an operation, given those of its arguments."""
    if node.op == "constant":
        return constant(node.data, kind_of(node.dtype))
    if node.op == "cast":
        needs_no_rounding = node.dtype in HALVES and _is_small_integer(node.args[0])
        return cast(args[0], node.args[0].dtype, torch.float32 if needs_no_rounding else node.dtype)
    return operate(node.op, node.args[-1].dtype, *args)


def _is_small_integer(node: Expr) -> bool:
    """Tell whether a value is a byte or the difference of two like ones, which every float holds exactly."""

    def origin(node: Expr) -> torch.dtype:
        return origin(node.args[0]) if node.op == "cast" and node.dtype.is_floating_point else node.dtype

    first, *others = {origin(each) for each in (node.args if node.op == "sub" else [node])}
    return first in BYTES and not others


def across_lanes(op: str, dtype: torch.dtype, value: Value) -> Value:
    """Combine the lanes of a vector, in a tree."""
    while value.lanes > 1:
        half = value.lanes // 2
        value = operate(op, dtype, shuffle(value, value, range(half)), shuffle(value, value, range(half, 2 * half)))
    return values.lane(value, 0)
