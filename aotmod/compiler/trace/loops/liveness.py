"""Finds the variables that a frame will not read again before it assigns to them."""

import dis
import functools
import types

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_JUMPS = ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD")


def dead_variables(frame: types.FrameType) -> frozenset[str]:
    return _dead(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=256)
def _dead(code: types.CodeType, offset: int) -> frozenset[str]:
    """Search from an instruction, and from every exception handler, for a read of each variable."""
    if not {"locals", "vars", "super"}.isdisjoint(name for name in code.co_consts if type(name) is str):
        return frozenset()
    program = dis.Bytecode(code)
    instructions = list(program)
    places = {instruction.offset: index for index, instruction in enumerate(instructions)}
    handlers = [entry.target for entry in getattr(program, "exception_entries", ())]
    handlers += (each.argval for each in instructions if each.opname.startswith("SETUP_") and each.argval)
    starts = [places[at] for at in (max(at for at in places if at <= offset), *handlers)]

    def is_read(name: str) -> bool:
        pending, seen = list(starts), set()
        while pending:
            if (index := pending.pop()) in seen:
                continue
            seen.add(index)
            opname, opcode, argument = (getattr(instructions[index], part) for part in ("opname", "opcode", "argval"))
            if opcode in dis.haslocal and name in (argument if type(argument) is tuple else [argument]):
                if opname in ("STORE_FAST", "STORE_FAST_STORE_FAST"):
                    continue
                if opname != "STORE_FAST_LOAD_FAST" or argument[0] != name:
                    return True
                continue
            pending += [places[argument]] if opcode in (*dis.hasjrel, *dis.hasjabs) else []
            pending += [] if opname in _ENDS or opname.startswith(_JUMPS) else [index + 1]
        return False

    return frozenset(name for name in code.co_varnames if name not in code.co_cellvars and not is_read(name))
