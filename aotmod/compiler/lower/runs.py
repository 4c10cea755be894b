"""Writes one run of translated statements as a native function, and decides where its temporaries live."""

from __future__ import annotations

import collections
import re
from typing import Any

from .statements import Buffer, Statement, Translator, dtype_code, item_size
from .wrapper import NotNative

FRAME_BYTES = 1 << 16  # for small temporaries of a fixed size, which then cost no allocation each
PART_LINES = 256  # in one C++ function, so that its use of the stack does not grow with the graph


class Run:
    """A line is C++, or a pair of a name and the C++ for its value."""

    def __init__(self, statements: list[Statement], outputs: list[str], translator: Translator) -> None:
        self._statements, self._outputs = statements, outputs
        self._integers, self._dtypes = translator.integers, translator.dtypes
        self._roots: dict[str, str] = {}  # for each view, the name of the tensor that owns its memory
        self._first_use: dict[str, int] = {}  # by a statement that does more than make a view
        self._last_use: dict[str, int] = {}
        for index, statement in enumerate(statements):
            for name, origin in statement.defines.items():
                self._roots[name] = self._root(origin) if isinstance(origin, str) else name
            self._last_use |= dict.fromkeys(map(self._root, (*statement.reads, *statement.defines)), index)
            if any(isinstance(line, str) for line in statement.lines or ()):
                for name in (*statement.reads, *statement.defines):
                    self._first_use.setdefault(self._root(name), index)
        self._escaping = set(map(self._root, outputs))
        self._lines: list[Any] = []
        self._cleanup: dict[str, str] = {}
        self._memory: list[str] = []
        self._room = FRAME_BYTES
        self._spare: set[str] = set()  # the inputs whose memory a temporary may yet take over

    def _root(self, name: str) -> str:
        return self._roots.get(name, name)

    def take(self, inputs: list[str], done: list[str], layouts: dict[str, str | None]) -> None:
        """The caller has no more use for those that are ``done``."""
        self._lines += [(name, f"call.integer({i})") for i, name in enumerate(inputs) if name in self._integers]
        for index, name in enumerate(inputs):
            if name not in self._integers and (name in self._last_use or name in self._escaping):
                ours = name in done and name not in self._escaping
                self._lines.append(
                    (name, f"call.input({index}, {dtype_code(self._dtypes.get(name, ''))}, {int(ours)})")
                )
                self._lines += [f"call.check_layout({name}, {layouts[name]});"] if layouts.get(name) else []
                if ours:
                    self._cleanup[name] = f"call.drop({index});"
                    self._spare.add(name)

    def _allocate(self, name: str, buffer: Buffer) -> str:
        layout, itemsize = f"{buffer.size}, {buffer.stride}", item_size(buffer.dtype)
        if name in self._escaping:
            return f"call.tensor({layout}, {itemsize}, {dtype_code(buffer.dtype)})"
        if buffer.bytes and buffer.bytes <= self._room // 2:
            self._room -= buffer.bytes
            self._memory.append(f"alignas(64) char {name}_memory[{buffer.bytes}];")
            return f"view({name}_memory, {itemsize}, -1, {layout})"
        self._cleanup[name] = f"call.release({name});"
        if spent := self._take_spent_input(name):
            return f"call.scratch_over({spent}, {layout})"
        return f"call.scratch({layout}, {itemsize})"

    def _take_spent_input(self, name: str) -> str | None:
        """One that is read for the last time, element by element, as this temporary is first written."""
        statement = self._statements[index := self._first_use.get(name, 0)]
        if name not in (written := set(map(self._root, statement.writes_in_step))):
            return None
        for root in (root for root in map(self._root, statement.reads) if root not in written):
            if root in self._spare and self._last_use[root] == index and self._dtypes[root] == self._dtypes[name]:
                self._spare.remove(root)
                return root
        return None

    def source(self, function: str) -> str:
        lines = self._lines
        for index, statement in enumerate(self._statements):
            for line in statement.lines or ():
                lines.append((line[0], self._allocate(*line)) if isinstance(line[1], Buffer) else line)
            lines += [line for name, line in self._cleanup.items() if self._last_use[name] == index]
        defined = {line[0] for line in lines if isinstance(line, tuple)}
        for name in self._outputs:
            if name not in defined and name != "None":
                raise NotNative(f"it returns {name}")
            kind = "_none" if name == "None" else "_integer" * (name in self._integers)
            lines.append(f"call.output{kind}({'' if name == 'None' else name});")

        parts = [lines[start : start + PART_LINES] for start in range(0, len(lines), PART_LINES)]
        uses = collections.Counter(word for part in parts for word in set(re.findall(r"\w+", repr(part))))
        shared = {name for name in defined if uses[name] > 1}
        members = [*self._memory, *(f"{self._type(name)} {name};" for name in sorted(shared))]
        for number, part in enumerate(parts):
            body = "\n    ".join(self._text(line, shared) for line in part)
            members.append(f"[[gnu::noinline]] void part{number}(Call& call) {{\n    {body}\n  }}")
        members.append(f"void run(Call& call) {{ {' '.join(f'part{i}(call);' for i in range(len(parts)))} }}")
        frame = "\n  ".join([f"namespace {{\nstruct Frame_{function} {{", *members])
        return f'{frame}\n}};\n}}\nextern "C" void {function}(Call& call) {{ run_in<Frame_{function}>(call); }}'

    def _type(self, name: str) -> str:
        return "int64_t" if name in self._integers else "View"

    def _text(self, line: Any, shared: set[str]) -> str:
        if isinstance(line, str):
            return line
        return f"{'' if line[0] in shared else self._type(line[0]) + ' '}{line[0]} = {line[1]};"
