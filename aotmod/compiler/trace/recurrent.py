"""``nn.LSTM``, ``nn.GRU`` and ``nn.RNN`` as loops. The products with the input are taken for all steps at once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ..python import protocols
from . import operators, scan
from .recording import Recording
from .tape import Tensors


def _lstm(h: torch.Tensor, c: torch.Tensor, driven: torch.Tensor, weight: torch.Tensor, *projection: Any) -> Tensors:
    into, forget, new, out = (driven + F.linear(h, weight)).chunk(4, 1)
    c = forget.sigmoid() * c + into.sigmoid() * new.tanh()
    h = F.linear(out.sigmoid() * c.tanh(), *projection) if projection else out.sigmoid() * c.tanh()
    return [h, c, h]


def _gru(h: torch.Tensor, driven: torch.Tensor, weight: torch.Tensor, *bias: torch.Tensor) -> Tensors:
    (reset, keep, new), (own_reset, own_keep, own_new) = driven.chunk(3, 1), F.linear(h, weight, *bias).chunk(3, 1)
    new = (new + (reset + own_reset).sigmoid() * own_new).tanh()
    return [(h - new) * (keep + own_keep).sigmoid() + new] * 2


def _plain(activation: Any, h: torch.Tensor, driven: torch.Tensor, weight: torch.Tensor) -> Tensors:
    return [activation(driven + F.linear(h, weight))] * 2


_STEPS: dict[Any, Callable[..., Tensors]] = {
    torch.lstm: _lstm,
    torch.gru: _gru,
    torch.rnn_tanh: functools.partial(_plain, torch.tanh),
    torch.rnn_relu: functools.partial(_plain, torch.relu),
}


def _layers(function: Any, r: Recording, /, *args: Any, **kwargs: Any) -> Any:
    operate = functools.partial(operators.operate, r)
    is_packed = len(args) != 9 or type(args[3]) is not bool
    if is_packed or r.tapes[1:] or not args[0].is_cpu or torch.is_autocast_enabled("cpu") or args[0].numel() == 0:
        return operate(function, *args, **kwargs)
    if not r.choices.changing and r.shapes.history.dynamic is not False:  # the next sequence will have another length
        r.choices.changing = True
        r.restart()
    x, initial, weights = args[0], args[1], list(protocols.iterate(r.m, args[2]))
    has_biases, depth, dropout, training, both_ways, batch_first = map(r.m.host.fix, args[3:])
    initial = list(protocols.iterate(r.m, initial)) if function is torch.lstm else [initial]
    ways, finals = 1 + both_ways, []
    width = len(weights) // (depth * ways)
    x = operate(torch.transpose, x, 0, 1) if batch_first else x
    for layer in range(depth):
        x, outputs = operate(F.dropout, x, dropout, training and layer > 0), []
        for place in range(layer * ways, (layer + 1) * ways):
            weight, own_weight, *rest = weights[place * width : (place + 1) * width]
            biases, shared = rest[: 2 * has_biases], [own_weight, *rest[2 * has_biases :]]
            if biases and function is torch.gru:
                shared.append(biases.pop())
            driven = operate(
                F.linear,
                x,
                weight,
                *[functools.reduce(functools.partial(operate, torch.add), biases)] if biases else (),
            )
            carry = [operate(torch.select, state, 0, place) for state in initial]
            *last, output = scan.loop(r, _STEPS[function], carry, [driven], shared, reverse=bool(place % ways))
            finals.append(last)
            outputs.append(output)
        x = operate(torch.cat, outputs, 2) if both_ways else outputs[0]
    return operate(torch.transpose, x, 0, 1) if batch_first else x, *(
        operate(torch.stack, states) for states in zip(*finals)
    )


MODELS = {id(function): functools.partial(_layers, function) for function in _STEPS}
