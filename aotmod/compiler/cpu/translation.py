"""Turns a typed graph into primitives, node by node. A view costs nothing, since its type gives its strides."""

import functools
import itertools
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch

from ...plan.ir import Argument, Graph, Node, TensorType, Type
from ...runtime import torch_api
from ...runtime.native.target import Target
from ...runtime.run import graphs
from ...runtime.source import evaluate
from .algebra import Polynomial, Symbols, hint
from .expressions import DTYPES, Number, Real
from .operators import *  # noqa: F403 (which registers the rules)
from .operators.translator import RULES, Translator, Unsupported, require
from .primitives import Buffer, Call, Origin, Sizes, View

MAX_EXPRESSION = 2000  # characters of Python for one number. Each operator nests it, and the parser has a limit.

_UNCHECKED_VIEWS = ("aten.as_strided.default", "aten.view.dtype")  # these may reach past their operand's elements
# ATen gives their results all of the first operand's storage, which `as_strided` could see.
_COPY_STORAGE = ("aten.copy.default", "aten.slice_scatter.default", "aten.select_scatter.default")
_TAKE_EMPTY = (
    "aten.cat.default",
    "aten._native_batch_norm_legit_no_training.default",
    "aten.native_batch_norm_backward.default",
)


class Untranslatable(Exception):
    """The graph holds something that not even an ATen call can stand for."""


