"""What the three reports have in common."""

from __future__ import annotations

import dataclasses
import html
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any


class Report:
    """A dataclass that prints as text, in a terminal or a notebook."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)  # type: ignore[call-overload]


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column goes to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def ranges(names: Iterable[str]) -> str:
    """Names that differ only in their last number, as ``layers.0-99``."""
    groups: dict[tuple[str, str], list[int]] = {}
    for name in names:
        stem, number, rest = re.fullmatch(r"(.*?)(?:(0|[1-9]\d*)(\D*))?", name).groups("")  # type: ignore[union-attr]
        groups.setdefault((stem, rest), []).extend([int(number)] if number else ())
    texts = []
    for (stem, rest), numbers in groups.items():
        runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
        spans = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
        texts.append(f"{stem}{','.join(spans)}{rest}")
    return ", ".join(texts)
