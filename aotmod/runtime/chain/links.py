"""Defines the eager links that run between a chain's segments. Autograd sees them as it would in eager."""

import functools
import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ...plan.constants import decode
from ...plan.errors import Place
from ...plan.plans import GUARDING, Link
from .. import torch_api
from ..run import randomness
from ..run.graphs import Kernels
from ..run.layout import lay_out, share, view_of
from ..source import SIZE_NAMES, function_source, or_miss, run_source
from .outlines import outlined

Results = Sequence[Any] | None


class GuardFailure(RuntimeError):
    """A value is not what it was when the plan was traced, so the call takes another branch."""

    def __init__(self, place: Place) -> None:
        self.place = place


class Appended:
    """Holds the items of a list that a loop adds to. It never changes, so an unfinished round leaves no mark."""

    def __init__(self, earlier: "Appended | None", latest: list[object]) -> None:
        self.earlier, self.latest = earlier, latest

    def __deepcopy__(self, memo: object) -> "Appended":
        return self

    def items(self) -> list[object]:
        parts = [self]
        while parts[-1].earlier:
            parts.append(parts[-1].earlier)
        return [item for part in reversed(parts) for item in part.latest]


def scalar(value: int | float, dtype: torch.dtype) -> torch.Tensor:
    """Return the 0-d tensor for a number. No graph updates or returns one, so they are shared."""
    return _scalar(value, dtype, value or repr(value))  # the repr keeps 0.0 and -0.0 apart in the cache


@functools.lru_cache(maxsize=4096)
def _scalar(value: int | float, dtype: torch.dtype, _: object) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=dtype, device="cpu")


def laid_out(result: torch.Tensor | Sequence[torch.Tensor], *orders: list[int] | None) -> Sequence[torch.Tensor]:
    return list(map(lay_out, [result] if torch.is_tensor(result) else result, orders))


def is_new(result: torch.Tensor, *operands: torch.Tensor) -> bool:
    return torch_api.storage_id(result) not in map(torch_api.storage_id, operands)


def gradients(
    outputs: Any, targets: Any, given: list[Any], orders: list[list[int] | None], retains: bool, creates: bool
) -> Sequence[torch.Tensor]:
    """Call ``torch.autograd.grad``, and give each result memory of its own, so that it can become a ``.grad``."""
    taken, results = {torch_api.storage_id(each) for each in given if each is not None}, []
    for found, order in zip(torch.autograd.grad(outputs, targets, given, retains, creates), orders):
        found = lay_out(found, order)
        results.append(found.clone() if torch_api.storage_id(found) in taken else found)
        taken.add(torch_api.storage_id(found))
    return results


def to_gpu(vectors: list[torch.Tensor], gpu: int) -> torch.Tensor:
    """Upload vectors as one, without waiting for the GPU. CUDA has copied unpinned memory by the time this returns."""
    return (torch.cat(vectors) if vectors[1:] else vectors[0]).cuda(gpu, non_blocking=True)


def _bump(given: list[torch.Tensor]) -> tuple[()]:
    torch_api.bump_versions(given)
    return ()


def _set_flag(requires_grad: bool, given: list[torch.Tensor]) -> tuple[()]:
    given[0].requires_grad_(requires_grad)
    return ()


def _view(given: list[Any]) -> tuple[torch.Tensor]:
    base, offset, *layout = given
    return (view_of(base, layout[: len(layout) // 2], layout[len(layout) // 2 :], offset),)


FLAGS = {"require": True, "freeze": False}  # the operations that set `requires_grad`
ALIASES = ("view", "detach", "data")  # each gives a tensor in the memory of its first operand
LOOP, AGAIN = "loop", "again"  # the links between these two are repeated: see while_loop.py
BUMP = "bump"  # bumps version counters after each segment that updates its inputs; never stored
_OPERATIONS: dict[str, Kernels] = {
    **{name: functools.partial(_set_flag, flag) for name, flag in FLAGS.items()},
    "view": _view,
    "detach": lambda given: (given[0].detach(),),
    "data": lambda given: (given[0].data,),
    "clone": lambda given: (given[0].clone(),),
    "copy": lambda given: (given[0].copy_(given[1]),),
    "share": lambda given: (share(*given),),
    "return": tuple,
    LOOP: tuple,
    BUMP: _bump,
}
NAMES = {  # what the source of a link may name
    **{**SIZE_NAMES, "module": randomness.module, "own": randomness.own, "outlined": outlined, "importlib": importlib},
    "Appended": Appended,
    **{helper.__name__: helper for helper in (GuardFailure, decode, scalar, laid_out, is_new, gradients, to_gpu)},
}


def kernels_of(link: Link) -> Kernels:
    if link.operation in _OPERATIONS:
        return _OPERATIONS[link.operation]
    if link.operation == AGAIN:
        return lambda given: given[: link.results]
    return _python(link.operation, link.source, link.place)


@functools.lru_cache(maxsize=4096)
def _python(operation: str, source: str, place: Place | None) -> Kernels:
    """Compile a link's source. A false "expect", or an error in an "expect" or a "compute", is a guard failure."""
    names, _, expression = source.partition(": ")
    body = [f"if {expression}: return ()" if operation == "expect" else f"return {expression}"]
    if operation in GUARDING:
        body = [*or_miss(body, "pass"), "raise GuardFailure(place)"]
    function = function_source(f"{operation}(given)", [f"[{names}] = given", *body])
    return run_source(function, "link", {**NAMES, "place": place})[operation]


def walk(chained: Iterable[Link], values: list[Any], run: Callable[[Link, list[Any]], Results]) -> Results:
    """Call ``run(link, operands)`` for each link, and append its results to ``values``, which holds the first slots.

    Return the last results. Stop early if ``run`` returns None.
    """
    results: Results = ()
    for link in chained:
        if (results := run(link, [values[slot] for slot in link.slots])) is None:
            break
        values += results
    return results


def without_updates(link: Link, operands: list[Any]) -> Results:
    """Run an eager link without changing any tensor. Return None for a backward, which cannot be run that way."""
    if link.operation == "grad":
        return None
    if link.operation in FLAGS:
        return ()
    return operands[:1] if link.operation == "copy" else kernels_of(link)(operands)
