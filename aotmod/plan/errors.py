"""The errors and the warning that users see."""

from __future__ import annotations

import linecache
from dataclasses import dataclass


class CompileError(RuntimeError):
    """A call cannot be compiled, and may not run eagerly."""


class ArtifactError(RuntimeError):
    """An artifact cannot be written or opened."""


class EagerFallbackWarning(UserWarning):
    """A call ran eagerly. The message names the line, the cause and the repair."""


@dataclass(frozen=True)
class Fallback:
    """Why calls run eagerly. ``cause`` is a predicate whose subject is the line."""

    cause: str
    repair: str
    file: str = "<unknown>"
    line: int = 0

    def message(self, name: str) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        source = linecache.getline(self.file, self.line).strip()
        lines = [f"{name} runs eagerly: {place} {self.cause}", source and f"    {source}", self.repair]
        return "\n".join(filter(None, lines))


SCAN_REPAIR = """A loop whose steps differ is unrolled for each length. aotmod.scan traces one step for all:
    def step(carry, x):
        ...
        return carry, y
    carry, ys = aotmod.scan(step, init, xs)"""


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0][:300]
