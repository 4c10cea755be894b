"""Puts a plan into words, for messages and for ``explain``."""

import itertools
import os
import re
from collections.abc import Iterable

from .constants import decode
from .paths import label, root
from .plans import Plan

# Python's own names for the parts of a function or a class, and what they are called here.
_PLAIN = {
    r"\.__(func|wrapped)__|\.__aotmod_base__": "",
    r"\.__mro__": ".bases",
    r"\.__closure__": ".captured",
    r"\.__(globals|code|defaults|kwdefaults|builtins)__": r".\1",
}
_CONTEXT = 24  # characters
_INTERNALS = re.compile(r"__\w+__|\b(vars|type|cell)\(|^fn\b|\._(parameters|buffers|modules|call_impl|\w+_hooks)\b")


def ranges(names: Iterable[str], pattern: str = r"(.*?)(?:(0|[1-9]\d*)(\D*))?") -> list[str]:
    """Merge names that differ only in one number, by default their last: ``layers.0-99``."""
    groups: dict[tuple[str, str, bool], list[int]] = {}
    for name in names:
        stem, number, rest = re.fullmatch(pattern, name, re.DOTALL).groups("")  # type: ignore[union-attr]
        groups.setdefault((stem, rest, bool(number)), []).extend([int(number)] if number else ())
    texts = []
    for (stem, rest, _), numbers in groups.items():
        runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
        spans = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
        texts.append(f"{stem}{','.join(spans)}{rest}")
    return texts


def for_all_layers(lines: Iterable[str]) -> list[str]:
    """Merge lines of the form ``path: text`` that differ only in the first index of their paths."""
    return ranges(lines, r"(.*?)(?:(?<=[a-z][.\[])(0|[1-9]\d*)(.*: .*))?")


def input_paths(plan: Plan) -> list[str]:
    return [label(plan.reads, source) if isinstance(source, int) else by_path(plan, source) for source in plan.inputs]


def sizes(numbers: Iterable[object]) -> str:
    return f"({', '.join(map(str, numbers))})"


def summary(plan: Plan) -> str:
    """Describe a plan by its grad mode and the shapes of its first tensor arguments."""
    given = [tensor for tensor in plan.tensors if root(plan.reads, tensor.read) in ("args", "kwargs")]
    shapes = [f"{label(plan.reads, t.read)} {sizes(t.spec.size)}" for t in given[:3]]
    text = ", ".join([f"grad mode {'on' if plan.state['grad mode'] else 'off'}", *shapes])
    return f"{text}, ..." if given[3:] else text


def guards(plan: Plan) -> dict[str, str]:
    """Return a plan's guards on values, by path. Those on code, classes and empty hooks are only counted."""
    everything = _guards(plan)
    shown = {
        path: text
        for path, text in everything.items()
        if not (_INTERNALS.search(path) or _INTERNALS.search(text) or text == "MISSING")
        if text in ("<Tensor>", "<Parameter>") or not text.startswith("<")
    }
    conditions = " and ".join(_conditions(plan)) or "any"
    return shown | {"sizes": conditions, "code, classes and hooks": f"{len(everything) - len(shown)} guards"}


def _guards(plan: Plan) -> dict[str, str]:
    found = {name: repr(value) for name, value in plan.state.items()}
    for index, read in enumerate(plan.reads):
        if read.name and read.guard == "pin":  # a marker as a default, whose name other functions may use too
            continue
        if read.guard == "const":
            found[label(plan.reads, index)] = repr(decode(read.expect))
        elif read.guard == "same" and plan.reads[read.expect].guard == "tensor":
            found[label(plan.reads, index)] = f"is {label(plan.reads, read.expect)}"
        elif read.guard in ("pin", "kind", "same"):  # which path met an object first is an accident
            first = plan.reads[read.expect] if read.guard == "same" else read
            found[label(plan.reads, index)] = f"<{first.expect or 'object'}>"
    for tensor in plan.tensors:
        path, spec = label(plan.reads, tensor.read), tensor.spec
        found[path] = "<Parameter>" if tensor.parameter else "<Tensor>"
        found |= {f"{path}.dtype": spec.dtype, f"{path}.device": spec.device}
        found[f"{path}.shape"] = sizes(spec.size)
        found[f"{path}.stride()"] = sizes(spec.stride)
        if tensor.requires_grad is not None:
            found[f"{path}.requires_grad"] = repr(tensor.requires_grad)
    return found


def _conditions(plan: Plan) -> list[str]:
    return [by_path(plan, condition) for condition in plan.conditions]


def by_path(plan: Plan, expression: str) -> str:
    """Replace each symbol and scalar in an expression by the path that it is read from."""

    def path(name: re.Match[str]) -> str:
        if name[1] == "n":
            scalar = plan.scalars[int(name[2])]
            return label(plan.reads, scalar) if isinstance(scalar, int) else f"({by_path(plan, scalar)})"
        read, source, dim = plan.symbols[name[0]]
        return label(plan.reads, read) + ("" if source == "value" else f".{source}({dim})")

    return re.sub(r"\b([sn])(\d+)\b", path, expression)


def plainly(text: str) -> str:
    for pattern, replacement in _PLAIN.items():
        count = 1
        while count:
            text, count = re.subn(pattern, replacement, text)
    return text


def change(path: str, old: str, new: str) -> str:
    """Return ``path: old -> new``. Of long values, show only the part that differs, and a little around it."""
    if max(len(old), len(new)) > 3 * _CONTEXT:
        start = len(os.path.commonprefix([old, new]))
        end = len(os.path.commonprefix([old[start:][::-1], new[start:][::-1]]))
        start, end = max(start - _CONTEXT, 0), max(end - _CONTEXT, 0)
        stops = [(text, min(len(text) - end, start + 10 * _CONTEXT)) for text in (old, new)]
        old, new = ("..." * bool(start) + text[start:stop] + "..." * (stop < len(text)) for text, stop in stops)
    return f"{path}: {old} -> {new}"


def changes(plan: Plan, earlier: list[Plan]) -> list[str]:
    """Return how a plan differs from the most similar earlier one, as lines of the form ``path: old -> new``."""
    new, ours = (_guards(plan), _conditions(plan)) if earlier else ({}, [])

    def since(other: Plan) -> list[str]:
        found = [change(path, old, new[path]) for path, old in _guards(other).items() if new.get(path, old) != old]
        if found:
            return for_all_layers(map(plainly, found))
        theirs = _conditions(other)
        only = [next((c for c in these if c not in those), "any") for these, those in ((theirs, ours), (ours, theirs))]
        return [] if only == ["any", "any"] else [f"sizes: {only[0]} -> {only[1]}"]

    return min(filter(None, map(since, reversed(earlier))), key=len, default=[])
