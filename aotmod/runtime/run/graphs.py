"""Runs a portable graph as plain ATen calls."""

import base64
import functools
import math
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import torch

from ...plan.builds import Layout
from ...plan.constants import decode
from ...plan.ir import Argument, Graph, Node, TensorSpec, TensorType
from .. import torch_api
from ..source import as_tuple, evaluate, function_source, identifier, number_symbols, run_source
from .layout import copy_exactly, lay_out, span
from .randomness import bernoulli_mask

Kernels = Callable[[list[Any]], Sequence[Any]]  # may empty the list, to free each input after its last use
Values = dict[int, Any]  # by number

PYTHON_MODULES = {"operator": operator, "math": math, "torch": torch}


def resolve(name: str) -> Any:
    """Return the operator with a name like ``aten.mm.default``, or the function with one like ``operator:mul``."""
    if name in _OWN_OPERATORS:
        return _OWN_OPERATORS[name]
    if ":" in name:
        module, function = name.split(":")
        return getattr(PYTHON_MODULES[module], function)
    try:
        return operator.attrgetter(name)(torch.ops)
    except AttributeError:
        torch_api.register_lazy_operators()
        return operator.attrgetter(name)(torch.ops)


def is_users(name: str) -> bool:
    """Tell whether an operator is not torch's own, so that running it may do anything."""
    return "." in name and name.partition(".")[0] not in ("aten", "prims", "prim")


def _is_operator(name: str) -> bool:
    return "." in name and not name.startswith("higher_order.")


@functools.cache
def is_view(name: str) -> bool:
    """Tell whether the result may be in the memory of the first argument."""
    return name in ("lay_out", "aten._unsafe_view.default") or (_is_operator(name) and resolve(name).is_view)


def is_pointwise(name: str) -> bool:
    return _is_operator(name) and torch.Tag.pointwise in resolve(name).tags


def is_random(name: str) -> bool:
    return _is_operator(name) and torch.Tag.nondeterministic_seeded in resolve(name).tags


def returns_nothing(name: str) -> bool:
    return _is_operator(name) and torch_api.returns_nothing(resolve(name))


def dtype_of(spec: TensorSpec | TensorType | Layout) -> torch.dtype:
    return getattr(torch, spec.dtype.removeprefix("torch."))


def layout_of(spec: TensorSpec | TensorType, symbols: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    return [evaluate(n, symbols) for n in spec.size], [evaluate(n, symbols) for n in spec.stride]


def zeros(spec: TensorSpec, symbols: dict[str, int]) -> torch.Tensor:
    size, stride = layout_of(spec, symbols)
    return torch.zeros(span(size, stride), dtype=dtype_of(spec), device=spec.device).as_strided(size, stride)


def encode_tensor(tensor: torch.Tensor) -> list[Argument]:
    raw = bytes(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).tolist())
    layout = ["list", *tensor.shape], ["list", *tensor.stride()]
    return [str(tensor.dtype).removeprefix("torch."), str(tensor.device), *layout, base64.b64encode(raw).decode()]


def decode_tensor(dtype: str, device: str, size: list[int], stride: list[int], data: str) -> torch.Tensor:
    raw = bytearray(base64.b64decode(data))
    with torch.inference_mode(False):
        tensor = torch.empty_strided(size, stride, dtype=getattr(torch, dtype), device=device)
        return tensor.copy_(torch.frombuffer(raw, dtype=tensor.dtype).view(size)) if raw else tensor


def _update_copies(op: object, **kwargs: Any) -> object:
    """Call ``auto_functionalized_v2``, whose offsets were traced on bases with a storage offset of 0."""
    kwargs["_all_bases"] = [copy_exactly(base) if base.storage_offset() else base for base in kwargs["_all_bases"]]
    return torch_api.functional_form()(op, **kwargs)


_OWN_OPERATORS = {
    "higher_order.auto_functionalized_v2": _update_copies,
    "constant": decode_tensor,
    "size": lambda expression, symbols: evaluate(expression, number_symbols(symbols)),
    "lay_out": lay_out,
    "bernoulli_mask": bernoulli_mask,
}


