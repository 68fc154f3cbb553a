VENV := .venv
BIN := $(VENV)/bin
RIG := tests/support/cpu-rig
LMCACHE := build/lmcache
UV_VERSION := 0.14.0

.PHONY: setup models demo test test-all lint bench bench-shared bench-host bench-gpu bench-parts clean

setup: $(VENV)/.ready

$(BIN)/uv:
	python3 -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv==$(UV_VERSION)

$(VENV)/.installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --group dev --editable .
	touch $@

# The rig lets the official vLLM, a CUDA build, run where there is no GPU.
$(VENV)/.ready: $(VENV)/.installed $(wildcard $(RIG)/vllm_cpu_rig/*.*)
	$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.device_count())' || { \
	  $(BIN)/uv pip install --python $(BIN)/python --reinstall-package vllm-cpu-rig ./$(RIG) && \
	  $(BIN)/python -m vllm_cpu_rig.build; }
	touch $@

models: setup
	$(BIN)/python -m tests.support.models

demo: setup
	$(BIN)/python -m examples.demo

# The tests that start no vLLM take one core, so they run beside the others.
QUICK := tests/unit tests/simulation tests/stores tests/gpu
test: models
	$(BIN)/python -m pytest -q -m 'not slow' $(QUICK) > build/quick-tests.log 2>&1 & \
	  $(BIN)/python -m pytest -m 'not slow' $(QUICK:%=--ignore=%); status=$$?; \
	  wait $$! || status=1; cat build/quick-tests.log; exit $$status

test-all: models
	$(BIN)/uv pip install --python $(BIN)/python --group slow-tests
	$(BIN)/python -m pytest

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# LMCache gets an environment of its own, since its pins conflict with vLLM's.
$(LMCACHE)/.ready: benchmarks/lmcache/overrides.txt | setup
	$(BIN)/uv venv --clear --python $(BIN)/python $(LMCACHE)
	$(BIN)/uv pip install --python $(LMCACHE)/bin/python --compile-bytecode --override $< \
	  vllm==0.36.0 lmcache==0.5.7.post1 ./$(RIG)
	[ ! -d $(VENV)/lib/vllm-cpu-rig ] || cp -r $(VENV)/lib/vllm-cpu-rig $(LMCACHE)/lib/
	touch $@

bench: models $(LMCACHE)/.ready
	$(BIN)/python -m benchmarks.serving

bench-shared: models $(LMCACHE)/.ready
	$(BIN)/python -m benchmarks.shared

bench-host: setup
	$(BIN)/python -m benchmarks.host

bench-gpu: setup
	$(BIN)/python -m benchmarks.gpu

bench-parts: models
	$(BIN)/python -m benchmarks.transfer
	$(BIN)/python -m benchmarks.kernel
	$(BIN)/python -m benchmarks.disk
	$(BIN)/python -m benchmarks.drives
	$(BIN)/python -m benchmarks.keeper
	$(BIN)/python -m benchmarks.index
	$(BIN)/python -m benchmarks.housekeeping
	$(BIN)/python -m benchmarks.lookup
	$(BIN)/python -m benchmarks.divergence
	$(BIN)/python -m benchmarks.slow_drive

clean:
	rm -rf $(VENV) build
