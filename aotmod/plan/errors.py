"""Defines the errors and the warning that users see."""

import linecache
import logging
import os
import re
import sys
import types
import warnings
from dataclasses import dataclass

Place = tuple[str, int]  # a file and a line

log = logging.getLogger("aotmod")
warned: set[object] = set()  # the keys of the warnings that have been given


class CompileError(RuntimeError):
    """A call cannot be compiled, and may not run eagerly."""


class ArtifactError(RuntimeError):
    """An artifact cannot be written or opened."""


class EagerFallbackWarning(UserWarning):
    """A call ran eagerly. The message names the line, the cause and the repair."""


@dataclass(frozen=True)
class Fallback:
    """Says why calls run eagerly. ``cause`` continues a sentence that starts with the file and line."""

    cause: str
    repair: str
    file: str = "<unknown>"
    line: int = 0

    @property
    def key(self) -> tuple[str, int, str]:
        """Return what two fallbacks share if one warning serves both."""
        return self.file, self.line, self.cause[:24]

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


_STANDARD = re.escape(os.path.dirname(os.__file__))
_INSTALLED = re.compile(rf"<frozen|({_STANDARD}|.*[/\\](site|dist)-packages)[/\\]")


def is_installed(file: str) -> bool:
    """Tell whether a file is a library's or Python's own, which the user cannot be asked to edit."""
    return bool(_INSTALLED.match(file))


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0][:300]


def warn_once(message: str, category: type[Warning] = RuntimeWarning, key: object = None) -> None:
    """Warn at the user's line, once for each ``key``, which defaults to the message."""
    if (key or message) not in warned:
        warned.add(key or message)
        warnings.warn(message, category, stacklevel=users_frame()[1])


def users_frame() -> tuple[types.FrameType, int]:
    """Return the nearest frame outside aotmod and torch, and its ``stacklevel`` as seen from this function's caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("aotmod", "torch"):
        frame, level = frame.f_back, level + 1
    return frame, level
