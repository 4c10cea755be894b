"""Captures one run of some kernels as a CUDA graph, and replays it.

A graph holds addresses. Inputs that move are copied in before a replay, and all outputs are copied out after it, so
nothing in a graph's memory outlives a call. That is why a caller owns what it gets, and why graphs share one pool.
Only a forward that lends its saved tensors (``lending.py``) has a pool of its own.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
import weakref
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch

from ....plan.collector import collector_paused
from ... import torch_api
from ..graphs import Kernels
from ..layout import is_dense, memory_of
from .lending import Loan

Handle = Any  # names one of the allocator's private pools

_NON_BLOCKING = 1  # a stream that does not wait for the default one

_pools: weakref.WeakValueDictionary[torch.device, _Pool] = weakref.WeakValueDictionary()
_failed: list[torch.cuda.CUDAGraph] = []  # the allocator of pinned memory keeps a pointer to each


class _Pool:
    """Holds the memory of one GPU's graphs, which goes back to torch's allocator with the last of them."""

    def __init__(self, device: torch.device) -> None:
        self.handle, self.lock = torch.cuda.graph_pool_handle(), threading.Lock()
        self.first: torch.cuda.CUDAGraph | None = None  # torch forgets a pool that has no graph
        # torch.cuda.Stream hands the same few streams to everyone, and a capture takes all the work that one is given.
        stream = ctypes.c_void_p()
        if status := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(stream), _NON_BLOCKING):
            raise RuntimeError(f"cuStreamCreate gave error {status}")
        self.stream = torch.cuda.ExternalStream(stream.value, device)

    @contextlib.contextmanager
    def capturing(self, graph: torch.cuda.CUDAGraph, handle: Handle) -> Iterator[None]:
        """Capture the block. The garbage collector is paused: it could destroy another graph, which CUDA forbids."""
        with collector_paused(), torch.cuda.stream(self.stream):
            self._begin(graph, handle)
            try:
                yield
            finally:
                self._end(graph, handle)
        if handle == self.handle:
            self.first = self.first or graph

    def _begin(self, graph: torch.cuda.CUDAGraph, handle: Handle) -> None:
        # This sets the tensors through which a replay hands over the generator's state, and earlier replays read them.
        self.stream.wait_stream(torch.cuda.default_stream(self.stream.device))
        with torch.inference_mode(False):
            graph.capture_begin(handle, capture_error_mode="thread_local")

    def _end(self, graph: torch.cuda.CUDAGraph, handle: Handle) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            self._recover(graph, handle)
            raise
        finally:
            torch.cuda.default_stream(self.stream.device).wait_stream(self.stream)

    def _recover(self, graph: torch.cuda.CUDAGraph, handle: Handle) -> None:
        """Retire this pool, and end the failed capture for torch's allocators and generator, which think it goes on."""
        _failed.append(graph)
        del _pools[self.stream.device]
        with contextlib.suppress(RuntimeError):  # torch 2.14 and later have done this already
            torch_api.end_allocating_to(self.stream.device, handle)
        with torch.inference_mode(False):
            (other := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self.stream.device)  # torch warns about an empty graph
            other.capture_end()


class _Copies:
    """Copies between tensors in the pool and those at the same positions in a list, with one launch for each dtype."""

    def __init__(self, tensors: dict[int, torch.Tensor]) -> None:
        self.gapped = [place for place, t in tensors.items() if not is_dense(t.shape, t.stride())]
        self.groups: list[tuple[list[int], list[torch.Tensor]]] = []
        for dtype in {tensor.dtype for tensor in tensors.values()}:
            places = [place for place, tensor in tensors.items() if tensor.dtype is dtype]
            flat = (memory_of(tensors[place]) if place in self.gapped else tensors[place] for place in places)
            self.groups.append((places, list(map(torch_api.unowned, flat))))

    def copy(self, others: Sequence[Any], inward: bool) -> None:
        if self.gapped:
            others = [memory_of(other) if place in self.gapped else other for place, other in enumerate(others)]
        for places, own in self.groups:
            theirs = [others[place] for place in places]
            targets, sources = (own, theirs) if inward else (theirs, own)
            if len(places) == 1:
                targets[0].copy_(sources[0])
            else:
                torch_api.copy_each(targets, sources)


