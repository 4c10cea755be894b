"""The interpreter that runs rewritten Python, with no tensors in it: it gives CPython's answers and changes nothing."""

import bisect
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import heapq
import inspect
import itertools
import math
import operator
import re
import textwrap
import types
import typing

import pytest

from aotmod.compiler.python.frames import Unsupported
from aotmod.compiler.python.host import Host
from aotmod.compiler.python.reads import Reads
from aotmod.compiler.python.rewrite import rewrite
from aotmod.compiler.python.run import make_interpreter, run
from aotmod.plan.paths import Call


@functools.total_ordering
@dataclasses.dataclass(frozen=True)
class Point:
    x: int
    y: int = 0

    def __lt__(self, other):
        return (self.x, self.y) < (other.x, other.y)

    def __add__(self, other):
        return Point(self.x + other.x, self.y) if isinstance(other, Point) else NotImplemented

    def __radd__(self, other):
        return self

    def __index__(self):
        return self.x


class Colour(str, enum.Enum):
    RED = "red"
    BLUE = "blue"


class Countdown:
    def __init__(self, n):
        self.n = n

    def __iter__(self):
        return self

    def __next__(self):
        self.n -= 1
        if self.n < 0:
            raise StopIteration
        return self.n


class Shouting(collections.OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key.upper(), value)

    def __missing__(self, key):
        return key


class Failure(Exception):
    def __init__(self, code=7):
        super().__init__(f"code {code}")


Pair = collections.namedtuple("Pair", "left right")


def matching(subject):
    match subject:
        case Point(1, y=0) | Pair(_, 0):
            return "unit"
        case {"a": int(n)} | [n, _, *_]:
            return n
        case str() | None:
            return "text"


def catching(o):
    seen = []
    for error in (Failure, Failure(1), KeyError("k")):
        try:
            try:
                raise error from ValueError
            finally:
                seen.append("finally")
        except (Failure, LookupError) as caught:
            seen.append(str(caught))
    with contextlib.suppress(IndexError), contextlib.ExitStack() as stack:
        stack.callback(seen.append, "left")
        o.numbers[9]
    return seen


def generating(o):
    def echo():
        try:
            while True:
                yield (yield from Countdown(2))
        finally:
            seen.append("closed")

    seen, generator = [], echo()
    seen += [next(generator), next(generator), generator.send(None)]
    generator.close()
    return seen


def scoping(o, a=1, /, *rest, b=2, **named):
    def inner(c=a):
        nonlocal b
        b += c
        return b

    del rest
    from os.path import join

    return inner(), inner(c=5), b, named, join("a", "b"), [lambda: n for n in o.numbers][0]()  # noqa: B023


def changing(o):
    o.numbers[1:] += [7, 8]
    o.numbers.remove(7), o.numbers.sort(reverse=True), o.numbers.extend(o.numbers)
    o.table |= {"z": o.table.pop("a")}
    o.table["a"] = o.table.popitem()
    o.members ^= {2, 9}
    o.loud.update(b=2), o.loud.move_to_end("A")
    del o.points[Point(1)], o.pair
    return copy.deepcopy(o)


