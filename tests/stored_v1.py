"""What tests/data/models-v1.* were made from, by the release that wrote format version 1.

Plans recognise code by its bytecode, so the bodies of the classes and of `gate` must never change.
"""

import dataclasses

import torch
import torch.nn.functional as F
from torch import nn

import aotmod


class Mixer(nn.Module):
    """Symbolic sizes, native products and attention, and dropout."""

    def __init__(self):
        super().__init__()
        self.qkv, self.norm = nn.Linear(8, 24), nn.LayerNorm(8)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x + F.dropout(mixed, 0.25, self.training)


@dataclasses.dataclass
class Summary:
    mean: torch.Tensor
    rows: int


class Recorder(nn.Module):
    """Effects: a buffer, an attribute, a dict entry by the layer's index, a list, and an object that it makes."""

    def __init__(self, index):
        super().__init__()
        self.index, self.weight, self.last = index, nn.Parameter(torch.randn(8)), torch.zeros(8)
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x, cache, log):
        with torch.no_grad():
            self.total += x.sum(0)
        cache[self.index] = torch.cat([cache[self.index], x.detach()])
        self.last = x.detach().amax(0)
        log.append(x.detach().sum())
        y = x * self.weight + cache[self.index].mean(0)
        return {"y": y, "first": y[0], "summary": Summary(y.mean(), x.shape[0])}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.recur = nn.Linear(8, 8)

    def step(self, state, x):
        state = (self.recur(state) + x).tanh()
        return state, state * 2

    def forward(self, xs):
        return aotmod.scan(self.step, xs.new_zeros(xs.shape[1:]), xs)[1]


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def gate(x, position):
    """A function, with a custom backward and an int that changes."""
    return Reverse.apply(x).sigmoid() * (position + 1)


class Slotted(nn.Module):
    __slots__ = ("gain",)

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8))

    def forward(self, x):
        return x * self.weight


class Rebuilt(nn.Module):
    """Pickles as a call of its class."""

    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def __reduce__(self):
        return Rebuilt, (self.gain,)

    def forward(self, x):
        return x.cos() * self.gain


class Decorated(nn.Module):
    @aotmod.compile(backend="aten", strict=True)
    def forward(self, x):
        return x.exp()


def models(compiled):
    """Each kind of compiled module, by name, or the same modules left eager."""
    torch.manual_seed(0)
    compile = (lambda m, **options: aotmod.compile(m, strict=True, **options)) if compiled else lambda m, **_: m
    in_place = (lambda m, **options: aotmod.compile_layers(m, strict=True, **options)) if compiled else compile
    return nn.ModuleDict(
        {
            "in_place": in_place(nn.Sequential(Mixer(), Mixer()), dynamic=True),
            "module_list": compile(nn.ModuleList(map(Recorder, range(2))), dynamic=True),
            "twin": compile(Recurrent(), dynamic=True),
            "sequential": compile(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), backend="aten"),
            "module_dict": compile(nn.ModuleDict({"norm": nn.BatchNorm1d(8)}), backend="aten", dynamic=False),
            "slotted": compile(Slotted(), backend="aten"),
            "rebuilt": compile(Rebuilt(3.0), backend="aten"),
            "decorated": Decorated() if compiled else nn.Identity(),
        }
    )


def job(model, gate):
    """Everything that can be observed of three training steps."""
    torch.manual_seed(1)
    cache, log, seen = {0: torch.zeros(2, 8), 1: torch.zeros(2, 8)}, [], []
    for position, length in enumerate((5, 7, 9), 2):
        x = torch.randn(length, 8, requires_grad=True)
        seen += [model.in_place(torch.randn(2, length, 8)), model.twin(torch.randn(length, 3, 8)), gate(x, position)]
        for layer in model.module_list:
            result = layer(x, cache, log)
            seen += [result["y"], result["first"], result["summary"].mean * result["summary"].rows, layer.last]
        seen += [model.sequential(x), model.module_dict["norm"](x[:4]), model.slotted(x), model.rebuilt(x)]
        seen += [model.decorated(x) if isinstance(model.decorated, Decorated) else x.exp()]
    sum(t.square().mean() for t in seen).backward()
    return [*seen, *cache.values(), *log, x.grad, *model.buffers(), *(p.grad for p in model.parameters())]