class Translation(Translator):
    """Holds a graph's primitives. Operators in ``kept`` stay ATen calls. ``inputs`` ends with the ``constants``."""

    def __init__(self, graph: Graph, target: Target, kept: Container[str], shared: int) -> None:
        super().__init__(target, len(graph.hints))
        self.guards += [*(graph.assumed or ()), *(f"{size} >= 1" for size in graph.unbacked)]
        self._graph, self._kept, self.symbols = graph, kept, Symbols(graph.hints, self.guards)
        self._dtypes = [d for d in DTYPES if d is not torch.float16 or "f16c" in target.features or not target.is_x86]
        self.inputs = [self._buffer(graph.tensor_type(len(graph.hints) + i), "input") for i in range(len(graph.inputs))]
        self.invariant = set(self.inputs[len(self.inputs) - shared :])
        self._reads_storage = any("as_strided" in node.operator for node in graph.nodes)
        self.constants: list[list[Argument]] = []
        self._values: list[Any] = [*map(self.symbols.size, self.symbols.hints), *(b.whole() for b in self.inputs)]
        for node, kind in zip(graph.nodes, graph.types or ()):
            self._values.append(self._translate(node, kind))
        self.outputs: list[View | None] = [graphs.argument(output, self._values) for output in graph.outputs]
        if not all(output is None or isinstance(output, View) for output in self.outputs):
            raise Untranslatable("an output is not a tensor")

    def _buffer(self, kind: TensorType, origin: Origin) -> Buffer:
        dtype, (size, stride) = graphs.dtype_of(kind), self._layout(kind)
        is_readable = kind.is_plain and kind.device == "cpu" and dtype in self._dtypes
        return Buffer(dtype, size, stride, origin, is_opaque=not is_readable)

    def _layout(self, kind: TensorType) -> list[Sizes]:
        return [tuple(map(self.symbols.size, numbers)) for numbers in (kind.size, kind.stride)]

    def _results(self, kind: Type, origin: Origin) -> Any:
        if isinstance(kind, TensorType):
            return self._buffer(kind, origin).whole()
        return [self._results(each, origin) for each in kind] if isinstance(kind, list) else None

    def _translate(self, node: Node, kind: Type) -> object:
        args = [graphs.argument(each, self._values) for each in node.args]
        if node.operator == "operator:getitem":
            return args[0][args[1]]
        if isinstance(kind, (int, str)):
            return self.symbols.size(kind)
        if node.operator == "size" or ":" in node.operator:
            return self._number(node.operator, args)
        if node.operator == "constant":
            return self._constant(node, graphs.call(node, ()))
        primitives, guards = len(self.primitives), len(self.guards)
        try:
            return self._natively(node, kind, args)
        except Unsupported:
            del self.primitives[primitives:], self.guards[guards:]
            return self._call(node, kind, args)

    def _number(self, name: str, args: list[Number]) -> Number:
        operands = ", ".join(_text(arg) for arg in args if name != "size")
        text = str(args[0]) if name == "size" else f"{name.replace(':', '.')}({operands})"
        if len(text) > MAX_EXPRESSION:
            raise Untranslatable("a number takes too many steps to compute")
        value = evaluate(text, self.symbols.hints)
        return self.symbols.size(text) if type(value) is int else Real(text, value)

    def _constant(self, node: Node, tensor: torch.Tensor) -> View:
        kind = TensorType(str(tensor.dtype), list(tensor.shape), list(tensor.stride()))
        if tensor.numel() == 1 and tensor.dtype in self._dtypes:
            return self.write(self._results(kind, "temporary"), tensor.item())
        self.constants.append(node.args)
        self.inputs.append(self._buffer(kind, "input"))
        return self.inputs[-1].whole()

    def _natively(self, node: Node, kind: Type, args: list[Any]) -> object:
        name, out = node.operator, self._results(kind, "temporary")
        args += [graphs.argument(each, self._values) for each in node.kwargs.values()]
        views = [each for each in _leaves([args, out]) if isinstance(each, View)]
        require(out is not None and not any(view.buffer.is_opaque for view in views))
        if name == "lay_out":
            return args[0] if args[0].stride == out.stride else self.copy(out, args[0])
        if graphs.is_view(name):
            require(name not in _UNCHECKED_VIEWS)
            return self._view(args[0], kind)
        require(name not in self._kept and (name in RULES or name == "aten.copy_.default"))
        require(all(type(each.hint) is float for each in _leaves(args) if isinstance(each, Real)))
        require(all(-(2**63) <= each < 2**63 for each in _leaves(args) if type(each) is int))
        require(not any(type(each) is complex for each in _leaves(args)))
        for view in (view for view in views if 0 not in view.size or name not in _TAKE_EMPTY):
            for size in view.size:
                self.assume_at_least(size, 1)
        if name == "aten.copy_.default":
            require(all(n == 1 or stride != 0 for n, stride in zip(args[0].size, args[0].stride)))
            return self.copy(*args[:2])
        require(all(_has_distinct_elements(view) for view in _leaves(out) if view))
        require(not (self._reads_storage and name in _COPY_STORAGE))
        rule, count = RULES[name], len(node.args)
        require(views[0].dtype in rule.dtypes)
        ranks = {view.rank for view in views if view in self.relaid and not rule.chooses_layout}
        args = _mapped(args, lambda view: self.relaid.get(view, view))
        keywords = dict(zip(node.kwargs, args[count:]))
        if rule.probed:
            dtypes = _probe(name, _example(args[:count]), tuple(zip(keywords, _example(args[count:]))))
            require(dtypes == [each.dtype for each in _leaves(out) if each])
        later = torch_api.parameters(graphs.resolve(name))[count:]
        own = _mapped(out, lambda view: self.with_channels_last(view) if view.rank in ranks else view)
        rule.write(self, own, *args[:count], *(keywords.get(key, default) for key, default in later))
        for view in (view for view in _leaves(out) if view in self.relaid):
            self.copy(view, self.relaid[view])
        return out

    def _view(self, base: View, kind: Any) -> object:
        if isinstance(kind, list):
            return [self._view(base, each) for each in kind]
        size, stride = self._layout(kind)
        view = View(base.buffer, size, stride, base.offset + self.symbols.size(kind.offset))
        # A view that only adds or drops dimensions of size 1, as 1-d pooling does, follows the layout too.
        own = self.relaid.get(base) if view.rank > 2 and size[:2] == base.size[:2] else None
        if own and _squeezed(view) == _squeezed(base):
            strides = iter(_squeezed(own).stride)
            self.relaid[view] = own._replace(size=size, stride=tuple(0 if n == 1 else next(strides) for n in size))
        return view

    def _call(self, node: Node, kind: Type, args: list[Any]) -> object:
        """Leave a node to ATen, as a small graph that also computes its numbers and unpacks its results."""
        out, count = self._results(kind, "result"), len(self._graph.hints)
        used = _leaves([self._values[index] for index in graphs.operands(node)])
        operands = list(dict.fromkeys(each for each in used if type(each) is View))
        nodes: list[Node] = []

        def add(name: str, args: list[Argument], kwargs: dict[str, Argument]) -> Argument:
            nodes.append(Node(name, args, kwargs, []))
            return ["ref", count + len(operands) + len(nodes) - 1]

        def encoded(value: object) -> Argument:
            if isinstance(value, View):
                return ["ref", count + operands.index(value)]
            if isinstance(value, (Polynomial, Real)):
                return add("size", [_text(value), ["list", *(["ref", i] for i in range(count))]], {})
            return ["list", *map(encoded, value)] if isinstance(value, list) else value

        def renumbered(data: Argument) -> Argument:
            if isinstance(data, list) and data[0] == "ref":
                return encoded(self._values[data[1]])
            return ["list", *map(renumbered, data[1:])] if isinstance(data, list) and data[0] == "list" else data

        def unpacked(ref: Argument, result: object) -> Iterator[Argument]:
            if isinstance(result, View):
                yield ref
            for index, each in enumerate(result if isinstance(result, list) else ()):
                yield from unpacked(add("operator:getitem", [ref, index], {}), each) if each else ()

        kwargs = {key: renumbered(value) for key, value in node.kwargs.items()}
        outputs = list(unpacked(add(node.operator, list(map(renumbered, node.args)), kwargs), out))
        results = [view for view in _leaves(out) if view]
        if node.operator == "aten.copy_.default" or graphs.is_view(node.operator):
            for view in results:
                view.buffer.base = args[0].buffer
        graph = Graph([0] * (count + len(operands)), [], nodes, outputs)
        self.primitives.append(Call(results, operands, graph))
        return out


