"""Orders the guards and scalars that depend on unbacked numbers. Each comes as soon as its numbers are known."""

from collections.abc import Iterable, Iterator

from ....runtime.source import names_in
from .shapes import Shapes


class Unbacked:
    def __init__(self, shapes: Shapes) -> None:
        self._names, self._known = shapes.unbacked_names(), set[str]()
        self._definitions = {name: shapes.written(text) for name, text in shapes.scalars.unbacked.items() if text}
        self._conditions = {text: names for text in shapes.conditions() if (names := self.within(text))}

    def within(self, text: int | str) -> set[str]:
        """Return the names of the unbacked numbers in some Python."""
        return self._names.intersection(names_in(text) if isinstance(text, str) else ())

    def learn(self, names: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Yield (name, Python) for each scalar that can now be computed, and ("", Python) for each such guard.

        Even an unused scalar is computed, since it may raise.
        """
        self._known.update(names)
        while True:
            for text in [text for text, needed in self._conditions.items() if needed <= self._known]:
                del self._conditions[text]
                yield "", text
            ready = (name for name, text in self._definitions.items() if self.within(text) <= self._known)
            if (name := next(ready, None)) is None:
                return
            self._known.add(name)
            yield name, self._definitions.pop(name)
