import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

import aotmod

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
gc.set_threshold(50_000)  # tracing makes many objects, and each full collection walks torch and transformers


@pytest.fixture(autouse=True)
def fresh_process_state(monkeypatch, tmp_path):
    monkeypatch.setenv("AOTMOD_NO_CACHE", "1")
    monkeypatch.setenv("AOTMOD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("AOTMOD_DISABLE", raising=False)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    aotmod.reset()


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """Turns the disk cache on, and gives its folder."""
    monkeypatch.delenv("AOTMOD_NO_CACHE")
    return tmp_path / "cache"


@pytest.fixture(params=["aten", "inductor"])
def backend(request):
    return request.param
