"""Makes a plan callable, as one generated function that checks, gathers, calls, writes back and returns."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from ...plan import paths
from ...plan.constants import differs
from ...plan.errors import Fallback, Place
from ...plan.plans import Plan
from .. import torch_api
from ..chain.chain import Chain, within
from ..chain.links import GuardFailure, scalar
from ..native import loader
from ..run import opaque, randomness
from ..source import SIZE_NAMES, accepts, as_tuple, function_source, identifier, or_miss, renumbered, run_source
from . import effect_source, guard_cache, inline_cache, tensor_guards
from .guard_source import GuardWriter
from .lazy_guards import LazyGuards
from .read_walker import ACCESSOR_HELPERS

MISS: Any = object()  # what a generated call returns when a guard fails

_ERRORS = RuntimeError, IndexError, AssertionError, ValueError  # what operators raise

Generated = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]  # takes the fields of a Call


class Variant:
    """``call`` runs the plan. ``probe`` only checks it, and returns the inputs that the kernels would get.

    ``call`` misses until ``attach`` gives it the builds, which is done only once the guards have been seen to hold.
    """

    def __init__(self, plan: Plan, name: str, uses_extension: bool = False) -> None:
        self.plan, self.name, self._uses_extension = plan, name, uses_extension
        self.chain: Chain | None = None
        self.fallback: Fallback | None = None
        self.threads = torch.get_num_threads()  # kernels are built for a thread count; plans are not
        self.failed_at: Place | None = None  # where a guard on a tensor's value last failed
        self.earlier: list[Plan] = []  # the plans of the variants that missed before this one was made
        self.call: Generated = lambda *_: MISS
        self._namespace: dict[str, Any] = {
            **{**ACCESSOR_HELPERS, **effect_source.HELPERS, **torch_api.NAMESPACE, **SIZE_NAMES},
            **{"MISS": MISS, "objects": plan.objects, "differs": differs, "scalar": scalar},
            **{"alike": tensor_guards.alike, "overlap": tensor_guards.overlap},
            "function_mode_count": torch_api.function_mode_count,
            "dispatch_mode_count": torch_api.dispatch_mode_count,
            "bump_versions": torch_api.bump_versions,
            **{"versions_of": torch_api.versions_of, "set_versions": torch_api.set_versions},
            "current_gpu": torch_api.current_gpu,
        }
        self._namespace |= LazyGuards(self._namespace, {**plan.state, "threads": self.threads}, plan.tensors).names()
        self._writer = writer = GuardWriter(plan, self._namespace)
        self._inputs = [*plan.build_symbols, *map(self._input_source, plan.inputs)]
        self._effects = [] if plan.fallback else list(effect_source.effect_lines(writer))

        stable = guard_cache.stable_reads(plan)
        guards = [*writer.reads((index for index in range(len(plan.reads)) if index not in stable), "return MISS")]
        guards += writer.distinct((group for group in plan.distinct if not stable.issuperset(group)), "return MISS")
        guards += writer.tensors()
        self.gather = guard_cache.Gather(writer, name, stable)
        self._guards = [
            *writer.state(),
            "references = cached_references(fn, self)",
            "if references is None and (references := gather_again(fn, self)) is None: return MISS",
            f"{as_tuple(writer.names[index] for index in self.gather.exported)} = references",
            *or_miss(guards, "return MISS"),
        ]
        probe = function_source("probe(fn, self, args, kwargs)", [*self._guards, f"return [{', '.join(self._inputs)}]"])
        self.probe: Generated = run_source(probe, name, self._namespace)["probe"]
        self._source = ""
        self._cache_entry: inline_cache.CacheEntry | None = None

    def _input_source(self, source: int | str) -> str:
        if isinstance(source, str):
            return source
        return f"{self._writer.names[source]}.clone()" if source in self.plan.copied else self._writer.names[source]

    @property
    def source(self) -> str:
        return f"{self.gather.source()}\n\n{self._source}"

    def inputs(self, *call: Any) -> Any:
        """Return what ``probe`` does, or MISS if the builds' own guards on the symbols fail."""
        inputs = self.probe(*call)
        if inputs is MISS or self.chain is None or accepts(self.chain.guards, inputs[: len(self.plan.build_symbols)]):
            return inputs
        return MISS

    def fits(self, call: paths.Call) -> bool:
        """Tell whether all guards hold. For guards on tensor values this makes a dry run, with no side effect."""
        inputs = self.inputs(*call)
        if inputs is not MISS and self.chain and self.chain.speculation:
            try:
                self.chain.speculation.dry_run(inputs)
            except GuardFailure as failure:
                self.failed_at = failure.place
                return False
            except _ERRORS:  # the real call will raise it again
                pass
        return inputs is not MISS

    @property
    def has_cache_entry(self) -> bool:
        return self._cache_entry is not None

    def cache_entry(self) -> inline_cache.CacheEntry | None:
        """Return what the inline cache needs in order to run this variant, or None while it may not."""
        entry = self._cache_entry
        is_usable = entry and self._namespace["kernels"] is entry.kernels and not torch_api.is_profiling()
        return entry if is_usable else None

    def serves(self, fn: object, owner: object) -> bool:
        """Tell whether the guards on the layer itself hold, whatever the arguments."""
        return self.gather.function(fn, owner) is not None

    def attach(self, chain: Chain | None, eagerly: Callable[..., object]) -> None:
        """Generate ``call``. It calls ``eagerly(error, *call)`` for a fallback plan, and after kernels that raise."""
        self.chain, extension = chain, loader.support if self._uses_extension else None
        self.gather.cache(extension)
        if extension:
            self._namespace.update(alike=extension.alike, overlap=extension.overlap)
        self._namespace["eagerly"] = eagerly
        body = ["return eagerly(None, fn, self, args, kwargs)"] if chain is None else self._run(chain)
        function = f"call_{identifier(self.name)}"
        self._source = function_source(f"{function}(fn, self, args, kwargs)", [*self._guards, *body])
        self.call = run_source(self._source, self.name, self._namespace)[function]
        if chain is not None:
            self._cache_entry = inline_cache.entry_for(self.plan, chain, self._namespace, self.gather)

    def reattach(self) -> None:
        """Generate ``call`` again, to use the C++ extensions that have just been loaded."""
        self.attach(self.chain and self.chain.again(), self._namespace["eagerly"])

    @contextlib.contextmanager
    def recording(self, calls: list[tuple[Any, list[Any]]]) -> Iterator[None]:
        """Within the block, append each call's bare forward kernels and their inputs to ``calls``."""
        kernels = self._namespace.get("kernels")

        def record(inputs: list[object]) -> object:
            assert self.chain and kernels
            calls.append((self.chain.bare(), [x.detach() if torch.is_tensor(x) else x for x in inputs]))
            return kernels(inputs)

        self._namespace["kernels"] = record
        try:
            yield
        finally:
            self._namespace["kernels"] = kernels

    def _run(self, chain: Chain) -> Iterator[str]:
        plan = self.plan
        symbols = [text if text.isidentifier() else f"({text})" for text in plan.build_symbols]
        for guard in (renumbered(guard, symbols) for guard in chain.guards):
            if guard not in plan.conditions:
                yield f"if not ({guard}): return MISS"
        profiled = within(lambda: torch.profiler.record_function(f"aotmod::{self.name}"), chain.run)
        self._namespace.update(kernels=chain.run, profiled_kernels=profiled, recover=self._recover)
        outputs = as_tuple(f"out{index}" for index in range(chain.output_count))
        if chain.is_random:
            self._namespace["random_state"] = chain.random_state
            yield f"before = random_state({as_tuple(plan.build_symbols)})"
        if plan.unversioned:
            yield f"versions = versions_of({as_tuple(self._writer.names[index] for index in plan.unversioned)})"
        yield "try:"
        yield f"    {outputs} = (profiled_kernels if {torch_api.PROFILING} else kernels)([{', '.join(self._inputs)}])"
        yield from ["except Exception as error:", "    errors = [error]", "else:", "    errors = None"]
        if plan.mutated and not plan.links:
            yield f"if not errors: bump_versions({as_tuple(self._writer.names[index] for index in plan.mutated)})"
        if plan.unversioned:
            yield "set_versions(*versions)"
        before = "before" if chain.is_random else "None"  # an eager call must not run inside that `except`
        yield f"if errors: return recover(errors.pop(), {before}, fn, self, args, kwargs)"
        yield from self._effects

    def _recover(self, error: BaseException, before: randomness.States | None, *call: Any) -> object:
        """Rerun a call eagerly after its kernels raised, so that the user gets eager's own error and state."""
        if isinstance(error, GuardFailure):
            return self._after_guard_failure(error, before or {}, *call)
        chain, may_have_updated = self.chain, isinstance(error, torch.OutOfMemoryError) and self.plan.mutated
        if not chain or not isinstance(error, Exception if chain.has_custom_operators else _ERRORS) or may_have_updated:
            raise error  # such as a signal handler's
        randomness.rewind(before or {}, lambda: chain.draw_again(self.probe(*call)))
        with opaque.Resuming(error) if chain.has_effects else contextlib.nullcontext():
            return self._namespace["eagerly"](error, *call)

    def _after_guard_failure(self, failure: GuardFailure, before: randomness.States, *call: Any) -> Any:
        """Rewind the random state and miss, or else fall back for good: fresh draws would favour some branches."""
        speculation = self.chain and self.chain.speculation
        assert speculation
        if not self.fallback and randomness.rewind(before, lambda: speculation.on_copies(self.probe(*call))):
            return MISS
        cause = "decides by a value after a random draw, while another thread draws from the same generator"
        self.fallback = self.fallback or Fallback(cause, "Give that thread a generator of its own.", *failure.place)
        self._namespace["kernels"] = self._namespace["profiled_kernels"] = _always_fail
        return self._namespace["eagerly"](None, *call)


def _always_fail(inputs: list[object]) -> NoReturn:
    raise GuardFailure(("<unknown>", 0))