PROGRAMS = [
    catching,
    generating,
    scoping,
    changing,
    lambda o: [matching(s) for s in (Point(1), Point(2), o.pair, o.table, o.numbers, Colour.RED, {"b": 1})],
    lambda o: (1 < o.numbers[0] <= 3, not o.table, o.numbers and o.members, [] or o.pair, -(o.numbers[0] ** 2) // 2),
    lambda o: (
        f"{o.numbers!r:>12} {Point(1)} {1.5:.{o.numbers[0]}f} {o.pair}",
        "%s %r" % o.pair,  # noqa: UP031
        str.format("{0.pair[1]}", o),
    ),
    lambda o: ({**o.table, "c": 1}, {*o.numbers, *o.members}, (*o.pair, *Countdown(2)), dict(o.loud, **o.table)),
    lambda o: (sorted(o.points, reverse=True), min(o.points), max(o.numbers, key=operator.neg), sum(o.points)),
    lambda o: (Point(1) in o.points, o.points[Point(2)], Point(3) in [*o.points], o.numbers[Point(1)], [0] * Point(2)),
    lambda o: (
        list(zip(Countdown(3), o.table, strict=False)),
        dict(enumerate(reversed(o.numbers), 1)),
        any(Countdown(1)),
    ),
    lambda o: (list(map(abs, filter(None, Countdown(3)))), list(itertools.chain.from_iterable([o.numbers, o.pair]))),
    lambda o: (list(itertools.accumulate(o.numbers)), math.prod(o.numbers), functools.reduce(operator.sub, o.pair)),
    lambda o: (o.table.keys() & {"a"}, o.members - {1} <= o.members, ("a", 1) in o.table.items(), o.table == {"a": 1}),
    lambda o: (o.loud["x"], Shouting(a=1).copy(), collections.Counter("aab").most_common(1), o.numbers < [3, 2]),
    lambda o: (Colour("red").name, Colour.BLUE == "blue", list(Colour), {Colour.RED: 1}["red"], f"{Colour.RED.value}"),
    lambda o: (
        dataclasses.replace(Point(1), y=2),
        dataclasses.asdict(Point(1)),
        o.pair._replace(left=0),
        Pair(1, right=2),
    ),
    lambda o: (
        isinstance(o.table, typing.Mapping),
        isinstance(1, int | None),
        issubclass(Colour, str),
        type(o.pair) is Pair,
    ),
    lambda o: (list(inspect.signature(scoping).parameters), Point.__dict__["y"], Point.__name__, callable(o)),
    lambda o: (operator.attrgetter("pair.left")(o), operator.itemgetter(0, 1)(o.numbers), ",".join(map(str, o.pair))),
    lambda o: (re.sub("a", lambda m: m[0] * 2, "banana"), textwrap.shorten("a b c d", 6, placeholder="."), int("3")),
    lambda o: (
        heapq.nsmallest(2, o.numbers),
        bisect.bisect_left([1, 4, 9], o.numbers[0]),
        divmod(7, 2),
        round(2.55, 1),
    ),
    lambda o: (copy.copy(o.loud), copy.deepcopy(o.points), collections.deque(o.numbers, 2), frozenset(o.points) == {1}),
]


def world():
    return types.SimpleNamespace(
        numbers=[3, 1, 2],
        table={"a": 1, "b": 2},
        members={1, 2},
        pair=Pair(4, 5),
        loud=Shouting(a=1),
        points={Point(1): "one", Point(2): "two"},
    )


def on_machine(function, *args):
    return run(make_interpreter(Reads(Call(function, None, args, {})), Host()))


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: f"line{program.__code__.co_firstlineno}")
def test_it_gives_cpythons_answer_and_changes_nothing(program):
    ours = world()
    assert repr(on_machine(program, ours)) == repr(program(world()))
    assert repr(ours) == repr(world())


def test_a_refusal_cannot_be_caught():
    def stubborn():
        while True:
            try:
                return input()
            except BaseException:
                continue

    with pytest.raises(Unsupported):
        on_machine(stubborn)


def test_arguments_that_only_the_real_builtin_takes_end_the_run():
    def forgiving():
        try:
            return collections.OrderedDict.fromkeys(iterable="ab")
        except TypeError:
            return None

    assert forgiving()
    with pytest.raises(TypeError):
        on_machine(forgiving)


def test_a_wrong_call_of_the_users_own_function_can_be_caught():
    def retrying(function):
        try:
            return function(1, 2)
        except TypeError:
            return function(1)

    assert on_machine(retrying, lambda a: a + 1) == 2


def test_code_with_no_rule_is_refused():
    async def waiting(other):
        await other

    with pytest.raises(Unsupported) as refusal:
        on_machine(waiting, None)
    assert "GET_AWAITABLE" in refusal.value.fallback.cause


@pytest.mark.parametrize("module", [collections, dataclasses, functools, textwrap])
def test_whole_modules_can_be_rewritten_with_their_lines(module):
    classes = [cls for cls in vars(module).values() if isinstance(cls, type)]
    functions = [f for owner in (module, *classes) for f in vars(owner).values() if inspect.isfunction(f)]
    codes = [
        f.__code__
        for f in functions
        if not any("__qualname__" in getattr(c, "co_names", ()) for c in f.__code__.co_consts)
    ]
    for code in codes:
        assert {line for *_, line in rewrite(code).co_lines()} <= {line for *_, line in code.co_lines()}
    assert len(codes) > 10


@pytest.mark.parametrize("column", [100, 127, 128, 200, 300])
def test_a_long_line_leaves_the_line_table_as_long_as_the_code(column):
    scope = {}
    exec(f"def wide(x):\n    y = x.real\n    y = {'y'.rjust(column - 8)}\n    return y.imag", scope)
    code = rewrite(scope["wide"].__code__)
    assert [*code.co_lines()][-1][1:] == (len(code.co_code), 4)
