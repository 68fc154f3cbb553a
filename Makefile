VENV := .venv
BIN := $(VENV)/bin
RIG := tests/support/cpu-rig
UV_VERSION := 0.14.0

.PHONY: setup models demo test test-all lint bench-transfer clean

setup: $(VENV)/.ready

$(BIN)/uv:
	python3 -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv==$(UV_VERSION)

# The rig lets the official vLLM, a CUDA build, run where there is no GPU.
$(VENV)/.ready: pyproject.toml $(wildcard $(RIG)/vllm_cpu_rig/*.*) | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --group dev --editable .
	$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.device_count())' || { \
	  $(BIN)/uv pip install --python $(BIN)/python --reinstall-package vllm-cpu-rig ./$(RIG) && \
	  $(BIN)/python -m vllm_cpu_rig.build; }
	touch $@

models: setup
	$(BIN)/python -m tests.support.models

demo: setup
	$(BIN)/python -m examples.demo

test: models
	$(BIN)/python -m pytest -m 'not slow'

test-all: models
	$(BIN)/python -m pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench-transfer: setup
	$(BIN)/python -m benchmarks.transfer
	$(BIN)/python -m benchmarks.disk
	$(BIN)/python -m benchmarks.keeper

clean:
	rm -rf $(VENV) build
