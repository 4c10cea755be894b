"""Traces eager operators: those that no graph can hold, and that run in a link between two segments.

They are operators whose results have unbacked sizes or no fake kernel, operators that take a volatile float or packed
weights, the recurrent layers that a trace would unroll, and the copy of a batch to a GPU.
"""

import re
import sys
from collections.abc import Sequence
from typing import Any

import torch

from ....plan.constants import MISSING, NotConstant
from ....runtime import torch_api as runtime_api
from ....runtime.run import graphs
from ....runtime.run.layout import memory_order
from ...torch_api import symbolic
from ..state import settings
from ..state.recording import Recording
from ..state.segments import EVERYTHING, Called
from ..state.tape import Replay, Tensors, tensors_in
from . import real_tensors, value_reads
from .value_reads import Source

MAX_UPLOADS = 16

_NAMESPACES = "torch torch.functional torch.nn.functional torch.linalg torch.special torch.fft".split()
_PACKED = re.compile(r"(quantized\.(\w+_dynamic(_fp16)?|embedding_\w*(byte|bit))|aten\.quantized_(lstm|gru))(\.\w+)?")


def name_of(function: object) -> str:
    """Return the dotted name by which another process finds one of torch's functions, or "" if it has none."""
    if isinstance(function, runtime_api.OPERATOR_TYPES):
        is_torchs = takes_packed_weights(function) or not graphs.is_users(str(function))
        return f"torch.ops.{function}" if "." in str(function) and is_torchs else ""
    name = getattr(function, "__name__", "")
    owners = {"torch.Tensor": torch.Tensor} | {module: sys.modules[module] for module in _NAMESPACES}
    return next((f"{path}.{name}" for path, owner in owners.items() if getattr(owner, name, None) is function), "")


def takes_packed_weights(function: object) -> bool:
    """Tell whether it is one of ``torch.ao.quantization``'s operators that take floats and give floats."""
    return bool(_PACKED.fullmatch(str(function)))


