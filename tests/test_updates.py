"""An in-place update reaches all that shares its memory, and nothing else."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import aotmod
from helpers import close, compile, counts, lenient, pair


def outcome(function):
    x = torch.arange(1.0, 5.0)
    try:
        return repr((function(x), x))
    except RuntimeError as error:
        return str(error)


@pytest.mark.parametrize(
    "update",
    [
        lambda x: x.expand(2, 4).zero_(),
        lambda x: x.expand(2, 4).mul_(2),
        lambda x: x.expand(2, 4).detach().unbind()[1].fill_(torch.inf).fill_(1),
        lambda x: torch.broadcast_tensors(x, x[:, None])[0].fill_(2),
        lambda x: torch._foreach_zero_([x.expand(2, 4)]),
        lambda x: x.unfold(0, 2, 3).add_(2),
        lambda x: x.as_strided((2, 2), (1, 1))[:, 1].add_(2),
        lambda x: x[1:].add_(x[:-1]),
        lambda x: x.view(2, 2).add_(x.view(2, 2).t()),
        lambda x: x.div_(x[1]),
    ],
    ids=lambda update: f"line{update.__code__.co_firstlineno}",
)
def test_an_update_of_overlapping_memory_runs_eagerly(update):
    compiled = lenient(update)
    with pytest.warns(aotmod.EagerFallbackWarning, match="overlap"):
        assert outcome(compiled) == outcome(update)


def test_an_update_of_an_expanded_input_runs_eagerly():
    x = torch.ones(4)
    with pytest.warns(aotmod.EagerFallbackWarning, match="expanded"):
        lenient(lambda y: y.zero_())(x.expand(2, 4))
    assert not x.any()


def test_updates_that_only_look_alike_are_compiled(backend):
    def update(x):
        repeated, square = x.expand(2, 4), x.view(2, 2)
        x.expand(1, 4).contiguous().fill_(torch.inf).copy_(x.new_ones(4).cumsum(0))
        x[:2] += x[2:]
        square[:, 0] += square[:, 1]
        square[:] += square
        F.channel_shuffle(square[None], 1).zero_()
        x.unsafe_chunk(2)[1].neg_()
        torch.unsafe_split(x, 3)[0].add_(1)
        return repeated.clone().add_(1)

    assert outcome(compile(update, backend=backend)) == outcome(update)
    assert counts() == (1, 1)


@pytest.mark.parametrize("p, training", [(0.5, False), (0.0, True)])
def test_a_dropout_that_drops_nothing_gives_its_input_itself(backend, p, training):
    def residual(x):
        hidden = x * 2
        for drop in (F.dropout, F.dropout1d, F.alpha_dropout, F.feature_alpha_dropout):
            drop(hidden.view(2, 2), p, training).add_(1)
        torch.dropout(x, p, training).mul_(3)
        return hidden

    assert outcome(compile(residual, backend=backend)) == outcome(residual)
    assert counts() == (1, 1)


class Viewing(nn.Module):
    def __init__(self, view):
        super().__init__()
        self.view, self.scale = view, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.view(x)


class Updating(nn.Module):
    def __init__(self, view):
        super().__init__()
        self.layers = nn.ModuleList(Viewing(view) for _ in range(3))

    def forward(self, x):
        x = x * 2
        for layer in self.layers:
            layer(x)[0].fill_(torch.inf).fill_(1)
            x = x.roll(1)
        return x


@pytest.mark.filterwarnings("ignore::aotmod.EagerFallbackWarning")
@pytest.mark.parametrize(
    "view, eager_calls",
    [(lambda x: F.dropout(x, 0.0), 0), (lambda x: x.expand(2, 8), 2), (lambda x: x.unfold(0, 2, 3), 2)],
    ids=["dropout", "expand", "unfold"],
)
def test_an_update_of_a_view_that_a_repeated_child_returns(view, eager_calls):
    compiled, eager = pair(Updating(view), strict=False)
    for _ in range(2):
        close(compiled(torch.arange(8.0)), eager(torch.arange(8.0)))
    assert aotmod.stats().eager_calls == eager_calls
