"""What forward reads is checked on every call, and what it writes is replayed."""

import abc
import builtins
import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import importlib
import importlib.metadata
import os
import sys
import threading
import types
import typing
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import aotmod
from aotmod.tools.copies import walk
from helpers import close, compile, counts

each_hit_path = pytest.mark.parametrize("hit_path", ["native", "guard_cache", "python"], indirect=True)

X = torch.tensor([1.0, 2.0])


def warm(compiled, *inputs):
    """Call it until its caches are full, so that it is they which must see the next change."""
    return [compiled(*inputs) for _ in range(3)][-1]


class Holder(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        vars(self).update(attributes)

    def forward(self, x):
        return self.function(self, x)


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("k", "out")

    def __init__(self, k):
        self.k = k


class AttributeDict(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class OwnDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Renaming(Plain):
    def __getattribute__(self, name):
        return super().__getattribute__("k" if name == "alias" else name)


@dataclasses.dataclass
class Config:
    k: float
    more: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Frozen:
    k: float


def a_class(k):
    return type("Settings", (), {"k": k})


def with_k(target, k):
    target.k = k
    return target


def a_tensor(k):
    return with_k(torch.zeros(1), k)


def an_enum_member(k):
    return with_k(enum.Enum("Mode", "fast").fast, k)


def set_k(o):
    o.k = 5.0


# What the module holds as `o`, how forward reads it, and how it is then changed.
READS = {
    "object": (lambda: Plain(k=2.0), lambda o: o.k, set_k),
    "slots": (lambda: Slotted(2.0), lambda o: o.k, set_k),
    "namespace": (lambda: types.SimpleNamespace(k=2.0), lambda o: o.k, set_k),
    "class": (lambda: a_class(2.0), lambda o: o.k, set_k),
    "class_in_a_tuple": (lambda: (a_class(2.0),), lambda o: o[0].k, lambda o: set_k(o[0])),
    "python_module": (lambda: with_k(types.ModuleType("settings"), 2.0), lambda o: o.k, set_k),
    "function": (lambda: with_k(lambda: 0, 2.0), lambda o: o.k, set_k),
    "thread_local": (lambda: with_k(threading.local(), 2.0), lambda o: o.k, set_k),
    "enum_member": (lambda: an_enum_member(2.0), lambda o: o.k, set_k),
    "tensor_attribute": (lambda: a_tensor(2.0), lambda o: getattr(o, "k", 0), set_k),
    "absent_attribute": (Plain, lambda o: getattr(o, "k", 2.0), set_k),
    "own_getattribute": (lambda: Renaming(k=2.0), lambda o: o.alias, set_k),
    "past_getattribute": (lambda: Plain(k=2.0), lambda o: object.__getattribute__(o, "k"), set_k),
    "copied": (lambda: Plain(k=2.0), lambda o: copy.copy(o).k + copy.deepcopy(o).k, set_k),
    "asdict": (lambda: Config(2.0), lambda o: dataclasses.asdict(o)["k"], set_k),
    "dict_subclass": (lambda: AttributeDict(k=2.0), lambda o: o.k, set_k),
    "dict_order": (lambda: {"a": 2.0, "b": 3.0}, lambda o: next(iter(o.values())), lambda o: o.update(a=o.pop("a"))),
    "dict_key": (dict, lambda o: 2 if "k" in o else 3, lambda o: o.update(k=None)),
    "list_length": (lambda: [0], len, lambda o: o.append(0)),
    "list_end": (lambda: [2.0], lambda o: o[-1], lambda o: o.append(5.0)),
    "container_type": (lambda: Plain(c=[1]), lambda o: 2 if type(o.c) is list else 3, lambda o: setattr(o, "c", (1,))),
    "identity": (lambda: Plain(a=[], b=[]), lambda o: 2 if o.a is o.b else 3, lambda o: setattr(o, "b", o.a)),
    "tuple_identity": (lambda: Plain(a=(X,), b=(X,)), lambda o: 2 if o.a is o.b else 3, lambda o: setattr(o, "b", o.a)),
    "protocol_class": (lambda: types.new_class("Settings", (typing.Protocol,)), lambda o: getattr(o, "k", 2.0), set_k),
    "set_order": (lambda: {8, 0}, lambda o: next(iter(o)) + 1, lambda o: (o.clear(), o.update([0, 8]))),
    "numpy_function": (lambda: Plain(f=np.sin), lambda o: float(o.f(1.0)), lambda o: setattr(o, "f", np.cos)),
    "weak_key": (
        lambda: weakref.WeakKeyDictionary({Plain: 2.0}),
        lambda o: o.get(Plain, 3),
        lambda o: o.update({Frozen: o.pop(Plain)}),
    ),
    "set_member": (lambda: set(range(10_000)), lambda o: 2 if 7 in o else 3, lambda o: o.remove(7)),
    "whole_set": (lambda: {1, 2}, sum, lambda o: o.add(3)),
    "deque": (lambda: collections.deque([2.0]), lambda o: o[0], lambda o: o.appendleft(5.0)),
    "class_dict": (lambda: a_class(2.0), lambda o: o.__dict__["k"], set_k),
    "formatted": (lambda: a_class(2.0), lambda o: float(str.format("{0.k}", o)), set_k),
    "absent_tensor_attribute": (lambda: torch.zeros(1), lambda o: getattr(o, "k", 2.0), set_k),
    "added_special_method": (
        lambda: a_class(2.0)(),
        lambda o: 2 if o else 3,
        lambda o: setattr(type(o), "__len__", lambda _: 0),
    ),
    "abstract_class": (
        lambda: (abc.ABCMeta("A", (), {}), Plain()),
        lambda o: 2 + isinstance(o[1], o[0]),
        lambda o: o[0].register(Plain),
    ),
    "own_hash": (
        lambda: {Frozen(2.0): 2.0},
        lambda o: o.get(Frozen(2.0), 3),
        lambda o: o.update({Frozen(1.0): o.pop(Frozen(2.0))}),
    ),
    "default_argument": (lambda: lambda k=2.0: k, lambda o: o(), lambda o: setattr(o, "__defaults__", (5.0,))),
    "code": (lambda: lambda: 2.0, lambda o: o(), lambda o: setattr(o, "__code__", (lambda: 5.0).__code__)),
    "bound_native": (lambda: {"k": 2.0}.get, lambda o: o("k"), lambda o: o.__self__.update(k=5.0)),
    "array_shape": (lambda: np.zeros((2, 3)), lambda o: o.shape[0], lambda o: o.resize((3, 2))),
    "context_variable": (lambda: contextvars.ContextVar("k", default=2.0), lambda o: o.get(), lambda o: o.set(5.0)),
}


@pytest.mark.parametrize("name", READS)
@each_hit_path
def test_a_change_to_what_was_read_is_seen(name, hit_path):
    make, read, change = READS[name]
    layer = Holder(lambda self, x: x * read(self.o), o=make())
    compiled = compile(layer)
    close(before := warm(compiled, X), layer(X))
    assert counts() == (1, 1)
    change(layer.o)
    close(compiled(X), layer(X))
    assert not torch.equal(before, compiled(X)) and counts()[0] == 2


@each_hit_path
def test_the_environment_is_guarded_through_a_local_import(monkeypatch, hit_path):
    def scaled(x):
        from os import environ

        return x * int(environ.get("AOTMOD_TEST_SCALE", "2"))

    compiled = compile(scaled)
    close(warm(compiled, X), X * 2)
    monkeypatch.setitem(os.environ, "AOTMOD_TEST_SCALE", "3")
    close(compiled(X), X * 3)
    assert counts() == (2, 2)


def in_autocast(x):
    with torch.autocast("cpu"):
        return x[None] @ x[:, None]


def attend(x):
    q = (x[:, None] * torch.arange(16)).sin().bfloat16()[None, None]
    return nn.functional.scaled_dot_product_attention(q, q, q)


def toggled(setter, value, before):
    return lambda patch, undo: (undo(lambda: setter(before)), setter(value))


# What forward does, and a change to the process.
SETTINGS = {
    "builtins": (
        lambda x: x * abs(-2),
        lambda patch, _: patch.setattr(builtins, "abs", lambda n: max(n, -n) + (n == -2)),
    ),
    "imported": (
        lambda x: x * importlib.import_module(__name__).SHIFT,
        lambda patch, _: patch.setitem(globals(), "SHIFT", 3.0),
    ),
    "tensor_method": (
        lambda x: x.erf(),
        lambda patch, _: patch.setattr(torch.Tensor, "erf", torch.Tensor.neg, raising=False),
    ),
    "autocast_dtype": (
        in_autocast,
        toggled(functools.partial(torch.set_autocast_dtype, "cpu"), torch.float16, torch.bfloat16),
    ),
    "precision": (
        lambda x: x * len(torch.get_float32_matmul_precision()),
        toggled(torch.set_float32_matmul_precision, "high", "highest"),
    ),
    "recursion_limit": (
        lambda x: x * sys.getrecursionlimit(),
        toggled(sys.setrecursionlimit, 4321, sys.getrecursionlimit()),
    ),
    "cudnn_attention": (attend, toggled(torch.backends.cuda.enable_cudnn_sdp, False, True)),
    "attention_sums": (attend, toggled(torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp, True, False)),
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("hit_path", ["python"], indirect=True)  # the only one that "aten" has
def test_a_change_to_the_process_is_seen(name, monkeypatch, request, hit_path):
    function, change = SETTINGS[name]
    compiled = compile(function, backend="aten")
    close(warm(compiled, X), function(X))
    change(monkeypatch, request.addfinalizer)
    close(compiled(X), function(X))
    assert counts()[0] == 2


@each_hit_path
def test_the_rank_is_guarded(hit_path):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    compiled = compile(lambda x: x[torch.distributed.get_rank()] * 1)
    for rank in range(2):
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2)
        try:
            assert warm(compiled, X) == X[rank]
        finally:
            torch.distributed.destroy_process_group()
    assert counts()[0] == 2


def test_a_setting_that_forward_changes_is_put_back_when_the_trace_fails():
    def failing(x):
        with torch.no_grad(), torch.autocast("cpu"), nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return x.data_ptr()

    with pytest.raises(aotmod.CompileError, match="reads a tensor's memory"):
        compile(failing)(X)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu") and torch.backends.cuda.flash_sdp_enabled()


@each_hit_path
def test_what_an_lru_cache_remembers_is_guarded(hit_path):
    source = [2.0]
    remembered = functools.lru_cache(lambda cls, n, unit: source[0])
    compiled = compile(lambda x: x * remembered(Plain, 1, unit="m"))
    close(warm(compiled, X), X * 2)
    source[0] = 3.0
    close(compiled(X), X * 2)
    remembered.cache_clear()
    close(compiled(X), X * 3)
    assert counts() == (2, 2)


@each_hit_path
def test_a_changing_int_still_matches_int(hit_path):
    def pick(x, value):
        match value:
            case int():
                return x * value
        return -x

    compiled = compile(pick)
    for value in (1, 2, 3):
        close(warm(compiled, X, value), X * value)
    assert counts() == (2, 2)


def set_out(o, x):
    o.out = x * 2


def rotate(o, x):
    o.append(x * o.pop(0))


def cycle(o, x):
    o.child = Plain(parent=o, values=[x + 1])
    o.child.me = o.child


WRITES = {
    "attribute": (Plain, set_out),
    "slot": (lambda: Slotted(1), set_out),
    "namespace": (types.SimpleNamespace, set_out),
    "dict_subclass": (AttributeDict, set_out),
    "own_dict": (OwnDict, set_out),
    "thread_local": (threading.local, set_out),
    "deleted": (lambda: Plain(k=1), lambda o, x: delattr(o, "k") if hasattr(o, "k") else set_k(o)),
    "counter": (lambda: {"n": 0}, lambda o, x: o.update(n=o["n"] + 1)),
    "popped": (lambda: {"k": 1}, lambda o, x: o.setdefault("k", x + bool(o)) if o.pop("k", None) is None else bool(o)),
    "defaultdict": (lambda: collections.defaultdict(list), lambda o, x: o["seen"].append(x + 1)),
    "appended": (list, lambda o, x: o.append(x + 1) or o[-1]),
    "rotated": (lambda: [1.0, 2.0], rotate),
    "deque": (lambda: collections.deque(maxlen=2), lambda o, x: o.append(x + 1)),
    "set": (set, lambda o, x: o.add(len(o))),
    "new_objects": (Plain, cycle),
}


def snapshot(value):
    extra = vars(value) if isinstance(value, threading.local) else sorted(value) if isinstance(value, set) else None
    return [
        (path, leaf.tolist() if isinstance(leaf, torch.Tensor) else leaf) for path, leaf in walk((value, extra), "", {})
    ]


@pytest.mark.parametrize("name", WRITES)
def test_writes_are_replayed_and_tracing_leaves_no_mark(name, hit_path):
    """The inline cache serves no plan that has effects, so there are two hit paths."""
    make, write = WRITES[name]

    def run(o, x):
        return write(o, x), x + 1

    ours, theirs = make(), make()
    compiled = compile(run, example_inputs=(ours, X))
    for step in range(4):
        assert snapshot(ours) == snapshot(theirs)
        assert snapshot(compiled(ours, X + step)) == snapshot(run(theirs, X + step))
    assert counts()[1] > 0


def test_layers_that_differ_only_in_their_slot_share_one_trace(hit_path):
    def update(self, x):
        self.cache[self.index] = self.cache[self.index] + x
        return x * 2

    cache = [torch.zeros(2) for _ in range(50)]
    layers = [compile(Holder(update, cache=cache, index=index)) for index in range(50)]
    for index, layer in enumerate(layers):
        layer(X * index)
    close(cache, [X * index for index in range(50)])
    assert counts() == (1, 1) and len(aotmod.explain(layers[0], guards=True).variants[0].guards) < 50


def test_a_huge_cyclic_graph_costs_only_what_is_read():
    nodes = [Plain(k=2.0, array=bytearray(1)) for _ in range(100_000)]
    for node in nodes:
        node.everything = nodes
    compiled = compile(lambda node, x: x * node.everything[5].everything[7].k)
    close(compiled(nodes[0], X), X * 2)
    assert counts() == (1, 1) and len(aotmod.explain(compiled, guards=True).variants[0].guards) < 50


@pytest.mark.parametrize("text", ["a'] or 1/0 or ['", '"""\nraise SystemExit', "{0} s0 \\", "class", "größe 名"])
def test_a_users_text_never_becomes_code(text, hit_path):
    def run(o, x, **named):
        setattr(o, text, {text: x * getattr(o, text) + named[text]})
        return text

    run.__qualname__, o = text, Plain(**{text: 2.0})
    assert compile(run)(o, X, **{text: X}) == text
    close(getattr(o, text)[text], X * 3)
    assert counts() == (1, 1)


SHIFT = 0.0


class Stateful(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.proj, self.norm, self.act = nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Tanh()
        self.config, self.history, self.calls = {"scales": [1.0]}, [], 0

    def forward(self, x):
        self.calls += 1
        h = self.act(self.norm(self.proj(x))) * self.config["scales"][-1] * self.gain + SHIFT
        self.history.append(h.detach())
        return h


CHANGES = [
    lambda m, v: m.config["scales"].append(v),
    lambda m, v: setattr(m, "config", {"scales": [v]}),
    lambda m, v: setattr(m, "gain", v),
    lambda m, v: setattr(Stateful, "gain", v),
    lambda m, v: globals().update(SHIFT=v),
    lambda m, v: setattr(m, "act", nn.LeakyReLU(v)),
    lambda m, v: setattr(m.proj, "weight", nn.Parameter(torch.full((2, 2), v) + torch.eye(2))),
    lambda m, v: setattr(m.proj, "bias", None),
    lambda m, v: m.norm.train(v > 1),
    lambda m, v: m.proj.weight.data.mul_(v),
    lambda m, v: m.proj.requires_grad_(v > 1),
    lambda m, v: m.act.register_forward_hook(lambda module, args, out: out + v),
    lambda m, v: m.history.clear(),
]


@pytest.mark.usefixtures("hit_path")
@settings(max_examples=8)
@given(st.lists(st.tuples(st.sampled_from(CHANGES), st.sampled_from([0.5, 2.0])), min_size=4, max_size=6))
def test_random_changes_between_calls_always_agree_with_eager(changes):
    eager = Stateful()
    compiled = compile(copy.deepcopy(eager))
    try:
        for change, value in changes:
            change(eager, value), change(compiled, value)
            x = torch.randn(6, 2)
            close(*([m(x), m.calls, m.history, list(m.buffers())] for m in (compiled, eager)), 1e-3)
    finally:
        Stateful.gain, globals()["SHIFT"] = 1.0, 0.0
    assert counts()[1] > 0


def test_a_partial_and_a_bound_method_may_be_copied_and_returned():
    layer, x = nn.Linear(2, 2), torch.randn(2)

    def function(x):
        shifted = functools.partial(torch.add, x * 2, alpha=3)
        return shifted, shifted, copy.copy(shifted), layer.forward

    first, second, copied, method = compile(function, backend="aten")(x)
    close([first(x), copied(x), method(x)], [x * 5, x * 5, layer(x)])
    assert first is second and copied is not first and counts() == (1, 1)


def test_a_new_tensor_may_be_copied_deeply_and_a_read_only_view_returned():
    def function(x):
        entries = {"copy": copy.deepcopy(y := x * 2), "version": importlib.metadata.version("pytest")}
        view, entries["original"] = types.MappingProxyType(entries), y.add_(1)
        return view

    got, wanted = compile(function, backend="aten")(x := torch.randn(2)), function(x)
    close([got["copy"], got["original"]], [wanted["copy"], wanted["original"]])
    assert type(got) is type(wanted) and got["version"] == pytest.__version__ and counts() == (1, 1)


@pytest.mark.parametrize("view", [lambda y: y, lambda y: y[1:], torch.detach])
@pytest.mark.filterwarnings("ignore::aotmod.EagerFallbackWarning")
def test_deep_copies_share_memory_as_their_originals_do(view):
    def function(x):
        first, second = copy.deepcopy([y := x * 2, view(y)])
        return first.add_(1), second

    close(aotmod.compile(function, backend="aten")(x := torch.randn(3)), function(x))
