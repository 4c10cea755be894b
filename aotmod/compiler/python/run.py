"""Puts a machine together, and runs one call on it."""

from __future__ import annotations

from typing import Any

from ...plan import paths
from . import accelerators, attributes, classes, containers, functions, operators, output, process, pure
from .host import Host
from .instructions import Instructions
from .machine import Machine
from .reads import Reads

_FINDERS = (
    attributes.find,
    operators.models.find,
    containers.models.find,
    functions.find,
    process.find,
    output.models.find,
    classes.find,
    pure.find,
    accelerators.find,
)


def make_machine(reads: Reads, host: Host) -> Machine:
    return Machine(reads, host, _FINDERS, lambda *function: Instructions(*function).hook)


def run(m: Machine) -> Any:
    """The call's result. Its reads are then in ``m.reads``, and its writes in ``m.overlay``."""
    see, step, constant = m.outside.see, m.outside.step, m.reads.constant
    fn, owner = see(paths.FN), see(paths.SELF)
    args = [step(paths.ARGS, "index", position) for position in range(constant(paths.ARGS, "len"))]
    kwargs = {name: step(paths.KWARGS, "item", name) for name in constant(paths.KWARGS, "keys")}
    result = m.call(fn, *([] if owner is None else [owner]), *args, **kwargs)
    m.course.check()
    process.check_variables(m)
    return result
