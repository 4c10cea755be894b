"""A custom Function whose forward reads the values of tensors."""

import pytest
import torch

import aotmod
from helpers import compile, counts, same_training


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, limit):
        size = x.abs()
        size.mul_(2)
        ctx.scale = 1.0 if size.max() <= limit else 1 / size.max().item()
        return x * ctx.scale + torch.equal(x, x.flip(0))

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.scale, None


class Outer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return Clipped.apply(x + 1, x.new_ones(())) * (2 if x.sum() > 0 else 3)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 5


@pytest.mark.parametrize("function", [lambda x: Clipped.apply(x.sin() * 4, x.new_ones(())).cos(), Outer.apply])
def test_each_branch_is_traced_once(function):
    compiled = compile(lambda x: function(x))
    for values in [0.01, 0.02], [1, 2], [2, 3], [0.03, 0.01], [1, 1], [3, 1]:
        same_training(compiled, function, torch.tensor(values, dtype=torch.float32, requires_grad=True))
    assert counts()[0] <= 3


@pytest.mark.parametrize("effect", [torch.rand_like, lambda x: x.add_(1)])
def test_a_read_after_a_draw_or_an_update_is_refused(effect):
    class Reads(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * effect(x).sum().item()

    with pytest.raises(aotmod.CompileError, match="after a random draw or an update"):
        compile(lambda x: Reads.apply(x * 2), backend="aten")(torch.ones(2))
