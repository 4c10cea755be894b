"""Converts what earlier releases stored to the current format, the only one that the rest of the package knows."""

from typing import Any

from ..plan.constants import MISSING, encode

Json = dict[str, Any]


def plan(data: Json, version: int) -> Json:
    if version >= 3:
        return data
    if version == 1:
        data["reads"] = [_read(*read) for read in data["reads"]]
    links = data.get("links", ())
    for link in links:
        if link[0] == "grad":
            link[5:] = link[5] if link[5:] else None, "creates=True" in link[2]
    inputs = enumerate(data["inputs"] if links else (), len(data["build_symbols"]))
    data["at_risk"] = [slot for slot, read in inputs if read in data["mutated"]]  # any update may precede an error
    return data


def _read(parent: int, accessor: str, arg: object, guard: str, expect: object) -> list[object]:
    """Convert a read of version 1, which had accessors of its own for ``key in mapping``."""
    if accessor in ("has", "has_at") and guard:
        guard, expect = ("present", None) if expect else ("const", encode(MISSING))
    accessor = {"has": "item", "has_at": "item_at"}.get(accessor, accessor)
    return [parent, accessor, arg, guard, expect]


def build(data: Json, version: int) -> Json:
    """Drop programs from before version 3, which were another back end's. They are remade from the computation."""
    if version >= 3:
        return data
    kept = {name: data[name] for name in ("computation", "machine")}
    return {**kept, "backend": _backend(data["backend"]), "programs": {}, "binaries": [], "verdict": {}}


def by_layers(targets: list[str], version: int) -> set[str]:
    """Return ``Archive.by_layers``. Before version 3, a Sequential of like layers had only those layers' plans."""
    return set(targets) if version < 3 else set()


def options(data: Json, version: int) -> Json:
    """Convert the options of a pickled module."""
    return data if version >= 3 else {**data, "backend": _backend(data["backend"])}


def _backend(name: object) -> object:
    """Rename the default backend, which was called "inductor" before version 3."""
    return "auto" if name == "inductor" else name