class CudaGraph:
    """Captures kernels that have just run on ``inputs`` and given ``outputs``. The ``moving`` inputs are copied in.

    The outputs at the ``lent`` positions are not copied out, unless they are views of an input that is read in place.
    """

    def __init__(
        self,
        kernels: Kernels,
        inputs: list[Any],
        outputs: Sequence[Any],
        moving: Sequence[int],
        lent: Container[int],
        device: torch.device,
    ) -> None:
        self._pool = pool = _pools[device] = _pools.get(device) or _Pool(device)
        self._graph, handle = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle() if lent else pool.handle
        self.watches: list[object] = []  # weak references whose callbacks end with this graph
        with pool.lock, pool.capturing(self._graph, handle):
            probe = torch.empty(1, device=device)
            given = [_captured_input(each, place in moving) for place, each in enumerate(inputs)]
            results = kernels(list(given))
        blocks = torch_api.pool_segments(handle)
        in_pool = lambda tensor: any(tensor.data_ptr() in block for block in blocks)
        if not in_pool(probe):
            raise RuntimeError("the program has chosen a memory pool of its own")

        # Each output is what it was in the run before, an input, an earlier output, lent, or else a new tensor.
        on_gpu = {place: results[place] for place, output in enumerate(outputs) if getattr(output, "is_cuda", False)}
        self._constants = [None if place in on_gpu else output for place, output in enumerate(outputs)]
        distinct, self._repeated = _without_repeats(on_gpu, given)
        kept = {place: result for place, result in distinct.items() if place in lent and in_pool(result)}
        copied = {place: result for place, result in distinct.items() if place not in kept}
        self._new = [(place, tuple(result.shape), result.stride(), result.dtype) for place, result in copied.items()]
        with torch.inference_mode(False), torch.no_grad():
            self._inputs = _Copies({place: given[place] for place in moving})
            self._outputs = _Copies(copied)
            self._loan = Loan(kept, sum(map(len, blocks))) if lent else None

    def replay(self, inputs: list[Any]) -> list[Any] | None:
        """Return the outputs, or None if the saved tensors of the last replay are still lent out."""
        outputs = self._constants.copy()
        with self._pool.lock, torch_api.below_autograd():
            if self._loan and not self._loan.lend(outputs):
                return None
            self._inputs.copy(inputs, inward=True)
            self._graph.replay()
            for place, size, stride, dtype in self._new:
                outputs[place] = torch_api.empty_on_gpu(size, stride, dtype)
            self._outputs.copy(outputs, inward=False)
        for place, is_input, source in self._repeated:
            outputs[place] = (inputs if is_input else outputs)[source]
        return outputs


def _without_repeats(
    outputs: dict[int, torch.Tensor], inputs: Sequence[object]
) -> tuple[dict[int, torch.Tensor], list[tuple[int, bool, int]]]:
    """Return the distinct outputs. For each other, give its position, whether it is an input, and where that is."""
    known, distinct, repeated = {id(each): (True, place) for place, each in enumerate(inputs)}, {}, []
    for place, output in outputs.items():
        if id(output) in known:
            repeated.append((place, *known[id(output)]))
        else:
            known[id(output)], distinct[place] = (False, place), output
    return distinct, repeated


def _captured_input(value: object, moves: bool) -> Any:
    """Make a new leaf. The old one's accumulator may make a captured backward wait for the default stream."""
    if not isinstance(value, torch.Tensor):
        return value
    tensor = value.new_empty_strided(value.shape, value.stride()) if moves else value.detach()
    return tensor.requires_grad_() if value.requires_grad and torch.is_grad_enabled() else tensor
