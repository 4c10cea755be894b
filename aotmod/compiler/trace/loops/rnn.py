"""Traces ``nn.LSTM``, ``nn.GRU`` and ``nn.RNN``.

On the CPU they become loops, for a ``PackedSequence`` too, and the products with the input are taken for all steps at
once. On a GPU they are eager operators between two segments, and run cuDNN's kernels.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ...python import protocols
from ...torch_api import callees, fakes
from ..data_dependent import eager_ops
from ..ops import operators, rnn_cells
from ..state import settings
from ..state.recording import Recording
from ..state.tape import Tensors, tensors_in
from . import packed, scan_tracing


def _on_gpu(r: Recording, function: Callable[..., Tensors], args: tuple[Any, ...], is_packed: bool) -> object:
    x, (initial, weights, _, depth, dropout, training, both_ways) = args[0], args[2:9] if is_packed else args[1:8]
    states = list(tensors_in(initial))
    sizes = [[*x.shape[:-1], states[0].shape[-1] * (1 + both_ways)], *(state.shape for state in states)]
    orders = [[1, 0, 2] if args[-1] and not is_packed else None, *[None] * len(states)]  # cuDNN puts time first
    settings.ask(r, callees.native("_get_cudnn_enabled"))  # which decides the dtypes under autocast
    dtypes = _result_dtypes(function, x, states, weights[0])
    templates = [r.symbols.dense(*layout, x.device) for layout in zip(sizes, orders, dtypes)]
    for template in templates:
        template.requires_grad_(torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(args)))
    return tuple(eager_ops.as_in_eager(r, function, args, templates, draws=bool(training and dropout and depth > 1)))


def _result_dtypes(function: Any, x: torch.Tensor, states: Tensors, weight: torch.Tensor) -> list[torch.dtype]:
    """Under autocast the dtypes depend on the kernels that torch picks, so run a real layer of one unit to see."""
    if not torch.is_autocast_enabled(x.device.type):
        return [x.dtype] * (1 + len(states))
    zeros = lambda like, *size: torch.zeros(size, dtype=like.dtype, device=like.device)
    with fakes.without_modes(), torch.no_grad():
        initial = [zeros(state, 1, 1, 1) for state in states]
        weights = [zeros(weight, {torch.lstm: 4, torch.gru: 3}.get(function, 1), 1)] * 2
        given = zeros(x, 1, 1, 1), initial if function is torch.lstm else initial[0], weights
        return [result.dtype for result in function(*given, False, 1, 0.0, False, False, False)]


def _layers(function: Any, r: Recording, /, *args: Any, **kwargs: Any) -> Any:
    is_packed = len(args) != 9 or type(args[3]) is not bool
    if len(args) == 9 and not args[0].is_cpu and not r.autograd.checkpoints:
        if r.is_regional:
            r.refuse("calls a recurrent layer on a GPU")  # so that the child is inlined
        if r.can_link():
            return _on_gpu(r, function, operators.operand(r, args), is_packed)
    if len(args) != 9 or r.is_nested or not args[0].is_cpu or torch.is_autocast_enabled("cpu") or args[0].numel() == 0:
        return r.operate(function, *args, **kwargs)
    if not r.choices.changing and r.shapes.history.dynamic is not False:  # the next sequence will have another length
        r.choices.changing = True
        r.restart()
    x, initial, weights, *options = (args[0], *args[2:], False) if is_packed else args
    has_biases, depth, dropout, training, both_ways, batch_first = map(r.vm.host.specialise, options)
    initial = list(protocols.iterate(r.vm, initial)) if function is torch.lstm else [initial]
    weights = list(protocols.iterate(r.vm, weights))
    ways, finals = 1 + both_ways, []
    step, width = rnn_cells.STEPS[function], len(weights) // (depth * ways)
    x = r.operate(torch.transpose, x, 0, 1) if batch_first else x
    if is_packed:
        mask = r.operate(packed.running, args[1], initial[0].shape[1], args[0].device)
        step = functools.partial(packed.masked_step, step, len(initial))
    for layer in range(depth):
        x, outputs = r.operate(F.dropout, x, dropout, training and layer > 0), []
        for place in range(layer * ways, (layer + 1) * ways):
            weight, own_weight, *rest = weights[place * width : (place + 1) * width]
            biases, shared = (rest[:2], [own_weight, *rest[2:]]) if has_biases else ([], [own_weight, *rest])
            if biases and function is torch.gru:
                shared.append(biases.pop())
            if len(biases) == 2:
                biases = [r.operate(torch.add, *biases)]
            driven = r.operate(F.linear, x, weight, *biases)
            xs = [mask, r.operate(packed.padded, driven, mask)] if is_packed else [driven]
            carry = [r.operate(torch.select, state, 0, place) for state in initial]
            *last, output = scan_tracing.loop(r, step, carry, xs, shared, reverse=bool(place % ways))
            finals.append(last)
            outputs.append(output)
        x = r.operate(torch.cat, outputs, 2) if both_ways else outputs[0]
        x = r.operate(packed.packed, x, mask, args[0].shape[0]) if is_packed else x
    x = r.operate(torch.transpose, x, 0, 1) if batch_first else x
    return x, *(r.operate(torch.stack, states) for states in zip(*finals))


def _pad(r: Recording, rows: torch.Tensor, batch_sizes: torch.Tensor, *options: object) -> object:
    batch = r.operate(torch.Tensor.item, r.operate(torch.select, batch_sizes, 0, 0))
    return r.operate(packed.pad, rows, batch_sizes, batch, *options)


HANDLERS: dict[int, Callable[..., object]] = {
    **{id(function): functools.partial(_layers, function) for function in rnn_cells.STEPS},
    id(callees.PAD_PACKED): _pad,
}
