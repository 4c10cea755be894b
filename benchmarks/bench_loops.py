"""Loops that end by a value, beside JAX's while_loop, and a spiking network."""

import functools

import jax
import jax.numpy as jnp
import torch

import aotmod
from bench_steps import as_jax, trained
from harness import race
from recurrent import SpikingNetwork, k_means, newton


def newton_in_jax(a):
    goes_on = lambda x: jnp.abs(x * x - a).max() > 1e-6 * a.max()
    return jax.lax.while_loop(goes_on, lambda x: (x + a / x) / 2, a)


def k_means_in_jax(points, centres):
    def one_round(state):
        rounds, centres, _ = state
        members = jax.nn.one_hot(jnp.square(points[:, None] - centres).sum(-1).argmin(1), len(centres))
        new = members.T @ points / members.sum(0)[:, None].clip(min=1)
        return rounds + 1, new, jnp.abs(new - centres).max() < 1e-4

    return jax.lax.while_loop(lambda state: (state[0] < 100) & ~state[2], one_round, (0, centres, False))[1]


def with_peers(title, function, in_jax, *tensors):
    jitted, arrays = jax.jit(in_jax), list(map(as_jax, tensors))
    calls = {"eager": function, "aotmod": aotmod.compile(function, strict=True)}
    calls = {name: functools.partial(call, *tensors) for name, call in calls.items()}
    return race(title, calls | {"JAX": lambda: jitted(*arrays).block_until_ready()}, rounds=15)


def run():
    a, points = torch.rand(16) * 1000 + 1, torch.randn(200, 2)
    yield with_peers("Newton's method on 16 numbers", newton, newton_in_jax, a).faster("eager", 5).faster("JAX", 1)
    result = with_peers("k-means on 200 points", k_means, k_means_in_jax, points, points[:4].clone())
    yield result.faster("eager", 5).faster("JAX", 1)
    calls = {"eager": newton, "aotmod": aotmod.compile(newton, strict=True)}
    calls = {name: lambda f=f: torch.autograd.grad(f(a).sum(), a) for name, f in calls.items()}
    a.requires_grad_()
    yield race("Newton's method, training", calls, rounds=15)
    steps = trained(SpikingNetwork(), torch.rand(100, 8, 16))
    yield race("a spiking network over 100 steps, training", steps, rounds=15).faster("eager", 10)
