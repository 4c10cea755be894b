"""Repeats the links between a "loop" link and its "again" link, for as long as their guards hold.

The "loop" link takes the first carry, and gives each round its own. The "again" link takes the next carry, then the
tensors that a round updates ahead of a guard, and gives the last carry. A round whose guard fails leaves no mark: the
links after the loop run it again, on the branch that ends the loop.

In training each segment of each round is an autograd node, so gradients need no rule of their own.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ...plan.plans import Link
from ..native import loader
from ..run.graphs import Kernels
from .bound_links import BoundLink, joined
from .links import AGAIN, LOOP, GuardFailure
from .speculation import undoing

_TESTS = {"v0: bool(v0)": True, "v0: not bool(v0)": False}  # the guards that native/loop.h can check


def folded(bound: Sequence[BoundLink], natively: bool, schedules: Sequence[Kernels | None]) -> list[BoundLink]:
    """Return the links with each loop as one. ``schedules`` are the kernels that are nothing but a native schedule."""
    result: list[BoundLink] = []
    for each in bound:
        result.append(each)
        if each.link.operation == AGAIN:
            start = max(index for index, earlier in enumerate(result) if earlier.link.operation == LOOP)
            result[start:] = [_as_one(result[start], result[start + 1 : -1], each, natively, schedules)]
    return result


def _as_one(
    first: BoundLink, body: list[BoundLink], last: BoundLink, natively: bool, schedules: Sequence[Kernels | None]
) -> BoundLink:
    count, made = len(first.results), {slot for each in (first, *body) for slot in each.results}
    shared = list(dict.fromkeys(slot for each in (*body, last) for slot in each.link.slots if slot not in made))
    inputs, following = [*first.results, *shared], last.link.slots[:count]
    one_round = joined([*body, BoundLink(Link("return", following))], natively, inputs)
    kernels = functools.partial(repeat, undoing(one_round, list(map(inputs.index, last.link.slots[count:]))), count)
    if len(body) == 2 and body[0].link.source in _TESTS and any(body[1].kernels is each for each in schedules):
        (test,), step = body[0].link.slots, body[1]
        if {test, *following} <= made:
            takes, gives = (
                list(map(inputs.index, step.link.slots)),
                list(map([*first.results, *step.results].index, following)),
            )
            settings = step.kernels, takes, gives, inputs.index(test), _TESTS[body[0].link.source], kernels
            kernels = functools.partial(loader.support.run_while, *settings)
    return BoundLink(Link("repeat", [*first.link.slots, *shared]), last.results, kernels)


def repeat(one_round: Kernels, count: int, inputs: list[Any]) -> Sequence[Any]:
    """Return the last carry, which is the first ``count`` inputs. The others are the same in every round.

    native/loop.h does the same for a round that is one test and one schedule.
    """
    carry: Sequence[Any] = inputs[:count]
    del inputs[:count]
    grad_mode = torch.is_grad_enabled()
    try:
        while True:
            carry = one_round([*carry, *inputs])
    except GuardFailure:
        return carry
    except BaseException:  # Ctrl-C may arrive just as a segment has switched it
        torch.set_grad_enabled(grad_mode)
        raise
