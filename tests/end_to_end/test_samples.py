"""All of PyTorch's own float32 samples of its modules and operators, on the default backend against eager.

No sample may be wrong, and no kernel may need a repair. Only the operators and modules listed here run all their
samples eagerly.
"""

import collections
import copy
import functools

import pytest
import torch
from torch.utils import _pytree as pytree

import aotmod

pytestmark = [pytest.mark.exhaustive, pytest.mark.filterwarnings("ignore")]

SHARDS, TOGETHER = 24, 8  # so many samples of an operator make one graph
# Their results are uninitialised, or are not unique.
UNDEFINED = "empty", "resize", "as_strided", "svd", "pca", "eig", "linalg.lstsq", "jiterator", "sparse"
RUN_EAGERLY = {
    # torch's samples wrap these in a lambda that aotmod cannot trace. Most of those set the seed.
    *"""bernoulli cauchy exponential geometric item log_normal multinomial nn.functional.alpha_dropout
    nn.functional.dropout nn.functional.dropout2d nn.functional.dropout3d
    nn.functional.feature_alpha_dropout.with_train nn.functional.feature_alpha_dropout.without_train
    nn.functional.fractional_max_pool2d nn.functional.fractional_max_pool3d
    nn.functional.multi_head_attention_forward nn.functional.rrelu
    nn.functional.scaled_dot_product_attention normal normal.in_place normal.number_mean rand_like
    randint randint_like randn randn_like uniform""".split(),
    # An unknown native function or argument, a size that depends on values, or a view that cannot be rebuilt.
    *"""histogramdd index_fill nn.functional.linear_cross_entropy.chunked
    nn.functional.linear_cross_entropy.chunked_none view_as_complex""".split(),
}


def observe(function, module, calls):
    """The results, the gradients and the buffers, from copies of the arguments."""
    calls = pytree.tree_map_only(
        torch.Tensor, lambda t: copy.deepcopy(t.detach()).requires_grad_(t.requires_grad), calls
    )
    torch.manual_seed(0)
    results = function(calls)
    ends = [t for t in pytree.tree_leaves(results) if torch.is_tensor(t) and t.requires_grad]
    sources = [t for t in (*pytree.tree_leaves(calls), *module.parameters()) if torch.is_tensor(t) and t.requires_grad]
    weights = [torch.randn(end.shape).to(end.dtype) for end in ends]
    gradients = torch.autograd.grad(ends, sources, weights, allow_unused=True) if ends else ()
    numbers = [leaf for leaf in pytree.tree_leaves(results) if isinstance(leaf, (torch.Tensor, int, float, complex))]
    return numbers, gradients, list(module.buffers())


def compare(name, eager, compiled, modules, calls):
    """What is wrong, if anything is."""
    try:
        wanted = observe(eager, modules[0], calls)
    except Exception:  # a sample that eager itself cannot run in this way
        return []
    try:
        torch.testing.assert_close(observe(compiled, modules[1], calls), wanted, rtol=2e-3, atol=2e-3, equal_nan=True)
    except Exception as error:
        return [f"{name}: {error}"]
    return []


def report(name, compiled):
    found = aotmod.explain(compiled)
    print(name, [variant.check for variant in found.variants], [fallback.cause for fallback in found.fallbacks])
    assert not any("repaired" in variant.check or "replaced" in variant.check for variant in found.variants), name
    return found


def check_fallbacks(reports):
    """`reports` has, by each name, those of its samples."""
    fell_back = {name for name, found in reports.items() if any(each.fallbacks for each in found)}
    built = {name for name, found in reports.items() if any(each.variants and not each.fallbacks for each in found)}
    assert built and fell_back - built == RUN_EAGERLY & reports.keys()


def call_each(function, calls):
    return [function(*args, **kwargs) for args, kwargs in calls]


@pytest.mark.parametrize("shard", range(SHARDS))
def test_operators(shard):
    from torch.testing._internal.common_methods_invocations import op_db

    usable = [op for op in op_db if torch.float32 in op.dtypes and not any(word in op.name for word in UNDEFINED)]
    wrong, reports = [], collections.defaultdict(list)
    for op in usable[shard::SHARDS]:
        samples = op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd)
        calls = [((sample.input, *sample.args), sample.kwargs) for sample in samples]
        for first in range(0, len(calls), TOGETHER):
            aotmod.reset()
            compiled = aotmod.compile(function := functools.partial(call_each, op.op))
            wrong += compare(op.full_name, function, compiled, [torch.nn.Module()] * 2, calls[first : first + TOGETHER])
            reports[op.full_name].append(report(op.full_name, compiled))
    assert not wrong
    check_fallbacks(reports)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_modules(shard):
    from torch.testing._internal.common_modules import module_db

    wrong, reports = [], collections.defaultdict(list)
    for info in module_db[shard::SHARDS]:
        for training in (True, False) if info.train_and_eval_differ else (True,):
            samples = info.module_inputs_func(info, "cpu", torch.float32, requires_grad=True, training=training)
            for sample in (sample for sample in samples if sample.forward_input):
                aotmod.reset()
                module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
                modules = module.train(training), aotmod.compile(copy.deepcopy(module))
                calls = [(sample.forward_input.args, sample.forward_input.kwargs)]
                wrong += compare(info.name, *(functools.partial(call_each, m) for m in modules), modules, calls)
                reports[info.name].append(report(info.name, modules[1]))
    assert not wrong
    check_fallbacks(reports)
