"""Decides whether each operator is decomposed for Inductor, as most are, or kept as an opaque ATen call.

The check of a build sees only a few sizes and values, so the families that Inductor is known to get wrong are always
kept from it.
"""

import functools
import math
import re
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch

from ....plan.ir import Graph
from ....runtime.run import graphs, raising
from ....runtime.torch_api import pytree
from ...graph import joint, opaque_calls
from ...torch_api import codegen, fx
from ...torch_api.symbolic import SYMBOLIC, Symbols, expression
from .int_arithmetic import Numbers

aten = torch.ops.aten

# Inductor mishandles windows over an edge, indices in a permuted map and rounded scales, and its folds overrun memory.
_FAMILIES = re.compile(r"aten\..*(pool|upsample|im2col|col2im|unfold_backward)")
# It mishandles sums and extremes of colliding elements, whose order would also change from run to run.
_SCATTERS = re.compile(r"aten\.(scatter_add|scatter_reduce|scatter\.(value_)?reduce|index_reduce)")
# Its decomposition does not check that the probabilities are between 0 and 1.
_CHECKED = re.compile(r"aten\.binary_cross_entropy\.")
# Its C++ is exact only in absolute terms near zero, and takes a variance in float32 where ATen takes it in float64.
_INEXACT_ON_CPU = re.compile(r"aten\.(expm1|erf|atanh|asinh|sinh|var|std|var_mean|std_mean)\.")
# It computes with narrow integers in a wider type, in which they do not wrap, and fills their vectors with zeros.
_WRAPPING = re.compile(
    r"aten\.(add|sub|rsub|mul|neg|abs|pow|bitwise_(not|left_shift)|__lshift__|a?min|a?max|aminmax)\."
)
_NARROW_INTS, _HALVES = (torch.uint8, torch.int8, torch.int16), (torch.float16, torch.bfloat16)
# ATen rounds a number to half precision before it compares it with a tensor of that dtype.
_COMPARISONS = re.compile(r"aten\.(eq|ne|lt|le|gt|ge)\.")
# ATen refuses a negative index in these, where Inductor would count from the end.
_NO_NEGATIVE_INDEX = re.compile(r"aten\.(index_select|index_add|index_copy|embedding|gather|scatter)\.")


def is_known_bad(op: fx.Operator, args: Sequence[Any], kwargs: dict[str, object]) -> bool:
    name, tensors = str(op), [arg for arg in args if isinstance(arg, torch.Tensor)]
    if _FAMILIES.match(name) or _SCATTERS.match(name) or _CHECKED.match(name):
        return True
    if any(type(arg) is float and str(arg) == "-0.0" for arg in args):  # Triton drops the sign of that constant
        return True
    if not codegen.ROUNDS_HALVES_ON_CPU and (torch.Tag.pointwise in op.tags or op is aten._to_copy.default):
        if any(tensor.is_cpu and kwargs.get("dtype", tensor.dtype) in _HALVES for tensor in tensors):
            return True
    if _INEXACT_ON_CPU.match(name):
        return tensors[0].is_cpu
    if _COMPARISONS.match(name) and (dtype := torch.result_type(*args)) in _HALVES:
        return not all(_is_exact_in(dtype, arg) for arg in args)
    if _WRAPPING.match(name):
        return any(tensor.dtype in _NARROW_INTS for tensor in tensors)
    if raising.DIVIDES.match(name):  # of floats, it rounds a quotient that ATen derives from the exact remainder
        return torch.result_type(*args[:2]).is_floating_point
    if op in (aten.argmax.default, aten.argmin.default):  # a flat index follows the loops' order, not the tensor's
        return fx.arguments_by_name(op, args, kwargs)["dim"] is None
    if op in (aten.addmm.default, aten.baddbmm.default, aten.addmv.default):  # ATen ignores NaN in what is scaled by 0
        return any(type(kwargs.get(factor)) in (int, float) and kwargs[factor] == 0 for factor in ("alpha", "beta"))
    return False


def _is_exact_in(half: torch.dtype, operand: Any) -> bool:
    if type(operand) not in (bool, int, float):
        return getattr(operand, "dtype", None) is half
    return abs(operand) in (0, math.inf) or (2**-14 <= abs(operand) < 2**15 and math.frexp(operand)[0] * 256 % 1 == 0)


