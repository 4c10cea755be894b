"""A loop that cannot be rolled, and will pass a limit, is refused after a small part of it has been traced."""

import pytest
import torch
from torch import nn

import aotmod
from aotmod.compiler.trace.state import recording
from aotmod.compiler.trace.state.recording import Recording
from helpers import close, lenient

LAYERS = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(4)))


def stacking_a_generator(rows):
    return torch.stack(tuple(row * 2 for row in rows))


def splitting(rows):
    return torch.stack(rows.split(2))


def reading_each_row(rows):
    return torch.tensor([rows[t].sum().item() for t in range(len(rows))])


def over_a_list(rows):
    x = rows[0]
    for factor in [1.0] * 3000:
        x = sum([x * factor / 8] * 8) if x.isfinite().all() else x
    return x


class Reading(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        for _ in range(900):
            x = x.sin() if x.isfinite().all() else x
        return x


def in_a_custom_function(rows):
    return Reading.apply(rows[0])


def only_computing(rows):
    total = 0
    for number in range(1_000_000):
        total += number % 7
    return rows * total


def calling_layers(rows):
    x, calls = rows[0], 0
    for _ in range(2500):
        x, calls = LAYERS(x), calls + 1
    return x


def growing_until_a_value(rows):
    x, seen = rows[0] * 0, []
    while x.sum() < 1500:
        x = sum([x / 8] * 8) + 1
        seen += "ab"
    return x


LOOPS = [stacking_a_generator, splitting, reading_each_row, over_a_list, only_computing, calling_layers]
LOOPS += [growing_until_a_value, in_a_custom_function]


@pytest.mark.parametrize("function", LOOPS)
@torch.no_grad()
def test_a_loop_past_a_limit_is_refused_early(function, monkeypatch):
    efforts, release = [], Recording.release
    note = lambda r: efforts.append(r.operators + len(r.segments.list) + r.frames.instructions // 100) or release(r)
    monkeypatch.setattr(Recording, "release", note)
    monkeypatch.setattr(recording, "MAX_SEGMENTS", 2000)
    rows = torch.randn(5000, 2)
    with pytest.warns(
        aotmod.EagerFallbackWarning, match="past its limit|too long to unroll|calls its layers|too often"
    ):
        close(lenient(function, backend="aten")(rows), function(rows))
    assert sum(efforts) < 5000
