"""Decides which runs of some kernels become CUDA graphs, and finds the graph for each call."""

import math
import operator
import os
import threading
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from ....plan.errors import log
from ... import torch_api
from ..graphs import Kernels
from ..layout import addresses, span
from . import lending
from .cuda_graph import CudaGraph
from .inspection import Inspection

CALLS = 3  # the last of so many calls with the same sizes and addresses is captured
MAX_GRAPHS = 256  # for one Replayer. Beyond that all are dropped, and twice as many calls are needed.
MAX_SEEN = 4096

# A replay costs these seconds for its launches, for each tensor that is copied, and for each byte of those.
LAUNCH_COST, TENSOR_COST, BYTE_COST = 15e-6, 1.5e-6, 1e-12
BYTES_A_SECOND = 1e12  # kernels that allocate more per second of launching keep a GPU busy without a graph
POOL_SHARE = 1 / 16  # of the GPU's memory


_callers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Replayer:
    """Calls kernels that run on ``device``, and that write to the inputs at the ``updated`` positions.

    ``draws`` is whether they draw random numbers. After a replay, the versions of the ``bumped`` inputs go up.
    """

    def __init__(
        self, kernels: Kernels, device: str, draws: bool, updated: Collection[int] = (), bumped: Sequence[int] = ()
    ) -> None:
        self._lent = range(0)  # the positions of the outputs that a graph may lend
        self._copying = kernels  # takes the calls that cannot lend or borrow
        self._kernels, self._device, self._draws = kernels, torch.device(device), draws
        self._index, self._updated, self._bumped = self._device.index, updated, bumped
        self.graphs: dict[object, CudaGraph] = {}
        self.obstacle = ""  # why no graph can be captured
        self._calls_needed, self._is_inspected = CALLS, False
        self._moving: list[int] = []  # the positions of the inputs that have been seen at changing addresses
        self._anchors: Callable[[tuple[int, ...]], object] = tuple  # picks the addresses that are never copied
        self._still: Callable[[tuple[int, ...]], object] = tuple  # picks those that have not moved
        self._free: list[int] | None = None  # the positions of the inputs that may move
        self._last: dict[object, tuple[int, ...]] = {}  # the addresses of the last call with each set of anchors
        self._seen: dict[object, tuple[float, float]] = {}  # for each key, the calls so far and the quickest

    def with_helper(self) -> list["Replayer"]:
        return [self, self._copying] if isinstance(self._copying, Replayer) else [self]

    def __call__(self, inputs: list[torch.Tensor | int]) -> Sequence[Any]:
        """Replay a graph if there is one. Only the default stream is served, on which nobody can be capturing."""
        if self.obstacle or torch_api.stream_in_use(self._index) or torch_api.dispatch_mode_count():
            return self._kernels(inputs)
        places = addresses(inputs)
        graph = self.graphs.get((self._still(places), torch_api.kernel_choices()))
        if graph is None or torch_api.current_gpu() != self._index:
            return self._without_graph(inputs, places)
        if (outputs := graph.replay(inputs)) is None:
            return self._copying(inputs)
        if self._bumped:
            torch_api.bump_versions([inputs[place] for place in self._bumped])
        return outputs

    def _without_graph(self, inputs: list[torch.Tensor | int], places: tuple[int, ...]) -> Sequence[Any]:
        if not torch_api.in_backward():
            _callers.add(threading.current_thread())
        self._note_moves(inputs, places)
        key = self._still(places), torch_api.kernel_choices()
        calls, quickest = self._seen.get(key, (0, math.inf))
        if len(self._seen) >= MAX_SEEN:
            self._seen.clear()
            self._last.clear()
        is_due = calls + 1 >= self._calls_needed and torch_api.current_gpu() == self._index and _is_only_thread()
        if is_due and self._is_inspected:
            self._seen[key] = -math.inf, quickest  # so that it is not tried again
            return self._run_and_capture(inputs, key, quickest)
        if calls + 2 >= self._calls_needed and not self._is_inspected:
            self._seen[key] = calls + 1, quickest
            return self._run_and_inspect(inputs)
        start = time.perf_counter()
        outputs = self._kernels(inputs)
        self._seen[key] = calls + 1, min(quickest, time.perf_counter() - start)
        return outputs

    def _note_moves(self, inputs: Sequence[object], places: tuple[int, ...]) -> None:
        """Note the inputs that have moved, to be copied in. Sizes, weights, updated and lent inputs key the graphs."""
        if self._free is None:
            plain = (place for place, each in enumerate(inputs) if type(each) is torch.Tensor)
            self._free = [at for at in plain if at not in self._updated and places[at] not in lending.lendable]
            self._anchors = _all_but(self._free, len(inputs))
        last, self._last[self._anchors(places)] = self._last.get(self._anchors(places), places), places
        if moved := {place for place in self._free if places[place] != last[place]}.difference(self._moving):
            self._moving = sorted(moved.union(self._moving))
            self.graphs, self._seen, self._still = {}, {}, _all_but(self._moving, len(inputs))

    def _run_and_inspect(self, inputs: list[torch.Tensor | int]) -> Sequence[Any]:
        on_host = any(getattr(each, "is_cpu", False) for each in inputs)
        with Inspection(self._device) as inspection:
            outputs = self._kernels(inputs)
        self._is_inspected = True
        if self._draws and (on_host or any(getattr(each, "is_cpu", False) for each in outputs)):
            self.obstacle = "attention keeps the seed of its dropout on the host"
        elif os.environ.get("AOTMOD_CUDA_GRAPHS") == "0":
            self.obstacle = "AOTMOD_CUDA_GRAPHS is 0"
        elif torch.cuda.get_allocator_backend() != "native":
            self.obstacle = "the allocator is not torch's own"
        else:
            self.obstacle = inspection.obstacle
        return outputs

    def _run_and_capture(self, inputs: list[Any], key: object, quickest: float) -> Sequence[Any]:
        """Run the kernels, which also sets up cuBLAS and cuDNN in this thread, and capture them if that pays."""
        kept, before, start = list(inputs), torch_api.bytes_ever_allocated(self._index), time.perf_counter()
        outputs = self._kernels(inputs)
        seconds = min(quickest, time.perf_counter() - start)
        allocated = torch_api.bytes_ever_allocated(self._index) - before
        moving = [place for place in self._moving if kept[place].is_cuda]
        lent = self._lent if self._lent and lending.may_lend() and lending.has_room(allocated, self._device) else ()
        unlent = (each for place, each in enumerate(outputs) if place not in lent)
        made = [each for each in unlent if torch.is_tensor(each) and not any(each is given for given in kept)]
        if not _gains(seconds, allocated, [*(kept[place] for place in moving), *made], self._device):
            return outputs
        if len(self.graphs) >= MAX_GRAPHS:
            self.graphs, self._seen, self._calls_needed = {}, {}, 2 * self._calls_needed
        try:
            self.graphs[key] = CudaGraph(self._kernels, kept, outputs, moving, lent, self._device)
            self._tie_to_weights(key, kept if lent else ())
        except (RuntimeError, OSError) as error:  # such as too little memory
            log.info("kernels could not be captured", exc_info=True)
            self.obstacle = f"a capture failed ({str(error).splitlines()[0]})"
        return outputs

    def _tie_to_weights(self, key: object, inputs: Sequence[Any]) -> None:
        """Free a graph's loan with its layer. ``swap_tensors`` would refuse a weak reference to a parameter itself."""
        replayer = weakref.ref(self)

        def forget(_: object) -> None:
            if alive := replayer():
                alive.graphs.pop(key, None)
                alive._seen.pop(key, None)

        weights = (each.untyped_storage() for each in inputs if type(each) is torch.nn.Parameter)
        self.graphs[key].watches += (weakref.ref(weight, forget) for weight in weights)