def _squeezed(view: View) -> View:
    return view.permute(*(dim for dim, n in enumerate(view.size) if n != 1))


def _has_distinct_elements(view: View) -> bool:
    dims = sorted((hint(stride), hint(n)) for n, stride in zip(view.size, view.stride) if n != 1)
    reach = itertools.accumulate((stride * (n - 1) for stride, n in dims), initial=0)
    return 0 in view.size or all(stride > before for (stride, _), before in zip(dims, reach))


def _text(number: Number) -> str:
    return number.text if isinstance(number, Real) else f"float('{number}')" if type(number) is float else str(number)


def _leaves(value: object) -> list[Any]:
    return [leaf for each in value for leaf in _leaves(each)] if isinstance(value, list) else [value]


def _mapped(value: object, change: Callable[[View], View]) -> Any:
    if isinstance(value, list):
        return [_mapped(each, change) for each in value]
    return change(value) if isinstance(value, View) else value


def _example(value: object) -> tuple[object, ...]:
    """Describe an argument hashably for ``_probe``. The type is included to tell 1 from 1.0."""
    if isinstance(value, View):
        return View, (value.dtype, value.rank)
    if isinstance(value, list):
        return tuple(map(_example, value))
    value = hint(value) if isinstance(value, Polynomial) else value.hint if isinstance(value, Real) else value
    return type(value), value


@functools.lru_cache(maxsize=4096)
def _probe(name: str, args: tuple[object, ...], kwargs: tuple[tuple[str, Any], ...]) -> list[torch.dtype] | None:
    """Return the dtypes that the real operator gives for tensors of one element, or None if it raises."""

    def real(example: tuple[Any, ...]) -> Any:
        if not example or not isinstance(example[0], type):
            return list(map(real, example))
        kind, value = example
        return torch.ones([1] * value[1], dtype=value[0], device="cpu") if kind is View else value

    try:
        results = graphs.resolve(name)(*real(args), **{key: real(value) for key, value in kwargs})
    except Exception:
        return None
    return [each.dtype for each in (results if isinstance(results, tuple) else [results])]
