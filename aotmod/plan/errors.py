"""Defines the errors and the warning that users see."""

import linecache
import logging
import os
import re
import sys
import traceback
import types
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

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
    library: Place | None = None  # the library's line that has the cause, if the user's only leads to it

    @property
    def key(self) -> tuple[str, int, str]:
        """Return what two fallbacks share if one warning serves both."""
        return *(self.library or (self.file, self.line)), self.cause[:24]

    def for_user(self) -> "Fallback":
        """Return it with a line and a repair of the user's own. In place of a library's line, that is the caller's."""
        if not self.library and is_installed(self.file) and (caller := next(_users_callers(), None)):
            self = replace(self, file=caller[0], line=caller[1], library=(self.file, self.line))
        if not self.library:
            return self
        kept = " ".join(sentence for sentence in re.split(r"(?<=\.) ", self.repair) if not _MOVING.search(sentence))
        repair = f"{kept}\nIf that means editing the library" if kept else "You need not edit the library"
        return replace(self, repair=f"{repair}: {_AROUND_LIBRARY}")

    def message(self, name: str) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        lines = [f"{name} runs eagerly: {place} {self.cause}", _quoted(self.file, self.line)]
        if self.library:
            lines += ["by way of {}:{}".format(*self.library), _quoted(*self.library)]
        return "\n".join(filter(None, [*lines, self.repair]))


def _quoted(file: str, line: int) -> str:
    return (source := linecache.getline(file, line).strip()) and f"    {source}"


def _users_callers() -> Iterator[Place]:
    places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    return (place for place in places if not is_installed(place[0]) and not is_own(place[0]))


_MOVING = re.compile(r"\b(Move|outside|cannot repeat)\b")  # advice to take a line out of the compiled code
_AROUND_LIBRARY = (
    "compile only the code or the modules around that call. Without strict=True, those modules run compiled."
)
SCAN_REPAIR = """A loop whose steps differ is unrolled for each length. aotmod.scan traces one step for all:
    def step(carry, x):
        ...
        return carry, y
    carry, ys = aotmod.scan(step, init, xs)"""


_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = re.escape(os.path.dirname(os.__file__))
_INSTALLED = re.compile(rf"<frozen|({_STANDARD}|.*[/\\](site|dist)-packages)[/\\]")


def is_installed(file: str) -> bool:
    """Tell whether a file is a library's or Python's own, which the user cannot be asked to edit."""
    return bool(_INSTALLED.match(file))


def is_own(file: str) -> bool:
    """Tell whether a file is aotmod's, or code that it has generated."""
    return file.startswith((_PACKAGE, "<aotmod"))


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
