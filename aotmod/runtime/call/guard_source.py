"""Writes a plan's guards as Python."""

import collections
import keyword
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ...plan import paths
from ...plan.constants import MISSING, decode
from ...plan.ir import Argument
from ...plan.plans import Plan, SymbolSource
from .. import torch_api
from ..source import as_tuple, identifier
from .read_walker import KINDS
from .thread_state import CURRENT_GPU


class _Names(dict[int, str]):
    """Maps the number of a read to its variable in the source, which is named at its first use."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(enumerate(paths.ROOTS))
        self._reads = plan.reads

    def __missing__(self, index: int) -> str:
        stem = identifier(paths.label(self._reads, index).removeprefix("self."))
        self[index] = f"{stem if stem[:1].isalpha() and not keyword.iskeyword(stem) else 'v' + stem}_{index}"
        return self[index]


class GuardWriter:
    """Names the plan's reads, and collects in ``namespace`` the constants that the source refers to."""

    def __init__(self, plan: Plan, namespace: dict[str, Any]) -> None:
        self.plan, self.namespace, self.names = plan, namespace, _Names(plan)
        namespace.update({f"{name}_type": kind for name, kind in KINDS.items()})

    def constant(self, encoded: Argument) -> str:
        value = decode(encoded)
        if not isinstance(encoded, list) or value is MISSING:
            return repr(value)
        name = f"constant{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def reads(self, indices: Iterable[int], miss: str) -> Iterator[str]:
        for index in indices:
            read, name = self.plan.reads[index], self.names[index]
            if (read.parent, read.accessor) == (paths.ARGS, "len"):  # unpacking checks the length too
                taken = {r.arg: self.names[i] for i, r in enumerate(self.plan.reads) if r.parent == paths.ARGS}
                yield f"{as_tuple(taken.get(position, '_') for position in range(read.expect))} = args"
                continue
            if (read.parent, read.accessor, read.expect) == (paths.KWARGS, "keys", ["tuple"]):
                yield f"if kwargs: {miss}"
                continue
            if read.accessor not in paths.ROOTS and read.parent != paths.ARGS:
                key = self.names[read.arg] if read.accessor in paths.KEYED_BY_READ else self.constant(read.arg)
                yield f"{name} = {paths.ACCESSORS[read.accessor].source.format(self.names[read.parent], key)}"
            if read.guard:
                yield f"if {self._failure(index)}: {miss}"

    def _failure(self, index: int) -> str:
        """Return the condition under which a read fails its guard. ``passes`` in read_walker.py must agree."""
        read, name = self.plan.reads[index], self.names[index]
        if read.guard == "same":
            return f"{name} is not {self.names[read.expect]}"
        if read.guard == "present":
            return f"{name} is MISSING"
        if read.guard == "tensor":  # on a nested tensor, Dynamo's TensorGuards would abort the process
            return f"{name}.is_nested"
        if read.guard == "kind":
            return f"type({name}) is not {identifier(read.expect)}_type"
        if read.guard == "pin":
            self.namespace[f"pin{index}"] = object()
            return f"{name} is not pin{index} and not admit_pin('pin{index}', {name}, {read.expect!r})"
        if read.guard != "const":
            raise ValueError(f"unknown kind of guard {read.guard!r}")
        value, constant = decode(read.expect), self.constant(read.expect)
        is_singleton = value is None or value is MISSING or type(value) is bool
        if is_singleton or isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
            return f"{name} is not {constant}"
        if read.accessor == "len" or (read.accessor == "keys" and all(type(key) is str for key in value)):
            return f"{name} != {constant}"
        if type(value) in (int, str, bytes) or (type(value) is float and value and value == value):
            return f"type({name}) is not {type(value).__name__} or {name} != {constant}"
        return f"differs({name}, {read.expect!r})"

    def distinct(self, groups: Iterable[list[int]], miss: str) -> Iterator[str]:
        for group in groups:
            names = [self.names[index] for index in group]
            if len(names) == 2:
                yield f"if {names[0]} is {names[1]}: {miss}"
            else:
                yield f"if len(set(map(id, {as_tuple(names)}))) < {len(names)}: {miss}"

    def state(self) -> Iterator[str]:
        modes = "not admit_state()" if self.plan.state["default device"] else "function_mode_count()"
        yield f"if {modes} or {torch_api.IN_FORWARD_AD} or not (state_unchanged() or admit_state()): return MISS"
        if not self.plan.tensors:  # otherwise TensorGuards covers this
            yield "if dispatch_mode_count() or not admit_state(): return MISS"

    def tensors(self) -> Iterator[str]:
        plan = self.plan
        names = [self.names[tensor.read] for tensor in plan.tensors]
        if names:
            yield f"if not (tensors_match({', '.join(names)}) or admit_tensors({', '.join(names)})): return MISS"
        for symbol, (index, source, dim) in plan.symbols.items():
            yield f"{symbol} = {self.names[index]}" + ("" if source == "value" else f".{source}({dim})")
        layouts = collections.defaultdict(list)  # all layers of a KV cache share one layout
        for tensor in plan.tensors:
            layouts[tuple(tensor.spec.size), tuple(tensor.spec.stride)].append(tensor.read)
        for (size, stride), reads in layouts.items():
            name = self.names[reads[0]]
            if reads[1:] and any(isinstance(n, str) for n in size + stride):
                yield f"if not alike({', '.join(self.names[read] for read in reads)}): return MISS"
            own = [plan.symbols.get(str(n)) == SymbolSource(reads[0], "size", dim) for dim, n in enumerate(size)]
            if any(isinstance(n, str) and not defined_here for n, defined_here in zip(size, own)):
                yield f"if {name}.shape != {as_tuple(size)}: return MISS"
            dims = [dim for dim, n in enumerate(stride) if isinstance(n, str) and size[dim] != 1]
            if dims:  # the stride of a dimension of size 1 means nothing
                yield f"if {' or '.join(f'{name}.stride({dim}) != {stride[dim]}' for dim in dims)}: return MISS"
        for number, scalar in enumerate(plan.scalars):
            yield f"n{number} = {self.names[scalar] if isinstance(scalar, int) else scalar}"
        if plan.conditions:
            yield f"if not ({' and '.join(f'({condition})' for condition in plan.conditions)}): return MISS"
        if CURRENT_GPU in plan.state:
            yield f"if current_gpu() != {plan.state[CURRENT_GPU]:d}: return MISS"
        if plan.mutated or plan.copied:
            written = dict.fromkeys(self.names[index] for index in (*plan.mutated, *plan.copied))
            others = as_tuple(name for name, t in zip(names, plan.tensors) if name not in written and not t.wrapper)
            yield f"if {'not ' if plan.overlapping else ''}overlap({as_tuple(written)}, {others}): return MISS"