class _Decompositions:
    """Builds the decomposition table for ``make_fx``. ``kept`` names further operators to keep as ATen calls."""

    def __init__(self, kept: Container[str], graph: Graph, symbols: Symbols) -> None:
        self._kept, self._symbols = kept, symbols.values
        self._numbers, self._order, self._inside = Numbers(symbols), opaque_calls.Order(), False
        own = codegen.inductor_decompositions()
        operators = {*own, *(graphs.resolve(node.operator) for node in graph.nodes)}
        self.table = {
            op: functools.partial(self._decompose, op, own.get(op)) if isinstance(op, fx.Operator) else own[op]
            for op in operators
            if isinstance(op, fx.Operator) or op in own
        }

    def _decompose(
        self, op: fx.Operator, inductor_rule: Callable[..., object] | None, /, *args: Any, **kwargs: Any
    ) -> object:
        if op is opaque_calls.EFFECT:
            return self._once(self._order, op, *args)
        if op is joint.KEEP and not (args[1:] or kwargs):  # Inductor drops assertions, and then what only they use
            self._once(self._order, opaque_calls.EFFECT, "[0, [], []]", [], [*args])
            return None
        is_ordered = fx.draws_numbers(op, args)
        if self._can_be_opaque(op) and (is_ordered or self._is_kept(op, args, kwargs)):
            return opaque_calls.call(op, args, kwargs, self._symbols, self._order if is_ordered else None)
        if raising.DIVIDES.match(str(op)) and not self._inside and _may_trap(*args, **kwargs):
            fx.assert_in_graph((args[1] != 0).all(), "ZeroDivisionError")
            return self._once(op, args[0], torch.where(args[1] == 0, 1, args[1]), **kwargs)
        if _NO_NEGATIVE_INDEX.match(str(op)) and not self._inside:
            return self._once(op, *_past_the_end_if_negative(op, args), **kwargs)
        if op is aten.neg.default and args[0].is_floating_point():  # Triton subtracts from zero, which loses -0.0
            return args[0] * -1.0
        if op is aten.pow.Tensor_Scalar and args[0].is_cuda and type(args[1]) is float and args[1] == -0.5:
            return args[0].rsqrt()  # as ATen does, which shows at -0.0 and -inf
        return inductor_rule(*args, **kwargs) if inductor_rule else NotImplemented

    def _once(self, function: Callable[..., object], *args: object, **kwargs: object) -> object:
        """Call a function that calls the very operator being decomposed, which is then left as it is."""
        if self._inside:
            return NotImplemented
        self._inside = True
        try:
            return function(*args, **kwargs)
        finally:
            self._inside = False

    def _can_be_opaque(self, op: fx.Operator) -> bool:
        is_known = op.namespace in ("aten", "prims") or op is torch.ops.aotmod.loop.random
        return is_known and fx.gives_tensors(op) and not fx.updated_arguments(op)

    def _is_kept(self, op: fx.Operator, args: Sequence[object], kwargs: dict[str, object]) -> bool:
        numbers = (expression(leaf) for leaf in pytree.tree_leaves((args, kwargs)) if type(leaf) in SYMBOLIC)
        return str(op) in self._kept or is_known_bad(op, args, kwargs) or not all(map(self._numbers.is_exact, numbers))


def table(kept: Container[str]) -> Callable[[Graph, Symbols], dict[Any, Callable[..., object]]]:
    return lambda graph, symbols: _Decompositions(kept, graph, symbols).table


def _past_the_end_if_negative(op: fx.Operator, args: Sequence[Any]) -> list[Any]:
    """Replace each negative index in the arguments with one that Inductor's own bounds check refuses."""
    dim, place = (0, 1) if op is aten.embedding.default else (args[1], 2)
    size = args[0].shape[dim] if args[0].dim() else 1
    return [*args[:place], args[place].masked_fill(args[place] < 0, size), *args[place + 1 :]]


def _may_trap(a: Any, b: Any, **kwargs: Any) -> bool:
    """Tell whether to check for a zero divisor, which kills a CPU process. On a GPU only a failed check does harm."""
    is_integer = torch.is_tensor(b) and not torch.result_type(a, b).is_floating_point
    on_cpu = all(x.is_cpu for x in (a, b) if torch.is_tensor(x))
    return is_integer and on_cpu and kwargs.get("rounding_mode", True) is not None
