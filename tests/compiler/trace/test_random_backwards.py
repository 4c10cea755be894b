"""Small programs with several outputs, stored activations, errors, updates and dropout differ from eager in nothing.

AOTMOD_TEST_PROGRAMS sets how many are tried.
"""

import copy
import os
import random
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import aotmod
from helpers import close

EXPRESSIONS = [
    *("self.first({a})", "self.second({a})", "self.third({a})", "{a}.tanh()", "{a}.sin()", "{a} + {b}", "{a} * {b}"),
    *("{a}.detach()", "{a} + {b}.detach()", "torch.zeros_like({a}) + {b}", "{a} * 0.5", "-{a}", "{a}.t()"),
    *("{a}.view_as({a})", "{a}[:1].expand(3, 3)", "F.dropout({a}, 0.3)", "{a} + torch.rand(3)", "self.norm({a})"),
    *("{a} + self.table(ids)", "{a}[ids]", "({a} + 1).relu_()", "{a} * self.count", "self.hooked({a})"),
    "{a}.cos() if {b}.sum() > 0.1 else {b}.exp()",  # not 0, which is the sum of a batch norm
]
STATEMENTS = [
    *("self.kept['{new}'] = {a}", "self.count.add_(1)", "self.log.append('{new}')", "F.dropout({a})", "{a}[ids]"),
    "self.slots[ids] = {a}.detach()",
    "{a}, {b} = self.cell({a}, ({b}, {a}))",
    "for block in self.blocks:\n    {a}, {b} = block({a}, {b})",
    "{new} = {a} + 1\n{new}[0] = {b}[1]\n{a} = {new}",
    "rows = []\nfor row in {b}.repeat(12, 1):\n    {a} = ({a} + row).tanh()\n    rows.append({a})\n"
    "{b} = torch.stack(rows)[-3:, 0]",
]
BLOCKS = ["h, h.tanh()", "h.tanh(), b", "h.sin(), self.norm(b)", "h + b.detach(), b * 2", "h[:, :], F.dropout(h) * b"]
# Where it catches an error, and where eager would refuse a backward.
EXCUSES = re.compile(r"failed in its kernels|\(IndexError|modified by an inplace")


def statements(rng, names, count, nested=False):
    for _ in range(count):
        fields = {"a": rng.choice(names[-4:]), "b": rng.choice(names), "new": f"v{len(names)}"}
        if (kind := rng.random()) < 0.1 and not nested:
            inner = [f"    {line}" for line in statements(rng, list(names), 2, True)]
            yield from ["try:", *inner, "    {a} = {a} + self.table(ids)".format(**fields)]
            yield rng.choice(["except IndexError:", "finally:"])
            yield from (f"    {line}" for line in statements(rng, list(names), 2, True))
        elif kind < 0.35:
            yield from rng.choice(STATEMENTS).format(**fields).splitlines()
        else:
            yield f"{fields['new']} = {rng.choice(EXPRESSIONS).format(**fields)}"
            names.append(fields["new"])


def function_of(name, lines):
    scope = {"torch": torch, "F": F}
    exec("\n    ".join([f"def {name}:", *lines]), scope)
    return scope["forward"]


def make_model(rng):
    names = ["x", "y"]
    lines = list(statements(rng, names, rng.randint(2, 8)))
    lines.append(f"return [{', '.join(rng.sample(names[-5:], min(len(names), rng.randint(1, 3))))}]")
    block = function_of("forward(self, a, b)", ["h = self.linear(a)", f"return {rng.choice(BLOCKS)}"])
    block = type("Block", (nn.Module,), {"forward": block})
    model = type("Model", (nn.Module,), {"forward": function_of("forward(self, x, y, ids)", lines)})()
    model.first, model.second, model.third, model.hooked = (nn.Linear(3, 3) for _ in range(4))
    model.norm, model.table, model.cell = nn.BatchNorm1d(3, eps=0.1), nn.Embedding(3, 3), nn.LSTMCell(3, 3)
    model.blocks, model.kept, model.log = nn.ModuleList(block() for _ in range(2)), {}, []
    for each in model.blocks:
        each.linear, each.norm = nn.Linear(3, 3), nn.BatchNorm1d(3, eps=0.1)
    model.register_buffer("count", torch.ones(()))
    model.register_buffer("slots", torch.zeros(3, 3))
    return model.double(), "\n".join(lines)


def differentiate(rng, visible, leaves, seen):
    """Some backwards, each from a few of the tensors. They end at the first that is refused."""
    for index, tensor in enumerate(visible):
        if (kind := rng.random()) < 0.3:
            tensor.register_hook(lambda gradient, index=index: None if gradient is None else gradient * (2 + index))
        elif kind < 0.6:
            tensor.retain_grad()
    for _ in range(3 if visible else 0):
        loss = sum(tensor.sin().sum() for tensor in rng.sample(visible, rng.randint(1, min(2, len(visible)))))
        try:
            if rng.random() < 0.3:
                seen.append(torch.autograd.grad(loss, [*visible, *leaves], retain_graph=True, allow_unused=True))
            else:
                loss.backward(retain_graph=rng.random() < 0.4)
        except RuntimeError as error:
            return seen.append(["second time" in str(error)])
        seen.append(
            [None if t.grad is None else t.grad.clone() for t in (*visible, *leaves) if t.is_leaf or t.retains_grad]
        )


def play(model, call, seed):
    rng, seen = random.Random(seed), []
    model.hooked.register_forward_hook(lambda module, args, out: model.kept.update(hooked=out))
    torch.manual_seed(seed)
    for last in (1, rng.choice([2, 7]), 0):
        x, leaf = (torch.randn(3, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
        y = leaf.exp()
        model.zero_grad(), model.kept.clear(), model.log.clear()
        try:
            outputs = call(x, y, torch.tensor([2 - last % 3, (3 - last) % 3, last]))
        except IndexError:
            outputs = []
        tensors = [*outputs, *model.kept.values(), y]
        seen += [[t.detach().clone() for t in (*tensors, *model.buffers())], [t.requires_grad for t in tensors]]
        seen += [[int(name[1:]) for name in model.log], torch.rand(1)]
        differentiate(rng, [t for t in tensors if t.requires_grad], [x, leaf, *model.parameters()], seen)
    return seen


@pytest.mark.parametrize("seed", sorted({1555, *range(int(os.environ.get("AOTMOD_TEST_PROGRAMS", 40)))}))
def test_a_program_is_eagers_to_its_caller(seed):
    eager, source = make_model(random.Random(seed))
    model = copy.deepcopy(eager)
    compiled = aotmod.compile(model, backend="aten" if seed % 4 else "auto")
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", aotmod.EagerFallbackWarning)
        got = play(model, compiled, seed)
    print(source)
    close(got, play(eager, eager, seed), 1e-7)
    causes = [str(each.message) for each in warned if each.category is aotmod.EagerFallbackWarning]
    assert not [cause for cause in causes if not EXCUSES.search(cause)]