class Lender(Replayer):
    """Replays a forward, whose outputs at the ``saved`` positions are for its backward alone."""

    def __init__(self, kernels: Kernels, device: str, draws: bool, updated: Collection[int], saved: range) -> None:
        super().__init__(kernels, device, draws, updated)
        self._lent, self._copying = saved, Replayer(kernels, device, draws, updated)


class Borrower(Replayer):
    """Replays a backward on lent tensors, which it reads in place."""

    def __init__(self, kernels: Kernels, device: str, draws: bool) -> None:
        super().__init__(kernels, device, draws)
        self._copying = Replayer(kernels, device, draws)

    def _without_graph(self, inputs: list[torch.Tensor | int], places: tuple[int, ...]) -> Sequence[Any]:
        return self._copying(inputs) if lending.lendable.isdisjoint(places) else super()._without_graph(inputs, places)


def _all_but(skipped: Collection[int], count: int) -> Callable[[tuple[int, ...]], object]:
    places = sorted(set(range(count)).difference(skipped))
    return operator.itemgetter(*places) if places else lambda _: None


def _gains(seconds: float, allocated: int, copied: list[torch.Tensor], device: torch.device) -> bool:
    """Tell whether a graph is worth it. ``seconds`` is how long the host takes to launch the kernels one by one."""
    size = sum(span(tensor.shape, tensor.stride()) * tensor.itemsize for tensor in copied)
    room = min(POOL_SHARE * torch.cuda.get_device_properties(device).total_memory, BYTES_A_SECOND * seconds)
    return allocated + size <= room and LAUNCH_COST + TENSOR_COST * len(copied) + BYTE_COST * size < seconds


def _is_only_thread() -> bool:
    """Tell whether no other thread may use the GPU. In a capture, torch raises in any that draws or synchronises."""
    others = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
    return not any(not thread.daemon or thread in _callers for thread in others)
