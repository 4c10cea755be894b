"""Finds the line of the user's code that is running, and ends a run early."""

import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from typing import NoReturn

from ...plan.errors import Fallback, Place, is_installed, is_own
from ...runtime import interrupts
from .rewrite import HOOK, loop_lines

MOVE_OUT = "A graph cannot repeat this. Move it out of the compiled code."
PASS_TENSORS = "Hold it as a tensor or a plain Python value."

_Line = tuple[types.FrameType, int]


class Stop(BaseException):
    """Ends a run. It is a ``BaseException``, so that a user's ``except Exception`` lets it through."""


class Unsupported(Stop):
    """The code did something that can be neither guarded nor replayed."""

    def __init__(self, fallback: Fallback) -> None:
        self.fallback = fallback


class Frames:
    """Inspects the rewritten frames. Those of ``libraries`` and of the standard library are not the user's."""

    def __init__(self, start: Place, libraries: Iterable[str]) -> None:
        self.start = start
        self._libraries = {*sys.stdlib_module_names, "aotmod", *libraries}
        self._ending: BaseException | None = None
        self.last_loop: Place | None = None
        self.instructions = 0  # how many have called their hook
        self.answers: list[object] = []  # the plain values that they have given, which decide the way through the code

    def close(self) -> None:
        self._ending = GeneratorExit()
        self.answers.clear()

    def abort(self, reason: BaseException) -> NoReturn:
        """Raise ``reason`` now and at every later instruction, so that no ``except`` or ``finally`` can act on it."""
        raise self.abort_soon(reason)

    def abort_soon(self, reason: BaseException) -> BaseException:
        """Abort from the next instruction on. Return the earliest reason, which is the one that is raised."""
        self._ending = self._ending or reason
        return self._ending

    def refuse(self, cause: str, repair: str = MOVE_OUT, place: Place | None = None) -> NoReturn:
        self.abort(Unsupported(self.fallback(cause, repair, place)))

    def fallback(self, cause: str, repair: str, place: Place | None, error: BaseException | None = None) -> Fallback:
        """Blame ``place``, or else the line that is running or raised. If that is a library's, add the user's own."""
        lines = reversed(list(traceback.walk_tb(error.__traceback__))) if error else _lines()
        places = [(frame.f_code.co_filename, line) for frame, line in lines if line and HOOK in frame.f_globals]
        places = [
            each for each in (place, *places, self.start) if each and each[0] != "<string>" and not is_own(each[0])
        ]
        place = place or self.place(error)
        users = next((each for each in places if not is_installed(each[0])), None)
        if users is None or users == places[0]:
            return Fallback(cause, repair, *place)
        return Fallback(cause, repair, *users, place if is_installed(place[0]) else places[0])

    def check(self) -> None:
        if self._ending is not None:
            raise self._ending
        interrupts.deliver()

    def frame(self) -> types.FrameType | None:
        """Return the innermost rewritten frame."""
        return next((frame for frame, _ in _lines()), None)

    def stack(self) -> list[types.FrameType]:
        """Return the rewritten frames, from the innermost outwards."""
        return [frame for frame, _ in _lines()]

    def is_users(self, frame: types.FrameType | None) -> bool:
        if frame is None or frame.f_code.co_filename == "<string>" and frame.f_code.co_name.startswith("__"):
            return False  # a method that `dataclasses` generated
        module = _module(frame)
        return module == "__main__" or module.partition(".")[0] not in self._libraries

    def place(self, error: BaseException | None = None) -> Place:
        """Return the user's line that is running, or that ``error`` came from."""
        line = self._users_line(reversed(list(traceback.walk_tb(error.__traceback__))) if error else _lines())
        return (line[0].f_code.co_filename, line[1] or line[0].f_code.co_firstlineno) if line else self.start

    def caller(self, level: int = 1) -> tuple[str, int, str, str]:
        """Return the file, line, function and module that a ``stacklevel`` names, going no further out than the run."""
        lines = [line for line in _lines() if _module(line[0]).partition(".")[0] not in ("logging", "aotmod")]
        frame, number = lines[min(max(level, 1), len(lines)) - 1]
        return frame.f_code.co_filename, number, frame.f_code.co_name, _module(frame)

    def loop(self) -> Place | None:
        """Return the user's running line if a loop starts there."""
        line = self._users_line(_lines())
        return self.place() if line and line[1] in loop_lines(line[0].f_code) else None

    def note_loop(self) -> None:
        if self.is_users(self.frame()):
            self.last_loop = self.loop() or self.last_loop

    def note_while(self) -> None:
        if self.is_users(self.frame()):
            self.last_loop = self.place()

    def library_call(self) -> str:
        """Return the name of the library function that the user's line is inside, or an empty string."""
        name = ""
        for frame, _ in _lines():
            if self.is_users(frame):
                return name
            if not (module := _module(frame)).startswith("aotmod"):
                name = f"{module}.{frame.f_code.co_name}"
        return ""

    def _users_line(self, lines: Iterable[_Line]) -> _Line | None:
        """Return the user's innermost line, or else the outermost, as for a library's layer compiled by itself."""
        found = None
        for line in lines:
            if HOOK in line[0].f_globals:
                found = line
                if self.is_users(line[0]):
                    break
        return found


def _module(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _lines() -> Iterator[_Line]:
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if HOOK in frame.f_globals:
            yield frame, frame.f_lineno
        frame = frame.f_back
