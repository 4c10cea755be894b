"""Replays a loop that ends by a value on real tensors, as runtime/chain/while_loop.py will run it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ....plan.plans import Link
from ....runtime.chain import links, while_loop
from ....runtime.chain.speculation import undoing
from ....runtime.source import evaluate
from ....runtime.torch_api import version
from ...torch_api import fakes, symbolic
from ..state.recording import Recording
from ..state.scalars import Scalar
from ..state.segments import PendingLink, Segment, flow_of
from ..state.tape import Replay
from ..state.unbacked import Unbacked

Item = PendingLink | Segment


def grouped(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    """Yield the items of each outermost loop together, and every other item by itself."""
    start = depth = 0
    for end, item in enumerate(items, 1):
        depth += {links.LOOP: 1, links.AGAIN: -1}.get(getattr(item, "operation", ""), 0)
        if not depth:
            yield items[start:end]
            start = end


class RealLoops:
    """Computes each round's own numbers and guards. ``run`` replays an item that gives neither."""

    def __init__(self, r: Recording, run: Callable[[Replay, Item], None]) -> None:
        self.r, self._run, self._names, self._texts = r, run, r.shapes.names(), dict[object, int | str]()
        self._scope = links.NAMES | r.shapes.scalars.values | {n: r.symbols.hints[s] for s, n in self._names.items()}
        unbacked = Unbacked(r.shapes)
        self._inputs = [(source, unbacked.within(source)) for source in r.inputs if unbacked.within(source)]
        self._following = {id(link): list(unbacked.learn(self._learned(link))) for link in r.segments.links()}

    def _learned(self, link: PendingLink) -> dict[str, int]:
        """Return the place of each number among a link's results, by its name."""
        numbers = ((place, each) for place, each in enumerate(link.results) if not torch.is_tensor(each))
        return {n.name if type(n) is Scalar else self._names[symbolic.symbol_of(n)]: place for place, n in numbers}

    def _number(self, number: Any) -> object:
        if type(number) is Scalar:
            return self._scope[number.name]
        if (expression := symbolic.expression(number)) not in self._texts:
            self._texts[expression] = self.r.shapes.to_python(expression)
        return evaluate(self._texts[expression], self._scope)

    def repeat(self, outer: Replay, items: Sequence[Any]) -> None:
        """Run the loop of these items, and give the replay its last carry."""
        (first, *body, last), replay = items, outer.branch((), (), self._number)
        groups, count = list(grouped(body)), len(first.results)
        updated = [tensor for tensor in flow_of(body).free.values() if version(tensor)]
        shared = [tensor for tensor in updated if not any(tensor is old for old in first.results)]
        places = [place for place, each in enumerate([*first.results, *shared]) if any(each is t for t in updated)]

        def one_round(inputs: list[Any]) -> Sequence[Any]:
            self._take(replay, first, inputs[:count])
            for group in groups:
                self._item(replay, group)
            return replay.value(last.operands)

        # Dispatch modes are slow. Only loops and draws need them, since the traced round met no custom operator.
        with contextlib.nullcontext() if self.r.loops.bodies or self.r.draws else fakes.without_modes():
            carry = while_loop.repeat(undoing(one_round, places), count, replay.value([*first.operands, *shared]))
        for result, value in zip(last.results, carry):
            if type(result) is Scalar:
                result.value = self.r.shapes.scalars.values[result.name] = value
        self._take(outer, last, carry)

    def _item(self, replay: Replay, group: Sequence[Item]) -> None:
        if group[1:]:
            self.repeat(replay, group)
        elif isinstance(link := group[0], PendingLink) and (link.operation == "expect" or self._learned(link)):
            kernels = links.kernels_of(Link(link.operation, [], link.source, link.place))
            self._take(replay, link, kernels(replay.value(link.operands)))
        else:
            self._run(replay, link)

    def _take(self, replay: Replay, link: PendingLink, values: Sequence[Any]) -> None:
        """Bind a link's results, and then compute and check what depends on them."""
        replay.bind([each if torch.is_tensor(each) else None for each in link.results], values)
        for name, place in self._learned(link).items():
            self._define(replay, name, values[place])
        for name, text in self._following[id(link)]:
            try:
                value = evaluate(text, self._scope)
            except (ArithmeticError, ValueError):
                name = value = ""
            if name:
                self._define(replay, name, value)
            elif not value:
                raise links.GuardFailure(self.r.frames.start)

    def _define(self, replay: Replay, name: str, value: object) -> None:
        self._scope[name] = value
        for source in (source for source, names in self._inputs if name in names):
            replay.bind([self.r.inputs[source].fake], [evaluate(source, self._scope)])
