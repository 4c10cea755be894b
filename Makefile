PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin

.PHONY: demo test test-all test-versions lint bench

demo: .venv/has-test
	$(BIN)/python benchmarks/demo.py

test: .venv/has-dev
	$(BIN)/python -m pytest -n 2

# Also every scenario on each backend, every workload, the pretrained models, and PyTorch's own samples.
test-all: .venv/has-dev
	$(BIN)/python -m pytest -n 2 -m ""

# The other supported Pythons, from the oldest torch to the newest. Each downloads several GB.
test-versions: .venv/has-test
	$(BIN)/python -m pip install -q uv
	$(MAKE) test-on PAIR_PYTHON=3.10 PAIR_TORCH=2.11
	$(MAKE) test-on PAIR_PYTHON=3.12 PAIR_TORCH=2.14
	$(MAKE) test-on PAIR_PYTHON=3.13 PAIR_TORCH=2.16

test-on:
	$(BIN)/uv venv -q --allow-existing -p $(PAIR_PYTHON) .venv-$(PAIR_TORCH)
	$(BIN)/uv pip install -q -p .venv-$(PAIR_TORCH) "torch==$(PAIR_TORCH).*" -e ".[test]"
	.venv-$(PAIR_TORCH)/bin/python -m pytest -n 2

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench
	$(BIN)/python benchmarks/run.py

.venv/has-%: setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q $(TORCH) -e ".[$*]"
	touch $@
