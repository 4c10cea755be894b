"""Captures what runtime/run/reference.py would run operator by operator, as a computation of its own."""

from __future__ import annotations

import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from ...plan.model import Computation
from ...runtime.run import graphs, reference
from ...runtime.run.derived import Wanted
from ...runtime.source import symbol_names
from . import loops, portable
from .capture import capture


class Derivation(NamedTuple):
    """As ``Found``. The ``conditions`` are on the symbols of the graph that it came from."""

    computation: Computation
    taken: list[int]
    present: list[bool]
    conditions: list[str]


def derive(wanted: Wanted, hints: list[int]) -> Derivation:
    with ThreadPoolExecutor(1) as pool:  # which is not in the middle of a backward
        return pool.submit(_derive, wanted, hints).result()


def _derive(wanted: Wanted, hints: list[int]) -> Derivation:
    loops.STEP_GRAPHS.update(wanted.steps)
    symbols, inputs = portable.fake_inputs(wanted.graph, hints)
    places = [index for index, flag in enumerate(wanted.flags, len(hints)) if flag is not None]
    present: list[bool] = []

    def call(node: graphs.Node, values: graphs.Values) -> Any:
        return portable.call_node(node._replace(tags=[tag for tag in node.tags if tag == "frozen"]), values)

    def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
        given = dict(enumerate(symbols.values)) | dict(zip(places, tensors))
        values = list(map(given.get, range(len(inputs))))
        results = reference.partial_backward(wanted.graph, values, wanted.gradient_count, call=call)[wanted.skipped :]
        present[:] = [each is not None and wanted.needed[i : i + 1] != (False,) for i, each in enumerate(results)]
        return [result.clone() for result in itertools.compress(results, present)]

    fakes = [inputs[place].requires_grad_(wanted.flags[place - len(hints)]) for place in places]
    with torch.set_grad_enabled(any(wanted.flags)):
        captured = capture(function, fakes, symbols, prune=True)
    computation, names = captured.computation, list(symbols.hints)
    computation.steps = {key: wanted.steps[key] for key in loops.keys_in(computation.graph)}
    taken = [*map(names.index, captured.symbols), *(places[index] for index in captured.inputs)]
    return Derivation(computation, taken, present, symbols.conditions(symbol_names(names)))