def argument(data: Argument, values: Values | Sequence[object] = ()) -> Any:
    if isinstance(data, list):
        if data[0] == "ref":
            return values[data[1]]
        if data[0] == "list":
            return [argument(item, values) for item in data[1:]]
        if data[0] == "op":
            return resolve(data[1])
    return decode(data)


def references(*arguments: Argument) -> Iterator[int]:
    """Yield the numbers of the values that the arguments refer to."""
    for data in arguments:
        if isinstance(data, list) and data[0] == "ref":
            yield data[1]
        elif isinstance(data, list) and data[0] == "list":
            yield from references(*data[1:])


def operands(node: Node) -> list[int]:
    return list(references(*node.args, *node.kwargs.values()))


def call(node: Node, values: Values | Sequence[Any]) -> Any:
    keywords = {key: argument(value, values) for key, value in node.kwargs.items()}
    return resolve(node.operator)(*(argument(value, values) for value in node.args), **keywords)


def numbered(graph: Graph) -> dict[int, Node]:
    """Return each node by the number of its value."""
    return dict(enumerate(graph.nodes, len(graph.hints) + len(graph.inputs)))


def stemming_from(graph: Graph, sources: Iterable[int]) -> set[int]:
    """Return the sources and all values that depend on them."""
    found = set(sources)
    for index, node in numbered(graph).items():
        if not found.isdisjoint(operands(node)):
            found.add(index)
    return found


def needed_for(graph: Graph, wanted: Iterable[int], known: Container[int] = ()) -> set[int]:
    """Return the wanted values and all that they depend on, as far back as the ``known`` ones."""
    needed = set(wanted)
    for index, node in reversed(numbered(graph).items()):
        needed.update(operands(node) if index in needed and index not in known else ())
    return needed


def compute(
    graph: Graph,
    values: Values,
    wanted: Iterable[int] | None = None,
    run: Callable[[int, Node, Values], object] = lambda _, node, values: call(node, values),
) -> Values:
    """Fill in the missing values, in order: all of them, or those that the ``wanted`` ones need."""
    nodes = numbered(graph)
    for index in sorted((nodes.keys() if wanted is None else needed_for(graph, wanted, values)) - values.keys()):
        values[index] = run(index, nodes[index], values)
    return values


def to_kernels(graph: Graph, title: str) -> Kernels:
    source, namespace = to_source(graph)
    return run_source(source, title, namespace)["kernels"]


def to_source(graph: Graph) -> tuple[str, dict[str, object]]:
    """Return the source of a Python function that runs the graph, and the operators and constants that it names."""
    namespace: dict[str, object] = {}

    def name_of(value: object, stem: str) -> str:
        name = stem if namespace.get(stem, value) is value else f"{stem}_{len(namespace)}"
        namespace[name] = value
        return name

    def text(data: Argument) -> str:
        if not isinstance(data, list):
            return repr(data)
        if data[0] == "list":
            return f"[{', '.join(map(text, data[1:]))}]"
        return f"v{data[1]}" if data[0] == "ref" else name_of(argument(data), "constant")

    first = len(graph.hints) + len(graph.inputs)
    last_use = {used: index for index, node in enumerate(graph.nodes) for used in operands(node)}
    last_use.update(dict.fromkeys(references(*graph.outputs), -1))
    lines = [f"{as_tuple(f'v{i}' for i in range(first))} = inputs", "inputs.clear()"]
    for index, node in enumerate(graph.nodes):
        if node.operator == "constant":
            value = name_of(call(node, ()), "constant")
        else:
            given = [*map(text, node.args), *(f"{_keyword(key)}={text(value)}" for key, value in node.kwargs.items())]
            value = f"{name_of(resolve(node.operator), identifier(node.operator))}({', '.join(given)})"
        lines.append(f"v{first + index} = {value}")
        if done := sorted({used for used in operands(node) if last_use[used] == index}):
            lines.append(f"del {', '.join(f'v{used}' for used in done)}")
    lines.append(f"return {as_tuple(map(text, graph.outputs))}")
    return function_source("kernels(inputs)", lines), namespace


def _keyword(name: str) -> str:
    if not name.isidentifier():
        raise ValueError(f"{name!r} cannot name an operator's argument")
    return name
