"""The scenarios and some workloads with CUDA as the default device, and with graphs captured as soon as can be."""

import sys

import pytest
import torch

import workloads
from aotmod.runtime.run.cuda import replay
from end_to_end import test_scenarios

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("graphs_gain")]

# These fail on CUDA in eager too. A bad index even ends CUDA for the process.
CPU_ONLY = """index_error_after_buffer_update numpy_attribute operator_without_fake_kernel packed_sequences
    private_generator""".split()
WORKLOADS = """llama_generate llama_generate_static bert_train_checkpointed torch_encoder lstm_cells_and_gru
    resnet_batchnorm""".split()


@pytest.fixture(autouse=True)
def on_cuda(monkeypatch):
    monkeypatch.setattr(replay, "CALLS", 1)
    with torch.device("cuda"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("name", [name for name in test_scenarios.SCENARIOS if name.split(".")[1] not in CPU_ONLY])
def test_scenario_on_cuda(name):
    if name == "inputs.own_shape_check_raises" and "mock_gpu" in sys.modules:
        pytest.skip("the mock cannot run a scan that is split over blocks")
    test_scenarios.test_scenario_matches_eager(name, "auto")


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_on_cuda(name):
    test_scenarios.check(workloads.WORKLOADS[name], "auto", False, 1e-3)
