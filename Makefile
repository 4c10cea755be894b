PYTHON ?= python3
TORCH := torch==2.13.0
CUDA_TORCH := torch==2.14.1
BIN := .venv/bin
# The GPU's targets take $(PYTHON) as it is if it sees a GPU and has what they need, and else an environment of ours.
HAS_GPU = $(PYTHON) -c 'import bytecode, hypothesis, llvmlite, torch, transformers, xdist; assert torch.cuda.is_available()'
PICK_PYTHON = python=$(PYTHON); $(HAS_GPU) 2>/dev/null || { $(MAKE) .venv-cuda/has-gpu && python=.venv-cuda/bin/python; }

.PHONY: demo test test-all test-arm test-versions test-gpu lint bench bench-gpu

demo: .venv/has-test
	$(BIN)/python benchmarks/demo.py

test: .venv/has-dev
	$(BIN)/python -m pytest -n 2

# Also every scenario on each backend, every workload, the pretrained models, PyTorch's own samples, and Arm.
test-all: .venv/has-dev test-arm
	$(BIN)/python -m pytest -n 2 -m ""

test-arm: .venv/has-test
	TORCH=$(TORCH) AOTMOD_TEST_PRODUCTS=12 AOTMOD_TEST_GRAPHS=120 tests/arm/python -m pytest tests/compiler/cpu

# The other supported Pythons, from the oldest torch to the newest. Each downloads several GB.
test-versions: .venv/has-test
	$(BIN)/python -m pip install -q uv
	$(MAKE) test-on PAIR_PYTHON=3.10 PAIR_TORCH=2.11
	$(MAKE) test-on PAIR_PYTHON=3.12 PAIR_TORCH=2.12
	$(MAKE) test-on PAIR_PYTHON=3.13 PAIR_TORCH=2.15
	$(MAKE) test-on PAIR_PYTHON=3.14 PAIR_TORCH=2.14
	$(MAKE) test-on PAIR_PYTHON=3.15 PAIR_TORCH=2.16

test-on:
	$(BIN)/uv venv -q --allow-existing -p $(PAIR_PYTHON) .venv-$(PAIR_TORCH)
	$(BIN)/uv pip install -q -p .venv-$(PAIR_TORCH) "torch==$(PAIR_TORCH).*" -e ".[test]"
	.venv-$(PAIR_TORCH)/bin/python -m pytest -n 2

# With no GPU it takes the mock in tests/gpu/mock, which needs gcc.
test-gpu:
	$(PICK_PYTHON) && PYTHON=$$python tests/gpu/mock/python -m pytest -n auto --maxprocesses 12 tests/gpu

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# OpenVINO's only further dependency sends usage data.
bench: .venv/has-bench
	$(BIN)/python -m pip install -q --no-deps openvino
	$(BIN)/python benchmarks/run.py

bench-gpu:
	$(PICK_PYTHON) && PYTHONPATH=.:$$PYTHONPATH $$python benchmarks/gpu.py

.venv-cuda/has-gpu: setup.cfg
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/python -m pip install -q $(CUDA_TORCH) -e ".[gpu]"
	touch $@

.venv/has-%: setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q $(TORCH) -e ".[$*]"
	touch $@
