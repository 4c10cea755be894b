"""Runs ATen operators through the CPU back end alone, for any vector width, with guard pages round each buffer."""

import ctypes
import mmap
import re
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from aotmod.compiler.cpu import memory, scheduling
from aotmod.compiler.graph import portable
from aotmod.plan.constants import encode
from aotmod.plan.ir import Graph, Node, TensorSpec, TensorType
from aotmod.runtime.native import loader, target
from aotmod.runtime.run import driver, graphs
from aotmod.runtime.run.layout import memory_of, span

_LIBC = ctypes.CDLL(None)


def _targets():
    host = target.host()
    dropped = {"host": "^$", "avx512": "bf16|vnni", "avx2": "512|vnni", "baseline": ""}
    found = {
        host._replace(features=tuple(f for f in host.features if not re.search(pattern, f))): name
        for name, pattern in dropped.items()
    }
    return {name: each for each, name in found.items()}


TARGETS = _targets()


def guarded(size, stride, dtype, at_end=True):
    """An empty tensor that touches a page which may not be read, at its end or at its start."""
    count = span(size, stride)
    used, page = max(count, 1) * dtype.itemsize, mmap.PAGESIZE
    length = -(-used // page) * page
    pages = mmap.mmap(-1, length + 2 * page)
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    for start in (0, length + page):
        assert _LIBC.mprotect(ctypes.c_void_p(address + start), ctypes.c_size_t(page), 0) == 0
    flat = torch.frombuffer(pages, dtype=dtype, count=max(count, 1), offset=page + (length - used) * at_end)
    return flat.fill_(torch.nan if dtype.is_floating_point else 1).as_strided(size, stride)


def _moved(tensor, at_end):
    copy = guarded(tensor.shape, tensor.stride(), tensor.dtype, at_end)
    memory_of(copy).copy_(memory_of(tensor))
    return copy


class Recorder(TorchDispatchMode):
    """Makes a typed graph of the operators that run on some tensors."""

    def __init__(self, inputs):
        super().__init__()
        specs = [TensorSpec(str(t.dtype), "cpu", list(t.shape), list(t.stride())) for t in inputs]
        self.graph = Graph([], specs, [], [], assumed=[], types=[])
        self._refs = {id(t): (["ref", index], t) for index, t in enumerate(inputs)}

    def ref(self, value):
        if isinstance(value, (list, tuple)):
            return ["list", *map(self.ref, value)]
        return self._refs[id(value)][0] if torch.is_tensor(value) else encode(value)

    def _type(self, value, base):
        if not torch.is_tensor(value):
            return value and [self._type(part, base) for part in value]
        offset = 0 if base is None else value.storage_offset() - base.storage_offset()
        return TensorType(str(value.dtype), list(value.shape), list(value.stride()), offset)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        node = Node(str(func), list(map(self.ref, args)), {k: self.ref(v) for k, v in (kwargs or {}).items()}, [])
        base = args[0] if graphs.is_view(str(func)) else None
        ref = self.graph.add(node, self._type(result, base))
        if torch.is_tensor(result):
            self._refs[id(result)] = ref, result
        for index, part in enumerate(result if isinstance(result, (tuple, list)) else ()):
            if part is not None:
                picked = self.graph.add(Node("operator:getitem", [ref, index], {}, []), self._type(part, base))
                self._refs[id(part)] = picked, part
        return result


def run(graph, inputs, cpu, at_end=True):
    """The outputs, and the operators that were ATen calls. ``inputs`` begin with the symbols."""
    empty = lambda size, stride, dtype: guarded(size, stride, dtype, at_end)
    with mock.patch.object(memory, "MAX_FRAME", 0), mock.patch.object(loader, "support", None):
        schedule, binary, guards = scheduling.lower(graph, cpu)
        with mock.patch.dict(driver._HELPERS, empty=empty):
            kernels = driver.Driver(schedule, binary, len(graph.hints), "test").kernels()
    call = lambda inputs: kernels([_moved(x, at_end) if torch.is_tensor(x) else x for x in inputs])
    return call(inputs), schedule.aten_calls(), (call, guards)


def natively(function, inputs, cpu, at_end=True):
    """The tensors that a function gives, with no ATen call."""
    with torch.no_grad(), Recorder(inputs) as recorder:
        results = [each for each in pytree.tree_leaves(function(*inputs)) if each is not None]
    recorder.graph.outputs += map(recorder.ref, results)
    outputs, calls, _ = run(recorder.graph, inputs, cpu, at_end)
    assert not calls
    return list(outputs)


def symbolically(function, inputs, cpu):
    """The same, built with each size above 1 as a symbol. Equal sizes share one."""
    sizes = sorted({n for t in inputs for n in t.shape if n > 1})
    name = lambda n: f"s{sizes.index(n)}" if n > 1 else n
    specs = []
    for t in inputs:
        inner = lambda dim, t=t: (name(t.shape[d]) for d in range(t.dim()) if t.stride(d) < t.stride(dim))
        strides = ["*".join(map(str, [1, *inner(dim)])) for dim in range(t.dim())]
        specs.append(TensorSpec(str(t.dtype), "cpu", list(map(name, t.shape)), strides))
    symbols, fakes = portable.fake_inputs(Graph(sizes, specs, [], []), sizes)
    flat = lambda *given: [t for t in pytree.tree_leaves(function(*given[len(sizes) :])) if t is not None]
    with torch.no_grad(), symbols.faking():
        module = portable.fx.make_fx(flat)(*fakes)
    placeholders = module.graph.find_nodes(op="placeholder")[len(sizes) :]
    graph, _ = portable.to_portable(module, symbols.hints, placeholders, portable.fx.outputs_of(module))
    graph.assumed = symbols.conditions(portable.symbol_names(symbols.hints))
    outputs, calls, (call, guards) = run(graph, [*sizes, *inputs], cpu)
    return list(outputs), calls, sizes, call, guards