def with_packed_weights(r: Recording, function: Any, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """Add a link for an operator that has no fake kernel. Real zeros tell its sizes, and each call checks them."""
    if r.is_regional:
        r.refuse("uses packed weights")  # so that the child is inlined
    value_reads.prepare(r, (), cut=True)
    given = list(tensors_in((args, kwargs)))
    if "quantized_" in str(function) and not all(tensor.is_floating_point() for tensor in given):
        r.refuse("passes a packed sequence to a quantised recurrent layer", "Pass it padded.")  # zeros are no lengths
    zeros = [
        torch.zeros(symbolic.hints(t.shape), dtype=t.dtype, device=t.device).requires_grad_(t.requires_grad)
        for t in given
    ]
    replay = Replay([], symbolic.hint).branch(given, zeros)
    try:
        result = function(*replay.value(args), **replay.value(kwargs))
    except Exception as error:  # which the real values might not cause
        r.frames.abort(error)
    reals, layouts = list(tensors_in(result)), []
    for real in reals:  # its last size is the weights', and any other is most likely an operand's in the same place
        places = [[t.shape[dim] for t in given if t.dim() > dim] for dim in range(real.dim() - 1)] + [[]]
        size = [next((n for n in known if symbolic.hint(n) == hint), hint) for known, hint in zip(places, real.shape)]
        layouts.append((size, memory_order(real.stride())))
    outputs = link(r, function, args, kwargs, reals, False, layouts)
    for output in outputs:
        source = Source()
        source.link(r, "expect", f"{source.of(output)}.shape == {source.of(tuple(output.shape))}")
    return outputs[0] if torch.is_tensor(result) else type(result)(outputs)


def sized_by_values(r: Recording, function: Any, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """Return its result, with an unbacked symbol for each size that the fake kernel cannot tell, or else MISSING."""
    if not name_of(function):
        return MISSING
    value_reads.prepare(r, (), cut=True)
    given, draws = list(tensors_in((args, kwargs))), r.draws
    try:
        with r.symbols.unknown_sizes():
            fakes = list(tensors_in(r.run(function, tuple(args), kwargs)))
    except Exception:  # it branches on the values, so that any size may depend on them
        fakes = []
    if not all(map(r.segments.is_current, given)):
        return MISSING
    copies = real_tensors.real(r, given)
    with_gradients = [copy.detach().requires_grad_(fake.requires_grad) for fake, copy in zip(given, copies)]
    assert r.values.real
    replay = r.values.real.replay.branch(given, with_gradients)
    with real_tensors.running(r):
        before = dict(r.values.real.random)
        result = function(*replay.value(tuple(args)), **replay.value(kwargs))
    r.values.real.random = before  # the link is yet to run
    if not _is_new(result, with_gradients):
        return MISSING
    reals, layouts = list(tensors_in(result)), []
    for index, real in enumerate(reals):
        known = fakes[index].shape if fakes else [None] * real.dim()
        size = [n if _is_known(n) else r.symbols.add_unbacked(hint, is_size=True) for n, hint in zip(known, real.shape)]
        layouts.append((size, memory_order(real.stride()) if min(real.shape, default=0) > 1 else None))
    outputs = link(r, function, args, kwargs, reals, r.draws > draws, layouts)
    for index, (output, (size, _)) in enumerate(zip(outputs, layouts)):
        if dims := [dim for dim in range(len(size)) if not (fakes and _is_known(fakes[index].shape[dim]))]:
            source = Source()
            name = source.of(output)
            source.link(r, "call", f"[{', '.join(f'{name}.shape[{dim}]' for dim in dims)}]", [size[d] for d in dims])
    return outputs[0] if torch.is_tensor(result) else type(result)(outputs)


def with_floats(
    r: Recording, function: object, args: Sequence[object], kwargs: dict[str, object], result: Any, draws: bool
) -> object:
    """Replace ``result`` by a link's, or return MISSING. Each call checks that the floats decide only its values."""
    given, fakes = list(tensors_in((args, kwargs))), list(tensors_in(result))
    if not name_of(function) or not _is_new(result, given) or set(settings.differing(r)) - {torch.is_grad_enabled}:
        return MISSING
    value_reads.prepare(r, (), cut=True)
    outputs = link(r, function, args, kwargs, fakes, draws)
    for output in outputs:
        source = Source()
        same_size = f"{source.of(output)}.shape == {source.of(tuple(output.shape))}"
        source.link(r, "expect", f"{same_size} and {source.call('is_new', [output, *given], {})}")
    return outputs[0] if torch.is_tensor(result) else type(result)(outputs)


def as_in_eager(r: Recording, function: object, args: Sequence[object], templates: Tensors, draws: bool) -> Tensors:
    """Add a link whose results are like the fake ``templates``, without running the operator on fake tensors."""
    value_reads.prepare(r, (), cut=True)
    r.draws += draws
    return link(r, function, args, {}, templates, draws)


def is_upload(r: Recording, tensor: torch.Tensor, result: torch.Tensor) -> bool:
    """Tell whether ``to`` has moved one of a call's first few batches from the host to a GPU."""
    is_batch = result.is_cuda and tensor.is_cpu and tensor.dim() > 0 and not result.requires_grad
    may_link = r.can_link() and not r.is_regional and r.values.reads < MAX_UPLOADS
    return is_batch and may_link and r.read_of(tensor) is not None


def upload(r: Recording, function: object, args: Any, kwargs: Any, result: torch.Tensor) -> torch.Tensor:
    """Make the copy in a link, so that the segment is all on the GPU and can be a CUDA graph."""
    value_reads.prepare(r, (args, kwargs))
    return link(r, function, args, kwargs, [result], False, operation="upload")[0]


def _is_known(size: int | torch.SymInt | None) -> bool:
    return symbolic.hint(size) is not None


def _is_new(result: object, given: Tensors) -> bool:
    """Tell whether a result is a tensor, or a sequence of them, with memory of its own."""
    parts: Sequence[Any] = result if isinstance(result, (tuple, list)) else [result]
    if not parts or not all(torch.is_tensor(part) and _is_dense(part) for part in parts):
        return False
    taken = {runtime_api.storage_id(tensor) for tensor in given}
    return taken.isdisjoint(map(runtime_api.storage_id, parts))


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def link(
    r: Recording,
    function: object,
    args: Any,
    kwargs: Any,
    templates: Tensors,
    draws: bool,
    layouts: Any = None,
    source: Source | None = None,
    operation: str = "operator",
) -> Tensors:
    """Add the link, and return dense fakes like the templates. ``layouts`` overrides their (sizes, memory order)."""
    layouts = layouts or [(list(t.shape), memory_order(symbolic.hints(t.stride()))) for t in templates]
    source = source or Source()
    try:
        expression = source.call(name_of(function), args, kwargs)
    except NotConstant as error:
        r.refuse(f"passes a {error.args[0].__name__} to {name_of(function)}, which runs outside the graph")
    if r.grad_mode and not torch.is_grad_enabled():  # a link runs in the grad mode of the whole call
        expression = f"torch.no_grad()(lambda: {expression})()"
    if {torch.is_autocast_enabled, torch.get_autocast_dtype} & set(settings.differing(r)):  # and under its autocast
        for kind in sorted({tensor.device.type for tensor in tensors_in(source.operands)}):
            autocast = f"torch.autocast({kind!r}, {torch.get_autocast_dtype(kind)}, {torch.is_autocast_enabled(kind)})"
            expression = f"{autocast}(lambda: {expression})()"
    outputs = [r.symbols.dense(size, order, t.dtype, t.device) for t, (size, order) in zip(templates, layouts)]
    if differentiable := [index for index, template in enumerate(templates) if template.requires_grad]:
        with r.symbols.faking():
            outputs = list(Called.apply(outputs, differentiable, EVERYTHING, *tensors_in(source.operands)))
    source.link(r, operation, f"laid_out({expression}, {', '.join(str(order) for _, order in layouts)})", outputs)
    if draws:
        r.values.generators["torch"] = None
    return outputs
