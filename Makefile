VENV := .venv
BIN := $(VENV)/bin
OLDER_VLLM := 0.34.0 0.35.0
NEWEST_VLLM := 0.36.0
# Another folder than .venv keeps the release that it was set up with, and has no default.
VLLM := $(if $(filter .venv,$(VENV)),$(NEWEST_VLLM),$(shell cat $(VENV)/.vllm 2>/dev/null))
RIG := tests/support/cpu-rig
LMCACHE := build/lmcache
UV_VERSION := 0.14.0

.PHONY: setup install models slow-setup demo test test-all test-version test-versions check-vllm
.PHONY: lint bench bench-shared bench-host bench-gpu bench-parts clean

setup: $(VENV)/.ready

install: $(VENV)/.installed

$(BIN)/uv:
	python3 -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv==$(UV_VERSION)

# Rewritten only when the release changes, so that make then installs it.
$(VENV)/.vllm: FORCE | $(BIN)/uv
	$(if $(VLLM),,$(error Say which vLLM $(VENV) is for, as in VLLM=$(NEWEST_VLLM)))
	@echo $(VLLM) | cmp -s - $@ || echo $(VLLM) > $@
FORCE:

$(VENV)/.installed: pyproject.toml $(VENV)/.vllm
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --group dev --editable . \
	  vllm==$(VLLM)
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

# Most tests keep one core busy, so two files run at once. OpenMP's idle threads must then sleep:
# spinning, they slow the other file's server tenfold.
PYTEST_IN_PAIRS := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n 2 --dist loadfile
test: models
	$(PYTEST_IN_PAIRS) -m 'not slow and not alone'
	$(BIN)/python -m pytest -m 'alone and not slow'

slow-setup: models
	$(BIN)/uv pip install --python $(BIN)/python --group slow-tests

test-all: slow-setup
	$(BIN)/python -m pytest

# What depends most on vLLM's release, slow tests too.
BY_RELEASE := tests/layouts \
  tests/deployment/test_hosts.py::test_split_prefill_and_decode_beside_nixl \
  $(addprefix tests/unit/test_,key_fields.py older_releases.py) \
  $(addprefix tests/serving/test_,main_job.py spilling.py private_routes.py stale_keys.py \
    'ownership.py::test_pooling_requests_are_always_private[embed]' \
    faults.py::test_a_storm_with_the_keeper_killed_and_frozen \
    races.py::test_a_load_that_fails_after_its_head_landed_leaves_no_nan_behind \
    strict_card.py::test_the_gpu_runner_zeroes_no_block_before_its_store_is_fenced)
test-version: slow-setup
	$(PYTEST_IN_PAIRS) -q $(BY_RELEASE)

test-versions:
	failed=; for release in $(OLDER_VLLM) $(NEWEST_VLLM); do \
	  folder=build/vllm-$$release; [ $$release != $(NEWEST_VLLM) ] || folder=.venv; \
	  $(MAKE) test-version VLLM=$$release VENV=$$folder || failed="$$failed $$release"; \
	done; [ -z "$$failed" ] || { echo "Failed on vLLM$$failed."; exit 1; }

# Here VLLM is the release, or the folder, to compare with the newest that we support.
check-vllm:
	@$(MAKE) --silent install VLLM=$(NEWEST_VLLM) VENV=.venv
	.venv/bin/python -m tools.check_vllm '$(VLLM)'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# LMCache gets an environment of its own, since its pins conflict with vLLM's.
$(LMCACHE)/.ready: benchmarks/lmcache/overrides.txt | setup
	$(BIN)/uv venv --clear --python $(BIN)/python $(LMCACHE)
	$(BIN)/uv pip install --python $(LMCACHE)/bin/python --compile-bytecode --override $< \
	  vllm==$(NEWEST_VLLM) lmcache==0.5.7.post1 ./$(RIG)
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
